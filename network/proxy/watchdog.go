package proxy

import (
	"fmt"
	"sync/atomic"
	"time"
)

// stuckAfter is far longer than writing the rules of the largest cluster takes.
const stuckAfter = 10 * time.Minute

// A stepTimer records when the sync loop's current step began. That tells a hung loop from one that is idle or
// retrying.
type stepTimer struct {
	// began is nil between steps.
	began atomic.Pointer[time.Time]
}

func (p *stepTimer) begin() (done func()) {
	p.began.Store(new(time.Now()))
	return func() { p.began.Store(nil) }
}

// Healthy fails only while one step of the sync loop hangs, which a restart may cure.
func (p *Proxy) Healthy() error {
	if began := p.step.began.Load(); began != nil && time.Since(*began) > stuckAfter {
		return fmt.Errorf("one change to Service rules has been under way for %s", time.Since(*began).Round(time.Second))
	}
	return nil
}

// Status returns the proxy half's part of the line that `systemctl status` shows.
func (p *Proxy) Status() string {
	if p.yielder.yielding.Load() {
		return "Services left to kube-proxy"
	}
	select {
	case <-p.synced:
		return "serving Services"
	default:
		return "Service rules not yet in place"
	}
}
