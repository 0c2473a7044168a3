package services

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

// A load is steady traffic to one Service through some nodes: from a pod on each to the cluster IP,
// and from outside to the node port. Only a process in a real pod meets the eBPF mode's hooks.
type load struct {
	f *fixture
	*labtest.Load
}

func (f *fixture) startLoad(s service, nodes []*lab.Node, kinds ...traffic.Kind) load {
	f.Helper()
	args := []string{"load", s.inside()}
	for _, kind := range kinds {
		args = append(args, string(kind))
	}
	l := load{f, &labtest.Load{Pods: f.startPeers(nodes, args...)}}
	ctx, stop := context.WithCancel(f.Ctx)
	f.Cleanup(stop)
	for _, node := range nodes {
		for _, kind := range kinds {
			l.Outside.Start(ctx, cluster.Hub.Dial, kind, s.outside(node))
		}
	}
	return l
}

// startSteadyLoad starts new connections and a long-lived one, and sees that they are answered.
func (f *fixture) startSteadyLoad(s service, node *lab.Node) load {
	f.Helper()
	l := f.startLoad(s, []*lab.Node{node}, traffic.Fresh, traffic.Held)
	l.assertUnbroken("before any disturbance")
	return l
}

func (l load) tallies() map[string]traffic.Tally {
	l.f.Helper()
	return l.f.Tallies(l.Load)
}

// each returns a check that every stream passes.
func (l load) each(passes func(stream string, tally traffic.Tally) bool) func() error {
	return func() error {
		for stream, tally := range l.tallies() {
			if !passes(stream, tally) {
				return fmt.Errorf("%s: %+v", stream, tally)
			}
		}
		return nil
	}
}

// reaches returns a check that every stream's latest reply came from one of these backends.
func (l load) reaches(backends ...*v1.Pod) func() error {
	return l.each(func(_ string, tally traffic.Tally) bool { return isAmong(tally.Last, backends) })
}

// assertUnbroken ends the test if any request has failed or hangs.
func (l load) assertUnbroken(when string) {
	l.f.Helper()
	l.f.AssertUnbroken(l.Load, when)
	// A restarted client would have forgotten its failures.
	for _, pod := range l.Pods {
		l.f.assertNeverRestarted(pod)
	}
}
