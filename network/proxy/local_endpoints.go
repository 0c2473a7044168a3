package proxy

import (
	"context"
	"slices"
	"sync"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"keelson/internal/steps"
	"keelson/internal/wake"
)

// localEndpoints knows which of this node's pods the EndpointSlices list, and how far the kernel has followed them.
type localEndpoints struct {
	mu sync.Mutex
	// bySlice has only the slices that list such a pod.
	bySlice map[types.NamespacedName][]localEndpoint
	// seen counts the changes of those slices, and written is the count that the kernel has.
	seen, written uint64
	// nextWrite opens when written next grows. It is nil while nobody waits.
	nextWrite *wake.Latch
}

// A localEndpoint is a pod that serves, or that did until it began to terminate.
type localEndpoint struct {
	pod types.UID
	// ready is false once the slice has taken note of the pod's termination.
	ready bool
}

// localEndpointsOf takes nil for a deleted slice.
func localEndpointsOf(slice *discoveryv1.EndpointSlice, nodeName string) (found []localEndpoint) {
	if slice == nil {
		return nil
	}
	for _, e := range slice.Endpoints {
		ready, serving := ptr.Deref(e.Conditions.Ready, true), ptr.Deref(e.Conditions.Serving, true)
		if e.TargetRef != nil && ptr.Deref(e.NodeName, "") == nodeName && (ready || serving) {
			// With publishNotReadyAddresses, an endpoint stays ready while it terminates.
			found = append(found, localEndpoint{e.TargetRef.UID, ready && !ptr.Deref(e.Conditions.Terminating, false)})
		}
	}
	return found
}

func (l *localEndpoints) set(slice types.NamespacedName, endpoints []localEndpoint) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if slices.Equal(l.bySlice[slice], endpoints) {
		return
	}
	l.seen++
	if delete(l.bySlice, slice); len(endpoints) > 0 {
		l.bySlice[slice] = endpoints
	}
}

// beginSync must be called before a sync takes its changes, and its result once the kernel has them.
func (l *localEndpoints) beginSync() (written func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	seen := l.seen
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if seen > l.written && l.nextWrite != nil {
			l.nextWrite.Open()
			l.nextWrite = nil
		}
		l.written = seen
	}
}

// find needs the lock.
func (l *localEndpoints) find(pod types.UID) (listed, ready bool) {
	for _, endpoints := range l.bySlice {
		for _, e := range endpoints {
			if e.pod == pod {
				listed, ready = true, ready || e.ready
			}
		}
	}
	return listed, ready
}

func (l *localEndpoints) lists(pod types.UID) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	listed, _ := l.find(pod)
	return listed
}

// awaitRemoval returns true once no slice has the pod as ready, and the kernel has followed. It returns false if ctx ends first.
func (l *localEndpoints) awaitRemoval(ctx context.Context, pod types.UID) bool {
	steps.Report(ctx, "an EndpointSlice still has it as ready")
	var removedAt uint64
	if !l.await(ctx, func() bool {
		_, ready := l.find(pod)
		removedAt = l.seen
		return !ready
	}) {
		return false
	}
	steps.Report(ctx, "this node's rules still lead to it")
	return l.await(ctx, func() bool { return l.written >= removedAt })
}

// await calls done under the lock, now and after each write, until it holds.
func (l *localEndpoints) await(ctx context.Context, done func() bool) bool {
	for {
		l.mu.Lock()
		if done() {
			l.mu.Unlock()
			return true
		}
		if l.nextWrite == nil {
			l.nextWrite = wake.NewLatch()
		}
		next := l.nextWrite
		l.mu.Unlock()
		if !next.Wait(ctx) {
			return false
		}
	}
}

// IsEndpoint reports whether a Service sends connections to a pod of this node, or did until its deletion.
func (p *Proxy) IsEndpoint(pod types.UID) bool {
	state := p.state.Load()
	return state != nil && state.cluster.local.lists(pod)
}

// AwaitRemoval waits until a pod is no longer a ready endpoint, in the API and in this node's rules. It returns false
// if ctx ends first.
func (p *Proxy) AwaitRemoval(ctx context.Context, pod types.UID) bool {
	state := p.state.Load()
	return state == nil || state.cluster.local.awaitRemoval(ctx, pod)
}
