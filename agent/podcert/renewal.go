package podcert

import (
	"context"
	"crypto"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"keelson/internal/wake"
)

const (
	// maxJitter spreads the renewals of pods that started together. The API server makes signers leave twice as long.
	maxJitter = 5 * time.Minute
	// overdueAfter is how long a renewal may take before the pod is warned.
	overdueAfter = 10 * time.Minute
	// clockCheck is the longest sleep before a renewal. Certificates expire by the wall clock, and timers
	// notice neither a step of that clock nor a suspended machine.
	clockCheck = 5 * time.Minute
)

// refreshTime returns when to renew a certificate: a little after it is due, but not before earliest,
// and within the first half of the time that is left by then.
func refreshTime(due, notAfter, earliest time.Time) time.Time {
	if due.Before(earliest) {
		due = earliest.Round(0)
	}
	return due.Add(rand.N(max(1, min(maxJitter, notAfter.Sub(due)/2))))
}

// maintain gets a source's certificates, one after another, until ctx ends. held is the present one, or nil.
func (s *Store) maintain(ctx context.Context, c *source, held *credential) {
	for ctx.Err() == nil {
		stopWarnings := s.scheduleWarnings(c, held)
		for held != nil && time.Now().Before(held.refreshAt) && ctx.Err() == nil {
			wake.Sleep(ctx, min(clockCheck, time.Until(held.refreshAt)), nil)
		}
		if held = s.obtain(ctx, c); held == nil {
			<-ctx.Done()
		} else {
			s.update(c, func(p *progress) { *p = progress{held: held} })
		}
		stopWarnings()
	}
}

// scheduleWarnings has the pod warned if a certificate, which may be nil, is not replaced in time.
func (s *Store) scheduleWarnings(c *source, held *credential) (stop func()) {
	if held == nil {
		return func() {}
	}
	warnAt := func(at time.Time, reason, summary string) *time.Timer {
		return time.AfterFunc(time.Until(at), func() {
			s.mu.Lock()
			obstacle := c.obstacle()
			s.mu.Unlock()
			s.options.Warn(c.pod, reason, fmt.Sprintf("%s in volume %q, from signer %q: %s", summary, c.volume, c.spec.SignerName, obstacle))
		})
	}
	overdue := warnAt(held.refreshAt.Add(overdueAfter), "CertificateOverdueForRefresh", "PodCertificate refresh overdue")
	expired := warnAt(held.notAfter, "CertificateExpired", "PodCertificate expired")
	return func() {
		overdue.Stop()
		expired.Stop()
	}
}

// obtain makes a key and requests its certificate until it has one. It returns nil if ctx ends, or if trying again is futile.
func (s *Store) obtain(ctx context.Context, c *source) *credential {
	key, err := s.newKey(ctx, c)
	if err != nil {
		s.update(c, func(p *progress) { p.err = err })
		return nil
	}
	// A request that was deleted is soon made again. One that the signer failed on is likely to fail again.
	afterLoss, afterFailure := wake.Backoff(time.Second, 5*time.Minute), wake.Backoff(time.Minute, 15*time.Minute)
	for {
		issued, err := s.request(ctx, c, key)
		if err == nil || ctx.Err() != nil {
			return issued
		}
		pause := &afterLoss
		refused, isRefusal := errors.AsType[*refusal](err)
		s.update(c, func(p *progress) { p.request, p.err, p.refusal = "", err, refused })
		if isRefusal {
			if s.options.Warn(c.pod, refused.condition, refused.Error()); refused.isFinal() {
				return nil
			}
			pause = &afterFailure
		}
		if !wake.Sleep(ctx, pause.Step(), nil) {
			return nil
		}
	}
}

func (s *Store) newKey(ctx context.Context, c *source) (crypto.Signer, error) {
	if err := c.keys.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer c.keys.Release(1)
	if strings.HasPrefix(c.spec.KeyType, "RSA") {
		if err := s.rsaKeys.Acquire(ctx, 1); err != nil {
			return nil, err
		}
		defer s.rsaKeys.Release(1)
	}
	return generateKey(c.spec.KeyType)
}
