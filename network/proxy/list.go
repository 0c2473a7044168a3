package proxy

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	"keelson/network/proxy/nftables"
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
		listings, err := m.open(service.Settings{}).List(ctx)
		if err != nil {
			return nil, fmt.Errorf("read the rules of mode %s: %w", m.name, err)
		}
		for _, l := range listings {
			all = append(all, Listing{l, m.name})
		}
	}
	return all, nil
}

// installedFrontends returns what the kernel serves in any mode, since the last run may have used another. Unlike List,
// it logs a mode that cannot be read and goes on.
func installedFrontends(ctx context.Context) (all []service.Listing) {
	for _, m := range modes() {
		listings, err := m.open(service.Settings{}).List(ctx)
		if err != nil {
			slog.Warn("Cannot read which Services the kernel serves", "mode", m.name, "err", err)
		}
		all = append(all, listings...)
	}
	return all
}

// hasBackends reports whether the named mode's rules in the kernel send any address to a backend.
func hasBackends(ctx context.Context, name string) (bool, error) {
	at := slices.IndexFunc(selectableModes(), func(m mode) bool { return m.name == name })
	if at < 0 {
		return false, nil
	}
	listings, err := selectableModes()[at].listRules(ctx)
	return slices.ContainsFunc(listings, func(l service.Listing) bool { return len(l.Backends) > 0 }), err
}

// listRules lists a mode's packet rules. For the eBPF modes, it reads the nftables table even if the socket hook is
// gone.
func (m mode) listRules(ctx context.Context) ([]service.Listing, error) {
	if m.name == "nftables" || slices.Contains(m.builtOn, "nftables") {
		return nftables.New(service.Settings{}).List(ctx)
	}
	return m.open(service.Settings{}).List(ctx)
}
