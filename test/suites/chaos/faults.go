package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/labtest"
)

// kill ends a node's agent with SIGKILL at some moment, and starts it again.
func (r *run) kill(ctx context.Context, n *node, random *rand.Rand) error {
	// One in five comes while the agent is still starting.
	least, most := 4*time.Second, 26*time.Second
	if random.IntN(5) == 0 {
		least, most = 0, time.Second
	}
	if err := pause(ctx, random, least, most); err != nil {
		return err
	}
	n.killLock.Lock()
	defer n.killLock.Unlock()
	if len(n.PIDs()) == 0 {
		return r.restartIfExited(ctx, n)
	}
	began := time.Now()
	if err := n.Kill(ctx); err != nil {
		return err
	}
	n.during(&n.kills, began)
	r.results.count(killed, 1)
	if err := pause(ctx, random, 0, time.Second); err != nil {
		return err
	}
	return n.start(ctx)
}

// restartIfExited starts an agent that has exited, which none should.
func (r *run) restartIfExited(ctx context.Context, n *node) error {
	if len(n.PIDs()) > 0 {
		return nil
	}
	lines := labtest.Lines(labtest.AgentLog(n.Node))
	r.results.problem(fmt.Errorf("the agent on %s exited by itself: %s", n.Name, strings.Join(lines[max(len(lines)-3, 0):], "\n")))
	return n.start(ctx)
}

// suspendKills keeps a node's agent running until release is called.
func (r *run) suspendKills(ctx context.Context, n *node) (release func(), err error) {
	n.killLock.Lock()
	if err := r.restartIfExited(ctx, n); err != nil {
		n.killLock.Unlock()
		return nil, err
	}
	return n.killLock.Unlock, nil
}

// faultStep returns a step that makes one fault on one node. It makes each kind once, in random order, before it
// repeats any, so that even a short run has them all. They come one at a time, so none disturbs another's time limit.
func (r *run) faultStep() func(context.Context, *rand.Rand) error {
	faults := []struct {
		name string
		make func(context.Context, *node, *rand.Rand) error
	}{
		{"restarts of containerd", r.restartRuntime},
		{"partitions from the API server", r.partition},
		{"silent drops of the API connections", r.dropConnections},
		{"flushes of the rules", r.flush},
		{"full disks", r.fillDisk},
		{"contests with other writers", r.competeForWrites},
		{"removals of a running pod's files", r.removeFiles},
	}
	var remaining []int
	return func(ctx context.Context, random *rand.Rand) error {
		if len(remaining) == 0 {
			remaining = random.Perm(len(faults))
		}
		fault, n := faults[remaining[0]], r.nodes[random.IntN(len(r.nodes))]
		remaining = remaining[1:]
		r.results.count(fault.name, 1)
		r.say("%s: number %d, on %s", fault.name, r.results.total(fault.name), n.Name)
		if err := fault.make(ctx, n, random); err != nil {
			return fmt.Errorf("%s, on %s: %w", fault.name, n.Name, err)
		}
		if len(remaining) == 0 {
			r.madeEachFault.Store(true)
		}
		return pause(ctx, random, 3*time.Second, 15*time.Second)
	}
}

func (r *run) restartRuntime(ctx context.Context, n *node, random *rand.Rand) error {
	defer n.during(&n.restarts, time.Now())
	if err := n.StopRuntime(ctx); err != nil {
		return err
	}
	if err := pause(ctx, random, 0, 3*time.Second); err != nil {
		return err
	}
	return n.StartRuntime(ctx)
}

func (r *run) fillDisk(ctx context.Context, n *node, random *rand.Rand) error {
	defer n.during(&n.fullDisks, time.Now())
	// Both writers end when there is no room. The first check keeps them to the node's own small disk.
	const fill = `
mountpoint -q /mnt/disk
cd /mnt/disk
fallocate -l 1G ballast || true
head -c 64M /dev/zero >>crumbs || true
[ "$(stat -f -c %a .)" -lt 256 ]`
	if err := eventually(ctx, "the disk to be full", func() error {
		_, err := n.sh(ctx, fill)
		return err
	}); err != nil {
		return err
	}
	if err := pause(ctx, random, 5*time.Second, 15*time.Second); err != nil {
		return err
	}
	_, err := n.sh(ctx, "rm -f /mnt/disk/ballast /mnt/disk/crumbs")
	return err
}

// flush does what a firewall's reload does, which puts back only its own rules. It waits until every way through the node works again.
func (r *run) flush(ctx context.Context, n *node, _ *rand.Rand) error {
	var gaps []*gap
	for _, s := range n.streams {
		gaps = append(gaps, s.announceFlush())
	}
	script := "nft flush ruleset"
	if n.mode == "iptables" {
		script = "iptables -w -F; iptables -w -t nat -F"
	}
	if err := n.firewall(func(foreign *string) error {
		_, err := n.sh(ctx, script+"\n"+*foreign)
		return err
	}); err != nil {
		return err
	}
	for _, open := range gaps {
		open.flushed.Store(true)
	}
	return eventually(ctx, "the rules to be repaired", func() error {
		return labtest.Want(!slices.ContainsFunc(n.streams, func(s *stream) bool { return s.gap.Load() != nil }), "requests still fail")
	})
}

// whileDropping has the hub drop what passes between the API server and some ports of a node.
func (r *run) whileDropping(ctx context.Context, n *node, ports []string, wait func() error) error {
	rules := func(verb string) error {
		var script string
		for _, port := range ports {
			script += fmt.Sprintf("iptables -w %[1]s INPUT -p tcp -s %[2]s --sport %[3]s --dport 6443 -j DROP\n"+
				"iptables -w %[1]s OUTPUT -p tcp -d %[2]s --dport %[3]s --sport 6443 -j DROP\n", verb, n.IP, port)
		}
		_, err := r.cluster.Hub.Run(ctx, "sh", "-ec", script)
		return err
	}
	if err := rules("-A"); err != nil {
		return err
	}
	if err := errors.Join(wait(), rules("-D")); err != nil {
		return err
	}
	// So that two faults never add up to an outage for which the control plane rightly gives the node up.
	healed := time.Now()
	return eventually(ctx, "the node to renew its lease", func() error {
		lease, err := r.cluster.Client.CoordinationV1().Leases(v1.NamespaceNodeLease).Get(ctx, n.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		return labtest.Want(lease.Spec.RenewTime.After(healed), "it last did at %s", lease.Spec.RenewTime)
	})
}

func (r *run) partition(ctx context.Context, n *node, random *rand.Rand) error {
	return r.whileDropping(ctx, n, []string{"1:65535"}, func() error { return pause(ctx, random, 5*time.Second, 20*time.Second) })
}

// dropConnections silences the connections that the agent has now, until it has given up each by itself.
func (r *run) dropConnections(ctx context.Context, n *node, _ *rand.Rand) error {
	release, err := r.suspendKills(ctx, n) // a new agent would open new connections
	if err != nil {
		return err
	}
	defer release()
	connected := func() ([]string, error) {
		out, err := n.sh(ctx, `ss -Htn state established 'dport = :6443' | awk '{ sub(/.*:/, "", $3); print $3 }'`)
		return strings.Fields(out), err
	}
	var silenced []string
	if err := eventually(ctx, "the agent to connect", func() (err error) {
		silenced, err = connected()
		return errors.Join(err, labtest.Want(len(silenced) > 0, "it has no connection"))
	}); err != nil {
		return err
	}
	return r.whileDropping(ctx, n, silenced, func() error {
		return eventually(ctx, "the agent to give up its dead connections", func() error {
			ports, err := connected()
			kept := slices.ContainsFunc(ports, func(port string) bool { return slices.Contains(silenced, port) })
			return errors.Join(err, labtest.Want(!kept, "it has %s, and %s are dead", ports, silenced), labtest.Sleep(ctx, time.Second))
		})
	})
}
