package iptables

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/network/proxy/service"
)

const maxRetryDelay = time.Minute

func newBackoff() wait.Backoff { return wake.Backoff(2*time.Second, maxRetryDelay) }

// An outage is the state of the secondary IP family while its rules cannot be written.
// That family is retried alone, so that the primary one is not rewritten for each attempt.
type outage struct {
	cause   service.Outage
	pending map[service.Address]service.Frontend
	// needed is set once the family has had a frontend. Until then, nothing is retried.
	needed  bool
	backoff wait.Backoff
	retryAt time.Time
}

// postpone keeps the family's part of a change for the next attempt, and adds it to refused.
func (o *outage) postpone(changed []service.Frontend, removed []service.Address, refused service.Refused) {
	for _, address := range removed {
		delete(o.pending, address)
	}
	for _, f := range changed {
		if f.Family() == o.cause.Family {
			o.pending[f.Address], refused[f.Address], o.needed = f, o.cause, true
		}
	}
}

// retrySecondary writes the family's rules if an attempt is due. It returns an error even on success,
// so that the caller calls Replace and so learns that the frontends are no longer refused.
func (d *Dataplane) retrySecondary(ctx context.Context) error {
	o := d.outage
	if o == nil || !o.needed || time.Now().Before(o.retryAt) {
		return nil
	}
	defer d.reportOutage(ctx)
	if _, o.cause.Err = d.replaceFamily(ctx, o.cause.Family, slices.Collect(maps.Values(o.pending)), service.Refused{}); o.cause.Err == nil {
		d.outage = nil
		return fmt.Errorf("%s rules, which failed before, can be written now", o.cause.Family)
	}
	o.retryAt = time.Now().Add(o.backoff.Step())
	return o.cause
}

// reportOutage records the last attempt on the secondary family in the list of failing
// writes. A failure does not count while the family has had no frontend.
func (d *Dataplane) reportOutage(ctx context.Context) {
	var err error
	if o := d.outage; o != nil && o.needed {
		err = fmt.Errorf("%s: %w", o.cause.Family, o.cause.Err)
	}
	writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "Service rules of the secondary IP family"}, err)
}
