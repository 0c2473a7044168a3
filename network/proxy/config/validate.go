package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"k8s.io/kube-proxy/config/v1alpha1"
	"k8s.io/utils/cpuset"

	"keelson/internal/gates"
	"keelson/network/proxy/conntrack"
	"keelson/network/proxy/service"
)

// fieldErrors collects all validation errors of a configuration, so that they are reported together.
type fieldErrors []error

func (f *fieldErrors) add(field, format string, args ...any) {
	*f = append(*f, fmt.Errorf("%s: %s", field, fmt.Sprintf(format, args...)))
}

// validate turns a defaulted KubeProxyConfiguration into a Config. mode, if set, overrides its own.
func validate(source v1alpha1.KubeProxyConfiguration, mode string) (*Config, error) {
	var f fieldErrors
	f.within("clientConnection.burst", source.ClientConnection.Burst, 0, 1<<30)
	c := &Config{
		ClientConnectionConfiguration: source.ClientConnection,

		Mode:             cmp.Or(mode, string(source.Mode)),
		HostnameOverride: source.HostnameOverride,
		HealthzAddress:   f.listenAddress("healthzBindAddress", source.HealthzBindAddress, 10256),
		MetricsAddress:   f.listenAddress("metricsBindAddress", source.MetricsBindAddress, 10249),
		BindHardFail:     source.BindAddressHardFail,
		Profiling:        source.EnableProfiling,
		OOMScoreAdj:      int(f.within("oomScoreAdj", *source.OOMScoreAdj, -1000, 1000)),
		Conntrack:        f.conntrack(source.Conntrack),
		LogFormat:        source.Logging.Format,
		Verbosity:        int(source.Logging.Verbosity),
		source:           source,
		pods:             f.podTraffic(source),
		nodePortsPrimary: slices.Contains(source.NodePortAddresses, "primary"),
		ipvs: service.IPVSSettings{
			Scheduler:     source.IPVS.Scheduler,
			StrictARP:     source.IPVS.StrictARP,
			ExcludeCIDRs:  f.prefixes("ipvs.excludeCIDRs", source.IPVS.ExcludeCIDRs),
			TCPTimeout:    f.duration("ipvs.tcpTimeout", source.IPVS.TCPTimeout.Duration),
			TCPFinTimeout: f.duration("ipvs.tcpFinTimeout", source.IPVS.TCPFinTimeout.Duration),
			UDPTimeout:    f.duration("ipvs.udpTimeout", source.IPVS.UDPTimeout.Duration),
		},
	}
	var err error
	if c.BindAddress, err = netip.ParseAddr(source.BindAddress); err != nil {
		f.add("bindAddress", "%q is not an IP address", source.BindAddress)
	}
	c.nodePortAddresses = f.nodePortPrefixes(source.NodePortAddresses)
	if c.LogFormat != "text" && c.LogFormat != "json" {
		f.add("logging.format", "got %q, want text or json", c.LogFormat)
	}
	f.within("iptables.masqueradeBit", *source.IPTables.MasqueradeBit, 0, 31)
	f.within("nftables.masqueradeBit", *source.NFTables.MasqueradeBit, 0, 31)
	for _, section := range []string{"iptables", "ipvs", "nftables"} {
		if period := c.SyncPeriod(section); period <= 0 {
			f.add(section+".syncPeriod", "%v is not positive", period)
		}
	}
	if max(source.IPTables.MinSyncPeriod.Duration, source.IPVS.MinSyncPeriod.Duration, source.NFTables.MinSyncPeriod.Duration) > time.Second {
		c.Warnings = append(c.Warnings, "minSyncPeriod is ignored: a change is applied as soon as the last one is done")
	}
	warnings, err := gates.Check(gates.Proxy, source.FeatureGates, map[string]bool{
		"ipvs":      c.Mode == "ipvs",
		"localhost": !usesIPTablesSection(c.Mode) && slices.ContainsFunc(c.nodePortAddresses, func(p netip.Prefix) bool { return p.Addr().IsLoopback() }),
	}, func(field string) string { return field })
	if err = errors.Join(append(f, err)...); err != nil {
		return nil, err
	}
	c.Warnings = append(c.Warnings, warnings...)
	return c, nil
}

func (f *fieldErrors) podTraffic(source v1alpha1.KubeProxyConfiguration) service.PodTraffic {
	var cidrs []netip.Prefix
	if source.ClusterCIDR != "" {
		cidrs = f.prefixes("clusterCIDR", strings.Split(source.ClusterCIDR, ","))
	}
	if len(cidrs) > 2 || len(cidrs) == 2 && cidrs[0].Addr().Is4() == cidrs[1].Addr().Is4() {
		f.add("clusterCIDR", "%q has more than one CIDR of a family", source.ClusterCIDR)
	}
	switch source.DetectLocalMode {
	case "ClusterCIDR":
		return service.PodTraffic{CIDRs: cidrs}
	case "BridgeInterface":
		return service.PodTraffic{Interface: f.linkName("detectLocal.bridgeInterface", source.DetectLocal.BridgeInterface, 15)}
	case "InterfaceNamePrefix":
		return service.PodTraffic{InterfacePrefix: f.linkName("detectLocal.interfaceNamePrefix", source.DetectLocal.InterfaceNamePrefix, 14)}
	case "NodeCIDR":
	default:
		f.add("detectLocalMode", "got %q, want ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix", source.DetectLocalMode)
	}
	return service.PodTraffic{}
}

// linkName allows only names that need no quoting in a rule.
func (f *fieldErrors) linkName(field, name string, limit int) string {
	if len(name) > limit || !regexp.MustCompile(`^\w[\w.@-]*$`).MatchString(name) {
		f.add(field, "got %q, want 1 to %d letters, digits or any of _.@-", name, limit)
	}
	return name
}

func (f *fieldErrors) conntrack(c v1alpha1.KubeProxyConntrackConfiguration) conntrack.Settings {
	s := conntrack.Settings{
		TCPEstablished: f.duration("conntrack.tcpEstablishedTimeout", c.TCPEstablishedTimeout.Duration),
		TCPCloseWait:   f.duration("conntrack.tcpCloseWaitTimeout", c.TCPCloseWaitTimeout.Duration),
		UDP:            f.duration("conntrack.udpTimeout", c.UDPTimeout.Duration),
		UDPStream:      f.duration("conntrack.udpStreamTimeout", c.UDPStreamTimeout.Duration),
		TCPBeLiberal:   c.TCPBeLiberal,
	}
	least := f.within("conntrack.min", *c.Min, 0, 1<<30)
	if perCore := f.within("conntrack.maxPerCore", *c.MaxPerCore, 0, 1<<30); perCore > 0 {
		s.Max = max(int(perCore)*machineCPUs(), int(least))
	}
	return s
}

// nodePortPrefixes reads CIDRs and keywords. It leaves out "primary", whose addresses are not yet known.
func (f *fieldErrors) nodePortPrefixes(items []string) []netip.Prefix {
	keywords := map[string][]string{"primary": nil, "localhost": {"127.0.0.0/8", "::1/128"}, "all": {"0.0.0.0/0", "::/0"}}
	var prefixes []netip.Prefix
	for _, item := range items {
		cidrs, isKeyword := keywords[item]
		if !isKeyword {
			cidrs = []string{item}
		}
		prefixes = append(prefixes, f.prefixes("nodePortAddresses (CIDRs, primary, localhost or all)", cidrs)...)
	}
	return prefixes
}

func (f *fieldErrors) prefixes(field string, texts []string) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, text := range texts {
		if prefix, err := netip.ParsePrefix(strings.TrimSpace(text)); err == nil {
			prefixes = append(prefixes, prefix.Masked())
		} else {
			f.add(field, "%q is not a CIDR", text)
		}
	}
	return prefixes
}

func (f *fieldErrors) listenAddress(field, text string, defaultPort uint16) netip.AddrPort {
	if ip, err := netip.ParseAddr(text); err == nil {
		return netip.AddrPortFrom(ip, defaultPort)
	}
	address, err := netip.ParseAddrPort(text)
	if err != nil && text != "" {
		f.add(field, "%q is not an IP address, with or without a port", text)
	}
	return address
}

func (f *fieldErrors) within(field string, value, least, most int32) int32 {
	if value < least || value > most {
		f.add(field, "%d is not between %d and %d", value, least, most)
	}
	return value
}

func (f *fieldErrors) duration(field string, value time.Duration) time.Duration {
	if value < 0 {
		f.add(field, "%v is negative", value)
	}
	return value
}

// machineCPUs counts the CPUs that are online. runtime.NumCPU counts only those that this
// process may run on, which says nothing of how many connections the machine has.
func machineCPUs() int {
	text, _ := os.ReadFile("/sys/devices/system/cpu/online") // without it, the set is empty
	online, _ := cpuset.Parse(strings.TrimSpace(string(text)))
	return max(online.Size(), runtime.NumCPU())
}
