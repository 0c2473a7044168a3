package proxy

import (
	"context"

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
	// builtOn names the modes whose rules this one installs too.
	builtOn []string
}

// modes returns one mode for each back end, in the order in which their rules are removed.
func modes() []mode {
	return []mode{newEBPFMode(ebpfMode, ebpf.Options{}), {
		name:      "nftables",
		open:      func(s service.Settings) service.Dataplane { return nftablesDataplane{nftables.New(s)} },
		supported: nftables.Supported,
	}, {
		name:      "iptables",
		open:      func(s service.Settings) service.Dataplane { return iptables.New(s) },
		supported: func(ctx context.Context) error { return iptables.Supported(ctx) },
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
		open:      func(s service.Settings) service.Dataplane { return ebpfDataplane{ebpf.New(s, options)} },
		supported: func(ctx context.Context) error { return ebpf.Supported(ctx, options) },
		builtOn:   []string{ebpfMode, "nftables"},
	}
}

// The eBPF and nftables modes share one nftables table. With these wrappers, only the nftables mode removes the table,
// and only the mode that is in use lists it.
type (
	ebpfDataplane     struct{ *ebpf.Dataplane }
	nftablesDataplane struct{ *nftables.Dataplane }
)

func (h ebpfDataplane) Cleanup(context.Context) error { return h.RemoveHooks() }

func (h ebpfDataplane) List(ctx context.Context) ([]service.Listing, error) {
	if !ebpf.Installed(ebpf.Options{}) {
		return nil, nil
	}
	return h.Dataplane.List(ctx)
}

func (t nftablesDataplane) List(ctx context.Context) ([]service.Listing, error) {
	if ebpf.Installed(ebpf.Options{}) {
		return nil, nil
	}
	return t.Dataplane.List(ctx)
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
