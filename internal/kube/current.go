package kube

import (
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/watch"
)

// catchUpTime is how long a resumed watch is given to deliver what it has missed, or the error that its version is too old.
const catchUpTime = 250 * time.Millisecond

// A reportingWatch calls CacheOptions.OnCurrent.
type reportingWatch struct {
	watch.Interface
	onCurrent func(bool)

	mu      sync.Mutex
	stopped bool
}

func newReportingWatch(w watch.Interface, followsList bool, onCurrent func(bool)) watch.Interface {
	r := &reportingWatch{Interface: w, onCurrent: onCurrent}
	if followsList {
		r.caughtUp()
	} else {
		time.AfterFunc(catchUpTime, r.caughtUp)
	}
	return r
}

func (r *reportingWatch) caughtUp() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.stopped {
		r.onCurrent(true)
	}
}

// Stop is called by the reflector however the watch has ended.
func (r *reportingWatch) Stop() {
	r.Interface.Stop()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.stopped {
		r.stopped = true
		r.onCurrent(false)
	}
}
