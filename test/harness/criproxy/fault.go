package criproxy

import (
	"context"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

type kind int

const (
	hold kind = iota
	lose
	delay
)

// A Fault applies to every matching call until it is released. Of several that match, the oldest applies.
type Fault struct {
	kind    kind
	matches func(proto.Message) bool
	calls   atomic.Int64

	reached, cancelled, released chan struct{}
	reach, cancel, release       func()
}

// Hold keeps matching calls from the runtime until the fault is released or their caller gives up.
// Here and below a nil match takes every call of the method. A match must not call the proxy.
func Hold[R proto.Message](p *Proxy, match func(R) bool) *Fault { return add(p, hold, match) }

// LoseReply completes matching calls in the runtime, then tells the caller that its deadline passed.
func LoseReply[R proto.Message](p *Proxy, match func(R) bool) *Fault { return add(p, lose, match) }

// DelayReply completes matching calls in the runtime, even if their caller gives up,
// and keeps the replies until the fault is released.
func DelayReply[R proto.Message](p *Proxy, match func(R) bool) *Fault { return add(p, delay, match) }

// First narrows a match to the first call that it accepts.
func First[R proto.Message](match func(R) bool) func(R) bool {
	var taken atomic.Bool
	return func(request R) bool { return (match == nil || match(request)) && taken.CompareAndSwap(false, true) }
}

// Reached is closed once a call is held, or the runtime has completed one whose reply is lost or delayed.
func (f *Fault) Reached() <-chan struct{} { return f.reached }

// Cancelled is closed once a caller has given up on a held call or a delayed reply.
func (f *Fault) Cancelled() <-chan struct{} { return f.cancelled }

// Calls returns how many calls have matched.
func (f *Fault) Calls() int { return int(f.calls.Load()) }

// Release lets the waiting calls go on, and no longer applies to later ones. It may be called again.
func (f *Fault) Release() { f.release() }

func add[R proto.Message](p *Proxy, k kind, match func(R) bool) *Fault {
	f := &Fault{kind: k, matches: func(request proto.Message) bool {
		typed, ok := request.(R)
		return ok && (match == nil || match(typed))
	}}
	f.reached, f.reach = latch()
	f.cancelled, f.cancel = latch()
	f.released, f.release = latch()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.faults = append(p.faults, f)
	return f
}

func latch() (chan struct{}, func()) {
	c := make(chan struct{})
	return c, sync.OnceFunc(func() { close(c) })
}

// record notes a request and returns the fault that applies to it, if any.
func (p *Proxy) record(request proto.Message) *Fault {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.requests = append(p.requests, request)
	for _, f := range p.faults {
		select {
		case <-f.released:
		default:
			if f.matches(request) {
				f.calls.Add(1)
				return f
			}
		}
	}
	return nil
}

func (f *Fault) wait(ctx context.Context) error {
	f.reach()
	select {
	case <-f.released:
		return nil
	case <-ctx.Done():
		f.cancel()
		return status.FromContextError(ctx.Err()).Err()
	}
}
