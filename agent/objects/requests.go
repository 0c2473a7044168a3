package objects

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/writes"
)

const (
	// requestsPerPod bounds one pod's requests in flight. All pods share the client's rate
	// limit, and would otherwise queue behind one that names hundreds of objects.
	requestsPerPod = 8
	// slowRequest is when a request stops counting, so that the timeouts of a server that does not
	// answer overlap instead of adding up.
	slowRequest = time.Second
)

// A requestLimit is a semaphore for one pod's requests. A nil one has no limit.
type requestLimit chan struct{}

// acquire waits until a request may be made or ctx ends, and returns the function to call after it.
func (l requestLimit) acquire(ctx context.Context) (done func()) {
	if l == nil {
		return func() {}
	}
	select {
	case l <- struct{}{}:
	case <-ctx.Done():
		return func() {}
	}
	release := sync.OnceFunc(func() { <-l })
	timer := time.AfterFunc(slowRequest, release)
	return func() {
		timer.Stop()
		release()
	}
}

// report records the outcome of a pod's write in the list of failing writes. Forget clears a
// failure, because nothing retries the write after that. The caller holds mu.
func (s *Store) report(ctx context.Context, uid types.UID, write writes.Write, err error) {
	pod, tracked := s.pods[uid]
	if !tracked {
		return
	}
	write.Target, write.Pod = writes.API, uid
	if delete(pod.failedWrites, write); err != nil {
		pod.failedWrites[write] = func() { writes.Report(ctx, write, nil) }
	}
	writes.Report(ctx, write, err)
}
