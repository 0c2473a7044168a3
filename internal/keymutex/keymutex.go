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
	mu     sync.Mutex
	locked map[string]chan struct{}
}

// Lock locks a name and returns the function that unlocks it. It fails if ctx ends first. While
// it waits, the pod's waiting message shows the name.
func (m *KeyMutex) Lock(ctx context.Context, name string) (unlock func(), err error) {
	for {
		m.mu.Lock()
		released, locked := m.locked[name]
		if !locked {
			released = make(chan struct{})
			if m.locked == nil {
				m.locked = map[string]chan struct{}{}
			}
			m.locked[name] = released
		}
		m.mu.Unlock()
		if !locked {
			return func() {
				m.mu.Lock()
				defer m.mu.Unlock()
				delete(m.locked, name)
				close(released)
			}, nil
		}
		steps.Report(ctx, "waiting for other work on %s", name)
		select {
		case <-released:
		case <-ctx.Done():
			return nil, fmt.Errorf("wait for other work on %s: %w", name, ctx.Err())
		}
	}
}
