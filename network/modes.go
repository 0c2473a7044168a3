package network

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"keelson/network/iptables"
	"keelson/network/iptables/xtables"
	"keelson/network/service"
)

// autoMode asks for the best mode that the node supports.
const autoMode = "auto"

// A mode is one back end, under the name that the configuration gives it.
type mode struct {
	name string
	// open prepares the back end, and changes nothing.
	open func(service.Settings) service.Dataplane
	// supported says what the node lacks for this mode, and leaves no change.
	supported func(context.Context) error
	// builtOn names the mode whose rules this one installs too, if any.
	builtOn string
}

// modes returns the modes that are built, the best first.
func modes() []mode {
	return []mode{{
		name: "iptables",
		open: func(s service.Settings) service.Dataplane { return iptables.New(s, xtables.System) },
		supported: func(ctx context.Context) error {
			_, err := xtables.Find(ctx, service.IPv4, xtables.System)
			return err
		},
	}}
}

// checkMode refuses a name that is not that of a mode. It does no I/O.
func checkMode(name string) error {
	var names []string
	for _, m := range modes() {
		names = append(names, m.name)
	}
	if name != autoMode && !slices.Contains(names, name) {
		return fmt.Errorf("proxy mode %q is not available: want %s or %s", name, strings.Join(names, ", "), autoMode)
	}
	return nil
}

// chooseMode returns the named mode or, for auto, the first that the node supports.
func chooseMode(ctx context.Context, name string) (mode, error) {
	var lacks []error
	for _, m := range modes() {
		if name != m.name && name != autoMode {
			continue
		}
		if err := m.supported(ctx); err != nil {
			lacks = append(lacks, fmt.Errorf("proxy mode %s: %w", m.name, err))
			continue
		}
		if name == autoMode {
			slog.Info("Chose the best proxy mode that this node supports", "mode", m.name, "passedOver", errors.Join(lacks...))
		}
		return m, nil
	}
	return mode{}, errors.Join(append(lacks, checkMode(name))...)
}

// removeLeftovers removes what kube-proxy and the other modes have installed.
// The active mode's rules must be in place, so that no request fails.
func removeLeftovers(ctx context.Context, active mode) error {
	var failures []error
	for _, m := range modes() {
		dataplane := m.open(service.Settings{})
		if m.name != active.name && m.name != active.builtOn {
			failures = append(failures, dataplane.Cleanup(ctx))
		}
		failures = append(failures, dataplane.RemoveStock(ctx))
	}
	return errors.Join(failures...)
}
