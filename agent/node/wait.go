package node

import (
	"context"
	"sync"
	"time"

	"keelson/internal/wake"
)

// A latch opens once and stays open.
type latch struct {
	done chan struct{}
	open func()
}

func newLatch() *latch {
	done := make(chan struct{})
	return &latch{done: done, open: sync.OnceFunc(func() { close(done) })}
}

// wait reports whether the latch opened before ctx ended.
func (l *latch) wait(ctx context.Context) bool {
	select {
	case <-l.done:
		return true
	case <-ctx.Done():
		return false
	}
}

// pause waits for a time or for a signal, which may be nil. It reports whether to go on.
func pause(ctx context.Context, d time.Duration, early wake.Signal) bool {
	select {
	case <-time.After(d):
	case <-early:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// longer returns the delay that follows the last one, which is zero after a success.
func longer(last, limit time.Duration) time.Duration {
	return min(max(2*last, 50*time.Millisecond), limit)
}
