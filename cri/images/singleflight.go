package images

import (
	"context"
	"sync"
)

// singleflight runs one call for all concurrent callers with the same key. Unlike the package of that name, it
// cancels the call when the last caller has left.
type singleflight[K comparable, V any] struct {
	mu    sync.Mutex
	calls map[K]*call[V]
}

type call[V any] struct {
	waiters int // guarded by singleflight.mu
	cancel  context.CancelFunc

	done  chan struct{}
	value V
	err   error
}

func (s *singleflight[K, V]) do(ctx context.Context, key K, run func(context.Context) (V, error)) (zero V, _ error) {
	if err := ctx.Err(); err != nil {
		return zero, err
	}
	c := s.join(ctx, key, run)
	defer s.leave(key, c)
	select {
	case <-c.done:
		return c.value, c.err
	case <-ctx.Done():
		return zero, ctx.Err()
	}
}

func (s *singleflight[K, V]) join(ctx context.Context, key K, run func(context.Context) (V, error)) *call[V] {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.calls[key]; c != nil {
		c.waiters++
		return c
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	c := &call[V]{waiters: 1, cancel: cancel, done: make(chan struct{})}
	if s.calls == nil {
		s.calls = map[K]*call[V]{}
	}
	s.calls[key] = c
	go func() {
		c.value, c.err = run(ctx)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.remove(key, c)
		close(c.done)
	}()
	return c
}

func (s *singleflight[K, V]) leave(key K, c *call[V]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.waiters--; c.waiters == 0 {
		s.remove(key, c)
		c.cancel()
	}
}

// remove keeps later callers from joining c. It leaves a newer call with the same key in place.
func (s *singleflight[K, V]) remove(key K, c *call[V]) {
	if s.calls[key] == c {
		delete(s.calls, key)
	}
}
