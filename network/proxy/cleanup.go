package proxy

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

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
		if m.name == "iptables" && active.name != "" && active.name != m.name {
			// The active mode keeps rules of its own in the filter table.
			failures = append(failures, iptables.RemoveServices(ctx))
			continue
		}
		dataplane := m.open(service.Settings{})
		if m.name != active.name && !slices.Contains(active.builtOn, m.name) {
			failures = append(failures, dataplane.Cleanup(ctx))
		}
		failures = append(failures, dataplane.RemoveStock(ctx))
	}
	return errors.Join(failures...)
}
