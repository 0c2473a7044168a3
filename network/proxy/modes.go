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
	// ebpfMode is the only one whose socket hook reaches beyond the node's network namespace.
	ebpfMode = "ebpf"
)

// autoModes leave a connection as it is until its packets are sent. A socket hook would change
// what the rules in a pod see, such as a mesh's, and even ebpf-host does so for pods on the host's network.
func autoModes() []string { return []string{"nftables", "iptables"} }

// A mode is one back end, under the name that the configuration gives it.
type mode struct {
	name string
	// open prepares the back end, and changes nothing.
	open func(service.Settings) service.Dataplane
	// supported says what the node lacks for this mode, and leaves no change.
	supported func(context.Context) error
	// builtOn names the modes whose rules this one installs too.
	builtOn []string
}

// modes returns the modes that are built.
func modes() []mode {
	return []mode{hookMode(ebpfMode, ebpf.Options{}), {
		name:      "nftables",
		open:      func(s service.Settings) service.Dataplane { return tableAlone{nftables.New(s)} },
		supported: nftables.Supported,
	}, {
		name:      "iptables",
		open:      func(s service.Settings) service.Dataplane { return iptables.New(s, xtables.System) },
		supported: func(ctx context.Context) error { return iptables.Supported(ctx, xtables.System) },
	}, {
		// Last, since kube-proxy's IP sets can go only after its iptables rules.
		name:      "ipvs",
		open:      func(s service.Settings) service.Dataplane { return ipvs.New(s) },
		supported: ipvs.Supported,
	}}
}

// choices returns all that the configuration may name: the modes, and their variants.
func choices() []mode {
	return append(modes(), hookMode("ebpf-host", ebpf.Options{HostNamespaceOnly: true}))
}

func hookMode(name string, options ebpf.Options) mode {
	return mode{
		name:      name,
		open:      func(s service.Settings) service.Dataplane { return hooks{ebpf.New(s, options)} },
		supported: func(ctx context.Context) error { return ebpf.Supported(ctx, options) },
		builtOn:   []string{ebpfMode, "nftables"},
	}
}

// The eBPF and nftables modes share a table. These two make it the nftables
// mode's to remove, and have it listed once, under the mode that is in use.
type (
	hooks      struct{ *ebpf.Dataplane }
	tableAlone struct{ *nftables.Dataplane }
)

func (h hooks) Cleanup(context.Context) error { return h.RemoveHooks() }

func (h hooks) List(ctx context.Context) ([]service.Listing, error) {
	if !ebpf.Installed(ebpf.Options{}) {
		return nil, nil
	}
	return h.Dataplane.List(ctx)
}

func (t tableAlone) List(ctx context.Context) ([]service.Listing, error) {
	if ebpf.Installed(ebpf.Options{}) {
		return nil, nil
	}
	return t.Dataplane.List(ctx)
}

// withFirewall returns the mode as it serves: its traffic is also let through iptables' filter table.
func (m mode) withFirewall() mode {
	if open := m.open; m.name != "iptables" {
		m.open = func(s service.Settings) service.Dataplane {
			return iptables.WithFirewall(open(s), s, xtables.System, m.name == "ipvs")
		}
	}
	return m
}

// checkMode refuses a name that is not that of a mode. It does no I/O.
func checkMode(name string) error {
	var names []string
	for _, m := range choices() {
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
	for _, m := range choices() {
		if name != m.name && (name != autoMode || !slices.Contains(autoModes(), m.name)) {
			continue
		}
		if err := m.lacks(ctx); err != nil {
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

// SupportedMode returns the mode that the proxy would run in when asked for one, or what the node lacks.
func SupportedMode(ctx context.Context, asked string) (string, error) {
	m, err := chooseMode(ctx, asked)
	return m.name, err
}

// lacks waits out errors that say nothing of the node. One of those must neither
// end the daemon nor make auto settle for a lesser mode.
func (m mode) lacks(ctx context.Context) error {
	for pause := firstRetry; ; pause = min(2*pause, lastRetry) {
		err := m.supported(ctx)
		if !isPassing(err) {
			return err
		}
		if pause == firstRetry {
			slog.Warn("Cannot yet tell whether this node supports a proxy mode; will retry", "mode", m.name, "err", err)
		}
		if !wake.Sleep(ctx, pause, nil) {
			return ctx.Err()
		}
	}
}

func isPassing(err error) bool {
	return slices.ContainsFunc([]error{
		xtables.ErrBusy, context.DeadlineExceeded,
		unix.EAGAIN, unix.EBUSY, unix.EINTR, unix.EMFILE, unix.ENFILE, unix.ENOBUFS, unix.ENOMEM, unix.ETXTBSY,
	}, func(passing error) bool { return errors.Is(err, passing) })
}
