package node

import (
	"context"
	"sync"
	"time"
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

// longer returns the delay that follows the last one, which is zero after a success.
func longer(last, limit time.Duration) time.Duration {
	return min(max(2*last, 50*time.Millisecond), limit)
}
