package server

import (
	"context"
	"crypto/sha256"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/apimachinery/pkg/util/cache"
)

// maxCachedReviews bounds each cache, since any caller can add entries.
const maxCachedReviews = 1024

// A reviewCache caches the results of TokenReviews or SubjectAccessReviews. It is keyed by the SHA-256 of the request,
// so it holds no token.
type reviewCache[T any] struct {
	results  *cache.LRUExpireCache
	inFlight singleflight.Group
}

func newReviewCache[T any]() *reviewCache[T] {
	return &reviewCache[T]{results: cache.NewLRUExpireCache(maxCachedReviews)}
}

// get returns the cached result, or else calls review, once for all concurrent callers with the same request. review
// also returns the result's TTL. Errors are not cached.
func (c *reviewCache[T]) get(ctx context.Context, request []byte, review func(context.Context) (T, time.Duration, error)) (T, error) {
	key := sha256.Sum256(request)
	if result, ok := c.results.Get(key); ok {
		return result.(T), nil
	}
	result, err, _ := c.inFlight.Do(string(key[:]), func() (any, error) {
		// Other callers may be waiting for this result, so the first caller's cancellation must not end the review.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reviewTimeout)
		defer cancel()
		result, ttl, err := review(ctx)
		if err == nil && ttl > 0 {
			c.results.Add(key, result, ttl)
		}
		return result, err
	})
	return result.(T), err
}
