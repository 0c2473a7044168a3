package labtest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/traffic"
)

// PeerImage runs test/harness/cmd/peer, once PushPeer has been called. It listens on PeerPort.
const (
	PeerImage = "labtest/peer:test"
	PeerPort  = 8080
)

// PushPeer builds PeerImage, and adds it to the cluster's registry.
func PushPeer(ctx context.Context, cluster *lab.Cluster) error {
	program, err := cluster.Cache.LocalTool(ctx, "peer")
	if err != nil {
		return err
	}
	_, err = cluster.PushImage(PeerImage, registry.Config{Entrypoint: []string{"/peer"}}, registry.Layer{"peer": {Source: program, Mode: 0o755}})
	return err
}

// A Load is steady traffic from pods that run "peer load", and from the test itself.
type Load struct {
	Pods    []*v1.Pod
	Outside traffic.Load
}

// Tallies returns the replies and failures of each stream so far.
func (f *Fixture) Tallies(l *Load) map[string]traffic.Tally {
	f.Helper()
	all := map[string]traffic.Tally{}
	for stream, tally := range l.Outside.Tallies() {
		all[stream+" from outside"] = tally
	}
	client := f.Cluster.Hub.HTTP(nil)
	client.Timeout = f.WaitTimeout
	for _, pod := range l.Pods {
		reply, err := client.Get(fmt.Sprint("http://", pod.Status.PodIP, ":", PeerPort))
		f.Must(err)
		var tallies map[string]traffic.Tally
		f.Must(errors.Join(json.NewDecoder(reply.Body).Decode(&tallies), reply.Body.Close()))
		for stream, tally := range tallies {
			all[stream+" from "+pod.Name] = tally
		}
	}
	f.Must(Want(len(all) > 0, "the load has no streams"))
	return all
}

// AssertUnbroken ends the test if a request has failed. It waits for more replies on each stream,
// so that one that hangs is not overlooked.
func (f *Fixture) AssertUnbroken(l *Load, when string) {
	f.Helper()
	before := f.Tallies(l)
	f.Eventually("more replies "+when, func() (lagging error) {
		for stream, tally := range f.Tallies(l) {
			if tally.Failures > 0 {
				f.Fatalf("%s: %s: %+v", when, stream, tally)
			}
			if tally.Replies < before[stream].Replies+20 {
				lagging = fmt.Errorf("%s: %+v", stream, tally)
			}
		}
		return lagging
	})
}
