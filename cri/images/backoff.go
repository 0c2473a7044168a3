package images

import (
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/wake"
)

const (
	initialBackOff = 10 * time.Second
	maxBackOff     = 300 * time.Second
)

// backoffs holds the pull back-off of each pod and image, until a pull succeeds or the pod is forgotten.
type backoffs struct {
	mu       sync.Mutex
	failures map[podImage]failure
}

type podImage struct {
	pod   types.UID
	image string
}

type failure struct {
	err     Error
	delay   time.Duration
	backoff wait.Backoff
}

// lastFailure returns the zero Error if the last pull did not fail.
func (b *backoffs) lastFailure(key podImage) Error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.failures[key].err
}

// fail records a failed pull, and returns err with RetryAt set.
func (b *backoffs) fail(key podImage, err Error) *Error {
	b.mu.Lock()
	defer b.mu.Unlock()
	f, known := b.failures[key]
	if !known {
		f.backoff = wake.Backoff(initialBackOff, maxBackOff)
	}
	// Two containers of a pod that shared one failed pull advance the back-off once.
	now := time.Now()
	if !now.Before(f.err.RetryAt) {
		f.delay = f.backoff.Step()
	}
	err.RetryAt = now.Add(f.delay)
	f.err = err
	b.failures[key] = f
	return &err
}

func (b *backoffs) reset(key podImage) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.failures, key)
}

func (b *backoffs) forget(uid types.UID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	maps.DeleteFunc(b.failures, func(key podImage, _ failure) bool { return key.pod == uid })
}
