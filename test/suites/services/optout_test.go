package services

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

func TestAnnotatedPodIsLeftToNftables(t *testing.T) {
	f, node := begin(t), modeNodes()[slices.Index(modes(), "ebpf")]
	f.restoreAfterFailure(node, "ebpf")
	backend := f.startBackends(stockNode)[0]
	s := f.expose(backend)
	f.awaitServed(s, node, backend)
	clients := load{f, &labtest.Load{}}
	start := func(annotations map[string]string) *v1.Pod {
		pod := f.startAnnotatedPeers([]*lab.Node{node}, annotations, "load", s.inside(), string(traffic.Fresh))[0]
		clients.Pods = append(clients.Pods, pod)
		return pod
	}
	// The hook has changed the destination before the first packet; nftables has not.
	assertSends := func(pod *v1.Pod, to, never string) {
		t.Helper()
		f.eventually(pod.Name+" to connect to "+to, func() error { return labtest.Want(f.flows(node, pod, to) > 0, "it has no such flow") })
		f.Must(labtest.Want(f.flows(node, pod, never) == 0, "%s has connected to %s", pod.Name, never))
	}
	optOut, direct := map[string]string{"keelson/socket-hook": "false"}, backend.Status.PodIP

	f.on(node, "conntrack", "-F") // an earlier pod may have had the same address
	ordinary, meshed := start(nil), start(optOut)
	clients.assertUnbroken("at first")
	assertSends(ordinary, direct, s.clusterIP)
	assertSends(meshed, s.clusterIP, direct) // not even its first connection

	// The exemption goes with the hooks, and one pod starts while there are none.
	f.restartIn(node, "nftables")
	early := start(optOut)
	f.restartIn(node, "ebpf")
	clients.assertUnbroken("after the hooks came back")
	f.eventually("the running pods to be exempt", func() error {
		f.on(node, "conntrack", "-F")
		before := clients.tallies()
		f.eventually("more replies", clients.each(func(stream string, tally traffic.Tally) bool {
			return tally.Replies >= before[stream].Replies+20
		}))
		return labtest.Want(f.flows(node, meshed, direct)+f.flows(node, early, direct) == 0, "the hook still serves them")
	})
	assertSends(ordinary, direct, s.clusterIP)
	assertSends(meshed, s.clusterIP, direct)
	assertSends(early, s.clusterIP, direct)
}

// flows counts a pod's TCP connections whose first packet was addressed to ip.
func (f *fixture) flows(node *lab.Node, from *v1.Pod, ip string) int {
	f.Helper()
	return strings.Count(f.on(node, "conntrack", "-L", "-p", "tcp", "--orig-src", from.Status.PodIP, "--orig-dst", ip), " dst="+ip+" ")
}
