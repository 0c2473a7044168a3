package netpolicy

import (
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

var isolatedPods = flag.Int("pods", 200, "how many pods TestNoPacketPassesDenyAll starts under its policy")

// An outsider is a chatter on the hub. It sends to the first addresses of a node's range, whether or not a pod has them.
type outsider struct {
	address string
	heard   sync.Map
}

func (f fixture) startOutsider(node *lab.Node, addresses int) *outsider {
	var datagrams *net.UDPConn
	var listener net.Listener
	o := &outsider{address: cluster.Hub.IP + ":8080"}
	f.Must(cluster.Hub.InNetwork(func() (err error) {
		if datagrams, err = net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(o.address))); err == nil {
			listener, err = net.Listen("tcp4", o.address)
		}
		return err
	}))
	ctx, cancel := context.WithCancel(f.Ctx)
	f.Cleanup(func() {
		cancel()
		_, _ = datagrams.Close(), listener.Close()
	})
	go func() {
		for buffer := make([]byte, 256); ctx.Err() == nil; {
			if n, err := datagrams.Read(buffer); err == nil {
				o.heard.Store(string(buffer[:n]), true)
			}
		}
	}()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				message, _ := io.ReadAll(conn) // a pod that is deleted leaves its message unfinished
				o.heard.Store(string(message), true)
				_ = conn.Close()
			}()
		}
	}()
	go func() {
		for labtest.Sleep(ctx, 20*time.Millisecond) == nil {
			address := netip.MustParsePrefix(node.PodCIDR).Addr().Next()
			for range addresses {
				address = address.Next()
				_, _ = datagrams.WriteToUDPAddrPort([]byte("outsider"), netip.AddrPortFrom(address, 8080)) // the pods say what arrives
			}
		}
	}()
	return o
}

// Waves of pods with no policy alternate with waves under deny-all, on the same addresses. The first kind shows that
// packets do arrive, and leaves conntrack entries for the second.
func TestNoPacketPassesDenyAll(t *testing.T) {
	if testing.Short() {
		t.Skip("takes minutes")
	}
	open, isolated, node := begin(t), begin(t), cluster.Nodes[0]
	wave, random := min(20, (*isolatedPods+1)/2), rand.New(rand.NewPCG(1, 0))
	isolated.policy("deny-all", denyAll)
	rewind := func() { open.On(node, "rm -f /var/lib/cni/networks/keelson/last_reserved_ip.*") }
	rewind()
	var targets []string
	for address := netip.MustParsePrefix(node.PodCIDR).Addr().Next(); len(targets) < wave+5; {
		address = address.Next()
		targets = append(targets, netip.AddrPortFrom(address, 8080).String())
	}
	neighbour := open.Start(chatter("neighbour", node, targets...))
	hub := open.startOutsider(node, len(targets))

	start := func(f fixture, prefix string, meanwhile func()) (pods []*v1.Pod) {
		rewind()
		for i := range wave {
			pods = append(pods, f.Create(chatter(fmt.Sprint(prefix, "-", i), node, hub.address, addressOf(neighbour))))
		}
		meanwhile()
		for i, pod := range pods {
			pods[i] = f.Await(pod.Name, "is Ready", labtest.IsReady)
		}
		return pods
	}
	remove := func(f fixture, pods []*v1.Pod, meanwhile func()) {
		for _, pod := range pods {
			f.Delete(pod.Name, 1)
		}
		meanwhile()
		for _, pod := range pods {
			f.AwaitGone(pod.Name)
		}
	}
	prints := func(f fixture, pod *v1.Pod, texts ...string) {
		for _, text := range texts {
			f.Eventually(pod.Name+" to print "+text, func() error {
				log := f.Logs(pod.Name, v1.PodLogOptions{})
				return labtest.Want(strings.Contains(log, text+"\n"), "it has printed %q", log)
			})
		}
	}
	crash := func() {
		time.Sleep(time.Duration(random.Int64N(int64(wave) * int64(150*time.Millisecond))))
		open.StopAgent(node, syscall.SIGKILL)
		time.Sleep(time.Duration(random.Int64N(int64(time.Second))))
		open.StartAgent(node)
	}

	reused := 0
	for round := 0; round*wave < *isolatedPods; round++ {
		used := map[string]bool{}
		pods := start(open, fmt.Sprint("open-", round), func() {})
		for _, pod := range pods {
			used[pod.Status.PodIP] = true
			prints(open, pod, "heard outsider", "heard neighbour", "heard neighbour over TCP")
			prints(open, neighbour, "heard "+pod.Name)
			open.Eventually("the hub to hear "+pod.Name, func() error {
				_, heard := hub.heard.Load(pod.Name)
				return labtest.Want(heard, "it has not")
			})
		}
		remove(open, pods, crash)

		pods = start(isolated, fmt.Sprint("isolated-", round), crash)
		crash()
		isolated.Settle(node)
		for _, pod := range pods {
			if used[pod.Status.PodIP] {
				reused++
			}
			prints(isolated, pod, "listening")
			if log := isolated.Logs(pod.Name, v1.PodLogOptions{}); strings.Contains(log, "heard") {
				t.Errorf("%s, at %s, printed %q", pod.Name, pod.Status.PodIP, log)
			}
		}
		remove(isolated, pods, func() {})
	}
	for name := range hub.heard.Range {
		if strings.HasPrefix(name.(string), "isolated") {
			t.Errorf("the hub heard %s", name)
		}
	}
	for _, line := range labtest.Lines(open.Logs("neighbour", v1.PodLogOptions{})) {
		if strings.Contains(line, "isolated") {
			t.Errorf("the neighbour %s", line)
		}
	}
	if t.Logf("%d pods had the address of an open pod before them", reused); reused < *isolatedPods/4 {
		t.Error("too few addresses were used again")
	}
}
