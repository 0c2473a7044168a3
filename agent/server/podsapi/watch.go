package podsapi

import (
	"crypto/sha256"
	"errors"

	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"keelson/internal/wake"
)

// WatchPods sends every pod, then INITIAL_SYNC_COMPLETE, and then each change.
func (s *Server) WatchPods(_ *api.WatchPodsRequest, stream api.Pods_WatchPodsServer) (err error) {
	defer func() { s.metrics.count(s.metrics.watches, err) }()
	if err := s.admit(); err != nil {
		return err
	}
	w, pods, err := s.watch()
	if err != nil {
		return err
	}
	defer s.unwatch(w)
	out := eventSender{stream, map[types.UID][sha256.Size]byte{}}
	for _, pod := range pods {
		if err := out.send(change{pod: pod}); err != nil {
			return err
		}
	}
	if err := stream.Send(&api.WatchPodsEvent{Type: api.EventType_INITIAL_SYNC_COMPLETE}); err != nil {
		return err
	}
	for wake.Await(stream.Context(), w.wake) {
		changes, err := s.take(w)
		if errors.Is(err, errTooSlow) {
			s.metrics.dropped.Inc()
			return err
		}
		for _, c := range changes {
			if err := out.send(c); err != nil {
				return err
			}
		}
	}
	return status.FromContextError(stream.Context().Err()).Err()
}

// An eventSender turns changes into events. Most syncs of a pod change nothing, and those cause no event.
type eventSender struct {
	stream api.Pods_WatchPodsServer
	sent   map[types.UID][sha256.Size]byte
}

func (e eventSender) send(c change) error {
	data, err := c.pod.Marshal()
	if err != nil {
		return err
	}
	event, sum := &api.WatchPodsEvent{Type: api.EventType_ADDED, Pod: data}, sha256.Sum256(data)
	last, known := e.sent[c.pod.UID]
	e.sent[c.pod.UID] = sum
	switch {
	case c.deleted:
		event.Type = api.EventType_DELETED
		delete(e.sent, c.pod.UID)
	case last == sum:
		return nil
	case known:
		event.Type = api.EventType_MODIFIED
	}
	return e.stream.Send(event)
}
