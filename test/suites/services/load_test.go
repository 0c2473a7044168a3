package services

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/traffic"
)

// A load is steady traffic to one Service through some nodes: from a pod on each to the cluster IP,
// and from outside to the node port. Only a process in a real pod meets the eBPF mode's hooks.
type load struct {
	f       *fixture
	pods    []*v1.Pod
	outside *traffic.Load
}

func (f *fixture) startLoad(s service, nodes []*lab.Node, kinds ...traffic.Kind) load {
	f.Helper()
	args := []string{"load", s.inside()}
	for _, kind := range kinds {
		args = append(args, string(kind))
	}
	l := load{f, f.startPeers(nodes, args...), &traffic.Load{}}
	ctx, stop := context.WithCancel(f.Ctx)
	f.Cleanup(stop)
	for _, node := range nodes {
		for _, kind := range kinds {
			l.outside.Start(ctx, cluster.Hub.Dial, kind, s.outside(node))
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
	all := map[string]traffic.Tally{}
	for stream, tally := range l.outside.Tallies() {
		all[stream+" from outside"] = tally
	}
	for _, pod := range l.pods {
		body, err := fetch(cluster.Hub, fmt.Sprint("http://", pod.Status.PodIP, ":", podPort), http.StatusOK)
		l.f.Must(err)
		var tallies map[string]traffic.Tally
		l.f.Must(json.Unmarshal([]byte(body), &tallies))
		for stream, tally := range tallies {
			all[stream+" from "+pod.Name] = tally
		}
	}
	return all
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

// assertUnbroken ends the test if any request has failed. It waits for more replies on each stream
// first, so that a request that hangs is not overlooked.
func (l load) assertUnbroken(when string) {
	l.f.Helper()
	before := l.tallies()
	l.f.eventually("more replies "+when, l.each(func(stream string, tally traffic.Tally) bool {
		return tally.Failures > 0 || tally.Replies >= before[stream].Replies+20
	}))
	broken := false
	for stream, tally := range l.tallies() {
		if tally.Failures > 0 {
			broken = true
			l.f.Errorf("%s: %s: %d of %d requests failed, the first %s", when, stream, tally.Failures, tally.Failures+tally.Replies, tally.FirstFailure)
		}
	}
	if broken {
		l.f.FailNow()
	}
	// A restarted client would have forgotten its failures.
	for _, pod := range l.pods {
		l.f.assertNeverRestarted(pod)
	}
}
