package wake

import (
	"context"
	"sync"
)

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
func (l *Latch) Wait(ctx context.Context) bool {
	select {
	case <-l.done:
		return true
	case <-ctx.Done():
		return false
	}
}
