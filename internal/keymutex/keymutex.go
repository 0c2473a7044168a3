// Package keymutex has a mutex for each key, which serialises work on things that several pods share.
package keymutex

import (
	"context"
	"fmt"
	"sync"

	"keelson/internal/steps"
)

// A KeyMutex is a set of mutexes, one for each name. Its zero value is ready for use.
type KeyMutex struct {
	// locked has, for each locked name, a channel that is closed when it is unlocked.
	locked sync.Map
}

// Lock locks a name and returns the function that unlocks it. It fails if ctx ends first. While
// it waits, the pod's waiting message shows the name.
func (m *KeyMutex) Lock(ctx context.Context, name string) (unlock func(), err error) {
	for released := make(chan struct{}); ; {
		holder, locked := m.locked.LoadOrStore(name, released)
		if !locked {
			return func() {
				m.locked.Delete(name)
				close(released)
			}, nil
		}
		steps.Report(ctx, "waiting for other work on %s", name)
		select {
		case <-holder.(chan struct{}):
		case <-ctx.Done():
			return nil, fmt.Errorf("wait for other work on %s: %w", name, ctx.Err())
		}
	}
}
