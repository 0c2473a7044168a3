// Package iptables programs Services with iptables. Its counterpart is kube-proxy's iptables proxier.
// It also keeps the accept rules that the other modes need in the filter table (see WithFirewall).
//
// The frontends of a Service port share the chain that picks a backend. A tree of chains, keyed
// on prefixes of the destination, dispatches to that chain, so a connection passes a few dozen
// rules and not one for each Service. An update rewrites only the chains that change.
package iptables

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/ipfamily"
	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/internal/xtables"
	"keelson/network/proxy/service"
)

// A Dataplane programs frontends with iptables. It implements service.Dataplane.
type Dataplane struct {
	settings service.Settings
	rulesets []*ruleset
	outage   *outage // nil while both families have a ruleset
	changes  xtables.ChangeDetector
}

// New prepares the back end, and changes nothing.
func New(settings service.Settings) *Dataplane {
	return &Dataplane{settings: settings}
}

// Supported returns what the node lacks for this back end. One IP family is enough.
func Supported(ctx context.Context) error {
	tool, err := xtables.Probe(ctx, ipfamily.IPv4)
	if errors.Is(err, xtables.ErrAbsent) {
		if v6, v6Err := xtables.Probe(ctx, ipfamily.IPv6); v6Err == nil {
			tool, err = v6, nil
		}
	}
	if err != nil {
		return err
	}
	return tool.CheckVersion()
}

// Replace installs exactly these frontends. In the same transactions, it removes the
// chains of a kube-proxy that ran before. It writes each IP family even if the other
// fails, and only a failure in the primary family is an error.
func (d *Dataplane) Replace(ctx context.Context, all []service.Frontend) (failure error) {
	d.rulesets, d.outage, d.changes = nil, nil, xtables.ChangeDetector{}
	refused := service.Refused{}
	for i, family := range d.settings.Families() {
		switch r, err := d.replaceFamily(ctx, family, all, refused); {
		case err == nil:
			d.rulesets = append(d.rulesets, r)
		case i == 0:
			failure = err
		default:
			d.outage = &outage{cause: service.Outage{Family: family, Err: err}, pending: map[service.Address]service.Frontend{}, backoff: newBackoff()}
			d.outage.postpone(all, nil, refused)
		}
	}
	d.reportOutage(ctx)
	return cmp.Or(failure, ctx.Err(), refused.OrNil())
}

// replaceFamily installs exactly those of the frontends that are in one IP family.
func (d *Dataplane) replaceFamily(ctx context.Context, family ipfamily.Family, all []service.Frontend, refused service.Refused) (*ruleset, error) {
	tool, err := xtables.Open(ctx, family)
	if err != nil {
		return nil, err
	}
	r := newRuleset(tool, d.settings)
	if err := r.stageChange(ctx, all, nil, refused); err != nil {
		return nil, err
	}
	return r, r.replace(ctx)
}

// Update rewrites the chains that one change affects.
func (d *Dataplane) Update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	refused := service.Refused{}
	for _, r := range d.rulesets {
		if err := r.stageChange(ctx, changed, removed, refused); err != nil {
			return err
		}
		script := r.updateScript()
		if err := r.tool.Restore(ctx, script); err != nil {
			return err
		}
		d.changes.Applied(script)
	}
	if d.outage != nil {
		d.outage.postpone(changed, removed, refused)
	}
	return refused.OrNil()
}

// Check reads the tables back if another program has changed any rule, and
// retries the secondary family if its rules could not be written.
func (d *Dataplane) Check(ctx context.Context) error {
	var tools []*xtables.Tool
	for _, r := range d.rulesets {
		tools = append(tools, r.tool)
	}
	err := d.changes.Verify(tools, []string{"nat", "filter"}, func() error {
		for _, r := range d.rulesets {
			if err := r.verify(ctx); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return d.retrySecondary(ctx)
}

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
