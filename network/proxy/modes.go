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
	"keelson/network/proxy/ebpf"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/ipvs"
	"keelson/network/proxy/nftables"
	"keelson/network/proxy/service"
)

const (
	// autoMode asks for the best of autoModes that the node supports.
	autoMode = "auto"
	// ebpfMode is the only mode whose socket hook also acts in the pods' network namespaces.
	ebpfMode = "ebpf"
)

// A mode is one back end, under the name that the configuration gives it.
type mode struct {
	name string
	// open prepares the back end, and changes nothing.
	open func(service.Settings) service.Dataplane
	// supported returns what the node lacks for this mode, or nil. It leaves no change behind.
	supported func(context.Context) error
	// hooks is set for the eBPF modes, which also install the table of the nftables mode.
	hooks bool
}

// modes returns one mode for each back end, in the order in which their rules are removed.
func modes() []mode {
	return []mode{newEBPFMode(ebpfMode, ebpf.Options{}), {
		name:      "nftables",
		open:      func(s service.Settings) service.Dataplane { return nftables.New(s) },
		supported: nftables.Supported,
	}, {
		name:      "iptables",
		open:      func(s service.Settings) service.Dataplane { return iptables.New(s) },
		supported: iptables.Supported,
	}, {
		// Last, since kube-proxy's IP sets can go only after its iptables rules.
		name:      "ipvs",
		open:      func(s service.Settings) service.Dataplane { return ipvs.New(s) },
		supported: ipvs.Supported,
	}}
}

// selectableModes returns the modes that the configuration may name, which include the variant ebpf-host.
func selectableModes() []mode {
	return append(modes(), newEBPFMode("ebpf-host", ebpf.Options{HostNamespaceOnly: true}))
}

func newEBPFMode(name string, options ebpf.Options) mode {
	return mode{
		name:      name,
		open:      func(s service.Settings) service.Dataplane { return ebpf.New(s, options) },
		supported: func(ctx context.Context) error { return ebpf.Supported(ctx, options) },
		hooks:     true,
	}
}

// withFirewall returns a mode that also accepts its traffic in iptables' filter table, as iptables mode does by itself.
func (m mode) withFirewall() mode {
	if open := m.open; m.name != "iptables" {
		m.open = func(s service.Settings) service.Dataplane {
			return iptables.WithFirewall(open(s), s, m.name == "ipvs")
		}
	}
	return m
}

// autoModes are those that rewrite only packets. An eBPF socket hook rewrites the address at connect(), so rules in a
// pod, such as a service mesh's, no longer see the Service's address. ebpf-host has that effect on host-network pods.
var autoModes = []string{"nftables", "iptables"}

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
		if name != m.name && (name != autoMode || !slices.Contains(autoModes, m.name)) {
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
