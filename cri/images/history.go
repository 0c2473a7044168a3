package images

import (
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

const (
	firstBackOff = 10 * time.Second
	maxBackOff   = 300 * time.Second
)

// history remembers, for each pod, its failed pulls and whether its pull secrets were checked.
type history struct {
	mu   sync.Mutex
	pods map[types.UID]*podHistory
}

type podHistory struct {
	failures       map[string]failure // by image
	secretsChecked bool
}

type failure struct {
	err   Error
	delay time.Duration
}

// lastFailure returns the zero Error if the last pull did not fail.
func (h *history) lastFailure(uid types.UID, image string) *Error {
	h.mu.Lock()
	defer h.mu.Unlock()
	var last Error
	if pod := h.pods[uid]; pod != nil {
		last = pod.failures[image].err
	}
	return &last
}

// fail records a failure, and returns it with the time of the next try.
func (h *history) fail(uid types.UID, image string, err Error, now time.Time) *Error {
	h.mu.Lock()
	defer h.mu.Unlock()
	failures := h.of(uid).failures
	last := failures[image]
	delay := last.delay
	// Two containers of a pod that shared one failed pull count once.
	if !now.Before(last.err.RetryAt) {
		delay = min(max(2*delay, firstBackOff), maxBackOff)
	}
	err.RetryAt = now.Add(delay)
	failures[image] = failure{err, delay}
	return &err
}

func (h *history) succeed(uid types.UID, image string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if pod := h.pods[uid]; pod != nil {
		delete(pod.failures, image)
	}
}

// markSecretsChecked reports whether this is the first time.
func (h *history) markSecretsChecked(uid types.UID) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	pod := h.of(uid)
	first := !pod.secretsChecked
	pod.secretsChecked = true
	return first
}

func (h *history) forget(uid types.UID) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.pods, uid)
}

func (h *history) of(uid types.UID) *podHistory {
	if h.pods == nil {
		h.pods = map[types.UID]*podHistory{}
	}
	if h.pods[uid] == nil {
		h.pods[uid] = &podHistory{failures: map[string]failure{}}
	}
	return h.pods[uid]
}
