package lab

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Delay adds to the time of a round trip between the node and the API server; 0 takes that away again.
// It applies at once, to open connections too, and lasts across restarts of the agent and of the node.
//
// The hub holds each packet that the node's own address sends to the API server's port. Neither end can
// tell that from half the delay in each direction. Pulls, pods' traffic and calls to the node are not delayed.
func (n *Node) Delay(ctx context.Context, roundTrip time.Duration) error {
	if roundTrip < 0 || roundTrip > time.Minute {
		return fmt.Errorf("delay %s: want from 0 to 1m", roundTrip)
	}
	hub, name, queue := n.cluster.Hub, "delay-"+n.Name, fmt.Sprint(slices.Index(n.cluster.Nodes, n)+1)
	rules := "*mangle\n:" + name + " -\n" // which empties the chain
	if _, running := hub.PID(name); !running {
		if roundTrip == 0 {
			return nil
		}
		if err := hub.StartDaemon(ctx, name, n.cluster.labinit(), "delay", queue); err != nil {
			return err
		}
		if err := hub.await(ctx, "the packet queue", []string{name}, func(context.Context) error {
			if !strings.Contains(string(hub.logTail(name)), "ready") {
				return fmt.Errorf("%s is not ready", name)
			}
			return nil
		}); err != nil {
			return err
		}
		rules += fmt.Sprintf("-A INPUT -p tcp -s %s --dport 6443 -j %s\n", n.IP, name)
	}
	if roundTrip > 0 {
		rules += fmt.Sprintf("-A %[1]s -j MARK --set-mark %[2]d\n-A %[1]s -j NFQUEUE --queue-num %[3]s\n", name, roundTrip.Microseconds(), queue)
	}
	_, err := hub.RunWithInput(ctx, rules+"COMMIT\n", "iptables-restore", "--wait", "--noflush")
	return err
}
