// Package wake holds what long-running loops wait on: a wake-up signal, a latch, a sleep and a back-off.
package wake

import (
	"context"
	"math"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// A Signal wakes a loop so that it reads its inputs again. Sending never blocks, and pending sends are coalesced.
type Signal chan struct{}

// New returns a signal that has not been sent.
func New() Signal { return make(Signal, 1) }

// Send wakes the receiver, now or when it next waits.
func (s Signal) Send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// A Latch is a channel that is closed once, to announce a one-time event such as a first sync.
type Latch struct {
	done chan struct{}
	once sync.Once
}

// NewLatch returns a latch that is not open yet.
func NewLatch() *Latch { return &Latch{done: make(chan struct{})} }

// Open releases all current and future waiters. It may be called more than once.
func (l *Latch) Open() { l.once.Do(func() { close(l.done) }) }

// Done is closed by Open.
func (l *Latch) Done() <-chan struct{} { return l.done }

// Wait blocks until the latch is open. It returns false if ctx ends first.
func (l *Latch) Wait(ctx context.Context) bool { return Await(ctx, l.done) }

// Await blocks until done is closed. It returns false if ctx ends first.
func Await(ctx context.Context, done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-ctx.Done():
		return false
	}
}

// Sleep waits for d, or until early (which may be nil) is signalled. It returns false if ctx has ended.
func Sleep(ctx context.Context, d time.Duration, early Signal) bool {
	select {
	case <-time.After(d):
	case <-early:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Backoff returns delays that start at first and double up to limit, where they stay. Step gives the next one.
func Backoff(first, limit time.Duration) wait.Backoff {
	return wait.Backoff{Duration: first, Factor: 2, Cap: limit, Steps: math.MaxInt}
}
