package iptables

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"keelson/internal/ipfamily"
	"keelson/internal/writes"
	"keelson/network/proxy/service"
)

const firstPause, lastPause = 2 * time.Second, time.Minute

func longer(pause time.Duration) time.Duration { return min(max(2*pause, firstPause), lastPause) }

// An outage is the secondary family while its rules cannot be written. It is
// retried by itself, so the primary family is not rewritten for each attempt.
type outage struct {
	cause   service.Outage
	waiting map[service.Address]service.Frontend
	// needed is set by the family's first frontend. Without one, nothing is retried.
	needed bool
	pause  time.Duration
	due    time.Time
}

func newOutage(family ipfamily.Family, err error) *outage {
	return &outage{cause: service.Outage{Family: family, Err: err}, waiting: map[service.Address]service.Frontend{}}
}

// hold keeps the family's part of a change for later, and refuses it for now.
func (o *outage) hold(changed []service.Frontend, removed []service.Address, refused service.Refused) {
	for _, address := range removed {
		delete(o.waiting, address)
	}
	for _, f := range changed {
		if f.Family() == o.cause.Family {
			o.waiting[f.Address], refused[f.Address], o.needed = f, o.cause, true
		}
	}
}

// retry writes the family's rules if an attempt is due. Success is an error that
// calls for Replace, since the caller must learn that the frontends are served.
func (d *Dataplane) retry(ctx context.Context) error {
	o := d.outage
	if o == nil || !o.needed || time.Now().Before(o.due) {
		return nil
	}
	defer d.reportOutage(ctx)
	if _, o.cause.Err = d.write(ctx, o.cause.Family, slices.Collect(maps.Values(o.waiting)), service.Refused{}); o.cause.Err == nil {
		d.outage = nil
		return fmt.Errorf("%s rules, which failed before, can be written now", o.cause.Family)
	}
	o.pause = longer(o.pause)
	o.due = time.Now().Add(o.pause)
	return o.cause
}

// reportOutage tells of an attempt on the secondary family. One that nothing needs has not failed.
func (d *Dataplane) reportOutage(ctx context.Context) {
	var err error
	if o := d.outage; o != nil && o.needed {
		err = fmt.Errorf("%s: %w", o.cause.Family, o.cause.Err)
	}
	writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "Service rules of the secondary IP family"}, err)
}
