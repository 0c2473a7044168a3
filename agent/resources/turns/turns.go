// Package turns owns the queues for work that only one caller may do at a time, and that may hang.
package turns

import (
	"context"
	"sync"
)

// A Set has one turn for each key. Its zero value is ready for use.
type Set[K comparable] struct {
	mu sync.Mutex
	// taken has a channel for each turn under way, closed when that is over.
	taken map[K]chan struct{}
}

// Take waits until nobody else has a key's turn. Unlike a lock's, the wait ends with ctx.
func (s *Set[K]) Take(ctx context.Context, key K) (done func(), err error) {
	for {
		s.mu.Lock()
		over, taken := s.taken[key]
		if !taken {
			if s.taken == nil {
				s.taken = map[K]chan struct{}{}
			}
			over = make(chan struct{})
			s.taken[key] = over
		}
		s.mu.Unlock()
		if !taken {
			return func() {
				s.mu.Lock()
				defer s.mu.Unlock()
				delete(s.taken, key)
				close(over)
			}, nil
		}
		select {
		case <-over:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
