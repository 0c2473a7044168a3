package server

import (
	"context"
	"crypto/sha256"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/apimachinery/pkg/util/cache"
)

// maxAnswers bounds each cache, since any caller can add to it.
const maxAnswers = 1024

// answers caches the API server's reviews. It keeps a question only as its
// digest, so it holds no token.
type answers[T any] struct {
	known  *cache.LRUExpireCache
	asking singleflight.Group
}

func newAnswers[T any]() *answers[T] {
	return &answers[T]{known: cache.NewLRUExpireCache(maxAnswers)}
}

// get returns the cached answer, or else calls ask, once for all who ask at the
// same time. ask says how long its answer holds; errors are not kept.
func (a *answers[T]) get(ctx context.Context, question []byte, ask func(context.Context) (T, time.Duration, error)) (T, error) {
	key := sha256.Sum256(question)
	if answer, ok := a.known.Get(key); ok {
		return answer.(T), nil
	}
	answer, err, _ := a.asking.Do(string(key[:]), func() (any, error) {
		// Others may be waiting for this answer, so the first caller's leaving does not cancel it.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reviewTimeout)
		defer cancel()
		answer, ttl, err := ask(ctx)
		if err == nil && ttl > 0 {
			a.known.Add(key, answer, ttl)
		}
		return answer, err
	})
	return answer.(T), err
}
