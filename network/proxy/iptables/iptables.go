// Package iptables owns the iptables back end.
//
// The frontends of a Service port share the chain that picks a backend. A tree of
// chains, keyed on prefixes of the destination, leads to it, so a connection passes a few
// dozen rules and not one for each Service. An update rewrites only the chains that change.
package iptables

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"keelson/internal/ipfamily"
	"keelson/internal/xtables"
	"keelson/network/proxy/service"
)

// A Dataplane programs frontends with iptables. It implements service.Dataplane.
type Dataplane struct {
	settings service.Settings
	variant  xtables.Variant
	rulesets []*ruleset
	outage   *outage // nil while both families have a ruleset
	changes  xtables.ChangeDetector
}

// New prepares the back end, and changes nothing.
func New(settings service.Settings, variant xtables.Variant) *Dataplane {
	return &Dataplane{settings: settings, variant: variant}
}

// Supported says what the node lacks for this back end. One family is enough.
func Supported(ctx context.Context, variant xtables.Variant) error {
	tool, err := xtables.Probe(ctx, ipfamily.IPv4, variant)
	if errors.Is(err, xtables.ErrAbsent) {
		if other, lack := xtables.Probe(ctx, ipfamily.IPv6, variant); lack == nil {
			tool, err = other, nil
		}
	}
	if err != nil {
		return err
	}
	return tool.CheckVersion()
}

// Replace installs exactly these frontends. In the same transactions, it removes
// the chains of a kube-proxy that ran before. Each family is written whatever
// becomes of the other, and only the primary one can make it fail.
func (d *Dataplane) Replace(ctx context.Context, all []service.Frontend) (failure error) {
	d.rulesets, d.outage, d.changes = nil, nil, xtables.ChangeDetector{}
	refused := service.Refused{}
	for i, family := range d.settings.Families() {
		switch r, err := d.write(ctx, family, all, refused); {
		case err == nil:
			d.rulesets = append(d.rulesets, r)
		case i == 0:
			failure = err
		default:
			d.outage = newOutage(family, err)
			d.outage.hold(all, nil, refused)
		}
	}
	d.reportOutage(ctx)
	return cmp.Or(failure, ctx.Err(), refused.OrNil())
}

// write installs exactly those of the frontends that are in one family.
func (d *Dataplane) write(ctx context.Context, family ipfamily.Family, all []service.Frontend, refused service.Refused) (*ruleset, error) {
	tool, err := xtables.Open(ctx, family, d.variant)
	if err != nil {
		return nil, err
	}
	r := newRuleset(tool, d.settings)
	if err := r.accept(ctx, all, nil, refused); err != nil {
		return nil, err
	}
	return r, r.replace(ctx)
}

// Update rewrites the chains that one change affects.
func (d *Dataplane) Update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	refused := service.Refused{}
	for _, r := range d.rulesets {
		if err := r.accept(ctx, changed, removed, refused); err != nil {
			return err
		}
		script := r.changes()
		if err := r.tool.Restore(ctx, script); err != nil {
			return err
		}
		d.changes.Applied(script)
	}
	if d.outage != nil {
		d.outage.hold(changed, removed, refused)
	}
	return refused.OrNil()
}

// Check reads the tables back if someone else has changed any rule, and tries
// again to write those of a family that failed.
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
	return d.retry(ctx)
}

// routeLoopback lets a connection from 127.0.0.1 leave for a backend.
func routeLoopback() error {
	const path = "/proc/sys/net/ipv4/conf/all/route_localnet"
	// In an unprivileged container it is read-only, and has been set beforehand.
	if value, err := os.ReadFile(path); err == nil && strings.TrimSpace(string(value)) == "1" {
		return nil
	}
	if err := os.WriteFile(path, []byte("1"), 0); err != nil {
		return fmt.Errorf("serve NodePorts on localhost (iptables.localhostNodePorts turns that off): %w", err)
	}
	return nil
}
