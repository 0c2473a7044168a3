// Package config owns the proxy half's configuration: a KubeProxyConfiguration
// or kube-proxy's flags, with kube-proxy's defaults.
package config

import (
	"errors"
	"net/netip"
	"reflect"
	"slices"
	"time"

	componentbase "k8s.io/component-base/config/v1alpha1"
	"k8s.io/kube-proxy/config/v1alpha1"

	"keelson/internal/gates"
	"keelson/internal/version"
	"keelson/network/proxy/conntrack"
	"keelson/network/proxy/service"
)

// A Config is a configuration that has been defaulted and checked.
type Config struct {
	// File is the path that it was read from, if any.
	File string
	// Mode defaults to "iptables". Package proxy validates it.
	Mode string
	// HostnameOverride is the node's name, if one was given.
	HostnameOverride string
	componentbase.ClientConnectionConfiguration
	// Master, if set, replaces the API server's address in Kubeconfig.
	Master string
	// BindAddress overrides the node's primary address, unless it is unspecified.
	BindAddress netip.Addr
	// HealthzAddress and MetricsAddress are invalid if the port is turned off.
	HealthzAddress, MetricsAddress netip.AddrPort
	BindHardFail, Profiling        bool
	OOMScoreAdj                    int
	Conntrack                      conntrack.Settings
	LogFormat                      string
	Verbosity                      int
	// Warnings name the fields and flags that were set and have no effect.
	Warnings []string

	source            v1alpha1.KubeProxyConfiguration
	pods              service.PodTraffic
	nodePortAddresses []netip.Prefix
	nodePortsPrimary  bool
	ipvs              service.IPVSSettings
}

// InEffect returns the configuration with its defaults and overrides, in a mode.
func (c *Config) InEffect(mode string) v1alpha1.KubeProxyConfiguration {
	source := c.source
	source.Mode, source.HostnameOverride = v1alpha1.ProxyMode(mode), c.HostnameOverride
	source.Conntrack.TCPBeLiberal = c.Conntrack.TCPBeLiberal
	return source
}

// Gates returns featureGates over the defaults of a release.
func (c *Config) Gates(release *version.Current) gates.Set {
	return gates.Set{Given: c.source.FeatureGates, Current: release}
}

// SameAs reports whether two configurations have the same fields after defaulting.
func (c *Config) SameAs(other *Config) bool { return reflect.DeepEqual(c.source, other.source) }

// usesIPTablesSection reports whether a mode's common settings are under
// "iptables", as kube-proxy has it for IPVS too, and not under "nftables".
func usesIPTablesSection(mode string) bool { return mode == "iptables" || mode == "ipvs" }

// SyncPeriod returns the longest time between two checks of a mode's rules.
func (c *Config) SyncPeriod(mode string) time.Duration {
	switch mode {
	case "iptables":
		return c.source.IPTables.SyncPeriod.Duration
	case "ipvs":
		return c.source.IPVS.SyncPeriod.Duration
	}
	return c.source.NFTables.SyncPeriod.Duration
}

// Settings returns a back end's settings on a node with these addresses and pod CIDRs. It fails if the configuration
// needs an address or a pod CIDR, and the node has none.
func (c *Config) Settings(mode string, nodeIPs []netip.Addr, podCIDRs []netip.Prefix) (service.Settings, error) {
	s := service.Settings{
		IPv6First:          len(nodeIPs) > 0 && nodeIPs[0].Is6(),
		MasqueradeMark:     1 << *c.source.NFTables.MasqueradeBit,
		MasqueradeAll:      c.source.NFTables.MasqueradeAll,
		Pods:               c.pods,
		NodePortAddresses:  slices.Clone(c.nodePortAddresses),
		LocalhostNodePorts: mode == "iptables" && *c.source.IPTables.LocalhostNodePorts,
		TCPBeLiberal:       c.Conntrack.TCPBeLiberal,
		IPVS:               c.ipvs,
	}
	if usesIPTablesSection(mode) {
		s.MasqueradeMark, s.MasqueradeAll = 1<<*c.source.IPTables.MasqueradeBit, c.source.IPTables.MasqueradeAll
	}
	if c.source.DetectLocalMode == "NodeCIDR" {
		if len(podCIDRs) == 0 {
			return s, errors.New("detectLocalMode is NodeCIDR, and the Node has no pod CIDR")
		}
		s.Pods.CIDRs = podCIDRs
	}
	if c.nodePortsPrimary || len(c.nodePortAddresses) == 0 && !usesIPTablesSection(mode) {
		if len(nodeIPs) == 0 {
			return s, errors.New("NodePorts are served on the Node's primary addresses, and it has none")
		}
		for _, ip := range nodeIPs {
			s.NodePortAddresses = append(s.NodePortAddresses, netip.PrefixFrom(ip, ip.BitLen()))
		}
	}
	return s, nil
}
