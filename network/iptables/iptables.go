// Package iptables owns the iptables back end.
//
// Each frontend has one chain that picks a backend. A tree of chains, keyed on
// bits of the destination, leads to it, so a connection passes a few dozen rules
// and not one for each Service. An update rewrites only the chains that change.
package iptables

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"keelson/network/iptables/xtables"
	"keelson/network/service"
)

// A Dataplane programs frontends with iptables. It implements service.Dataplane.
type Dataplane struct {
	settings service.Settings
	variant  xtables.Variant
	rulesets []*ruleset
	// absent says why a family has no ruleset.
	absent map[service.Family]error
	// setAside is the IPv6 tool if it failed while no Service needed it.
	setAside *xtables.Tool
	watch    xtables.Watch
}

// New prepares the back end, and changes nothing.
func New(settings service.Settings, variant xtables.Variant) *Dataplane {
	return &Dataplane{settings: settings, variant: variant}
}

// Replace installs exactly these frontends. In the same transactions, it removes
// the chains of a kube-proxy that ran before.
func (d *Dataplane) Replace(ctx context.Context, all []service.Frontend) error {
	d.rulesets, d.setAside, d.absent, d.watch = nil, nil, map[service.Family]error{}, xtables.Watch{}
	for _, family := range []service.Family{service.IPv4, service.IPv6} {
		switch tool, err := xtables.Find(ctx, family, d.variant); {
		case family == service.IPv6 && errors.Is(err, xtables.ErrAbsent):
			d.absent[family] = err
		case err != nil:
			return err
		default:
			d.rulesets = append(d.rulesets, newRuleset(tool, d.settings))
		}
	}
	refused, err := d.stage(ctx, all)
	if err != nil {
		return err
	}
	for _, r := range d.rulesets {
		err := r.replace(ctx)
		if err == nil && r.routesLoopback() {
			err = routeLoopback()
		}
		if err != nil && r.tool.Family == service.IPv6 && !usesIPv6(all) && ctx.Err() == nil {
			// A kernel that lacks some IPv6 module must not fail an IPv4 cluster.
			d.rulesets, d.setAside, d.absent[service.IPv6] = d.rulesets[:1], r.tool, err
		} else if err != nil {
			return err
		}
	}
	return refused
}

// Update rewrites the chains that one change affects.
func (d *Dataplane) Update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	if d.setAside != nil && usesIPv6(changed) && newRuleset(d.setAside, d.settings).replace(ctx) == nil {
		return errors.New("IPv6 rules, which failed before, can be written now")
	}
	for _, address := range removed {
		if r := d.ruleset(address.Family()); r != nil {
			r.remove(address)
		}
	}
	refused, err := d.stage(ctx, changed)
	if err != nil {
		return err
	}
	for _, r := range d.rulesets {
		script := r.changes()
		if err := r.tool.Restore(ctx, script); err != nil {
			return err
		}
		d.watch.Applied(script)
	}
	return refused
}

// Check reads the tables back if someone else has changed any rule.
func (d *Dataplane) Check(ctx context.Context) error {
	var tools []*xtables.Tool
	for _, r := range d.rulesets {
		tools = append(tools, r.tool)
	}
	return d.watch.Verify(tools, []string{"nat", "filter"}, func() error {
		for _, r := range d.rulesets {
			if err := r.verify(ctx); err != nil {
				return err
			}
		}
		return nil
	})
}

// stage stages the frontends that the kernel can serve, and the removal of the
// others, which it returns as a service.Refused.
func (d *Dataplane) stage(ctx context.Context, frontends []service.Frontend) (refusals, err error) {
	refused := service.Refused{}
	for _, f := range frontends {
		r := d.ruleset(f.Family())
		if r == nil {
			refused[f.Address] = d.absent[f.Family()]
			continue
		}
		switch lack, err := r.lacks(ctx, f); {
		case err != nil:
			return nil, err
		case lack != nil:
			refused[f.Address] = lack
			r.remove(f.Address)
		default:
			r.set(f)
		}
	}
	if len(refused) > 0 {
		return refused, nil
	}
	return nil, nil
}

func (d *Dataplane) ruleset(family service.Family) *ruleset {
	for _, r := range d.rulesets {
		if r.tool.Family == family {
			return r
		}
	}
	return nil
}

func usesIPv6(frontends []service.Frontend) bool {
	for _, f := range frontends {
		if f.Family() == service.IPv6 {
			return true
		}
	}
	return false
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
