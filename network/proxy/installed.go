package proxy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"keelson/network/proxy/ebpf"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

// A Listing is a frontend that is in the kernel, with the mode whose rules hold it.
type Listing struct {
	service.Listing
	Mode string
}

// List reads the frontends of every mode from the kernel. It needs no running proxy.
func List(ctx context.Context) (all []Listing, _ error) {
	for _, m := range modes() {
		listings, err := m.list(ctx)
		if err != nil {
			return nil, fmt.Errorf("read the rules of mode %s: %w", m.name, err)
		}
		for _, l := range listings {
			all = append(all, Listing{l, m.name})
		}
	}
	return all, nil
}

// list reads the mode's frontends from the kernel. The nftables table is listed only under the mode that uses it.
func (m mode) list(ctx context.Context) ([]service.Listing, error) {
	if (m.hooks || m.name == "nftables") && m.hooks != ebpf.Installed(ebpf.Options{}) {
		return nil, nil
	}
	return m.open(service.Settings{}).List(ctx)
}

// installedFrontends returns what the kernel serves in any mode, since the last run may have used another. Unlike List,
// it logs a mode that cannot be read and goes on.
func installedFrontends(ctx context.Context) (all []service.Listing) {
	for _, m := range modes() {
		listings, err := m.list(ctx)
		if err != nil {
			slog.Warn("Cannot read which Services the kernel serves", "mode", m.name, "err", err)
		}
		all = append(all, listings...)
	}
	return all
}

// hasBackends reports whether the named mode's rules in the kernel send any address to a backend.
func hasBackends(ctx context.Context, name string) (bool, error) {
	if strings.HasPrefix(name, ebpfMode) {
		name = "nftables" // whose table serves even if the socket hook is gone
	}
	at := slices.IndexFunc(modes(), func(m mode) bool { return m.name == name })
	if at < 0 {
		return false, nil
	}
	listings, err := modes()[at].open(service.Settings{}).List(ctx)
	return slices.ContainsFunc(listings, func(l service.Listing) bool { return len(l.Backends) > 0 }), err
}

// RemoveRules removes Keelson's Service rules in every mode, and leaves kube-proxy's alone.
func RemoveRules(ctx context.Context) error {
	var failures []error
	for _, m := range modes() {
		if err := m.open(service.Settings{}).Cleanup(ctx); err != nil {
			failures = append(failures, fmt.Errorf("remove the rules of mode %s: %w", m.name, err))
		}
	}
	return errors.Join(failures...)
}

// RemoveRulesAndStock removes both Keelson's rules and kube-proxy's, in every mode.
func RemoveRulesAndStock(ctx context.Context) error { return removeLeftovers(ctx, mode{}) }

// removeLeftovers removes what kube-proxy and the other modes have installed.
// The active mode's rules must be in place, so that no request fails.
func removeLeftovers(ctx context.Context, active mode) error {
	var failures []error
	for _, m := range modes() {
		dataplane := m.open(service.Settings{})
		switch {
		case m.name == active.name, active.hooks && (m.hooks || m.name == "nftables"):
		case m.hooks: // its table goes, or stays, with the nftables mode
			failures = append(failures, ebpf.New(service.Settings{}, ebpf.Options{}).RemoveHooks())
		case m.name == "iptables" && active.name != "": // the active mode keeps rules of its own in the filter table
			failures = append(failures, iptables.RemoveServices(ctx))
			continue
		default:
			failures = append(failures, dataplane.Cleanup(ctx))
		}
		failures = append(failures, dataplane.RemoveStock(ctx))
	}
	return errors.Join(failures...)
}
