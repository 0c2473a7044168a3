// Package turns owns the ordering of work on things that several pods share.
package turns

import (
	"context"
	"fmt"
	"sync"

	"keelson/internal/steps"
)

// Turns lets one caller at a time work on each name. Its zero value is ready for use.
type Turns struct {
	mu    sync.Mutex
	taken map[string]chan struct{}
}

// Take waits for the turn on a name, and returns the function that ends it. Unlike a
// lock's, the wait ends with ctx. The pod's waiting message shows the name meanwhile.
func (t *Turns) Take(ctx context.Context, name string) (done func(), err error) {
	for {
		t.mu.Lock()
		over, taken := t.taken[name]
		if !taken {
			over = make(chan struct{})
			if t.taken == nil {
				t.taken = map[string]chan struct{}{}
			}
			t.taken[name] = over
		}
		t.mu.Unlock()
		if !taken {
			return func() {
				t.mu.Lock()
				defer t.mu.Unlock()
				delete(t.taken, name)
				close(over)
			}, nil
		}
		steps.Report(ctx, "waiting for other work on %s", name)
		select {
		case <-over:
		case <-ctx.Done():
			return nil, fmt.Errorf("wait for other work on %s: %w", name, ctx.Err())
		}
	}
}
