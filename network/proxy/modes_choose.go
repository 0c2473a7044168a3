package proxy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"keelson/internal/wake"
	"keelson/internal/xtables"
)

// autoModes are those that rewrite only packets. An eBPF socket hook rewrites the address at connect(), so rules in a
// pod, such as a service mesh's, no longer see the Service's address. ebpf-host has that effect on host-network pods.
func autoModes() []string { return []string{"nftables", "iptables"} }

// checkMode refuses a name that is not that of a mode. It does no I/O.
func checkMode(name string) error {
	var names []string
	for _, m := range selectableModes() {
		names = append(names, m.name)
	}
	if name != autoMode && !slices.Contains(names, name) {
		return fmt.Errorf("proxy mode %q is not available: want %s or %s", name, strings.Join(names, ", "), autoMode)
	}
	return nil
}

// chooseMode returns the named mode or, for auto, the first that the node supports.
func chooseMode(ctx context.Context, name string) (mode, error) {
	var unsupported []error
	for _, m := range selectableModes() {
		if name != m.name && (name != autoMode || !slices.Contains(autoModes(), m.name)) {
			continue
		}
		if err := m.checkSupport(ctx); err != nil {
			unsupported = append(unsupported, fmt.Errorf("proxy mode %s: %w", m.name, err))
			continue
		}
		if name == autoMode {
			slog.Info("Chose the best proxy mode that this node supports", "mode", m.name, "passedOver", errors.Join(unsupported...))
		}
		return m, nil
	}
	return mode{}, errors.Join(append(unsupported, checkMode(name))...)
}

// SupportedMode returns the mode that the proxy would run in when asked for one, or what the node lacks.
func SupportedMode(ctx context.Context, name string) (string, error) {
	m, err := chooseMode(ctx, name)
	return m.name, err
}

// checkSupport returns what the node lacks for the mode, or nil. It retries transient errors, which must neither end
// the daemon nor make auto choose a lesser mode.
func (m mode) checkSupport(ctx context.Context) error {
	for backoff, first := wake.Backoff(minRetryDelay, maxRetryDelay), true; ; first = false {
		err := m.supported(ctx)
		if !isTransient(err) {
			return err
		}
		if first {
			slog.Warn("Cannot yet tell whether this node supports a proxy mode; will retry", "mode", m.name, "err", err)
		}
		if !wake.Sleep(ctx, backoff.Step(), nil) {
			return ctx.Err()
		}
	}
}

func isTransient(err error) bool {
	return slices.ContainsFunc([]error{
		xtables.ErrBusy, context.DeadlineExceeded,
		unix.EAGAIN, unix.EBUSY, unix.EINTR, unix.EMFILE, unix.ENFILE, unix.ENOBUFS, unix.ENOMEM, unix.ETXTBSY,
	}, func(transient error) bool { return errors.Is(err, transient) })
}
