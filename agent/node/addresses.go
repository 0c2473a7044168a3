package node

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/config"
)

const lookupTimeout = 2 * time.Second

// configuredIPs returns the addresses of --node-ip, except 0.0.0.0 and ::, which only select a family.
func configuredIPs(cfg *config.Config) []string {
	var ips []string
	for _, ip := range cfg.NodeIPs {
		if !ip.IsUnspecified() {
			ips = append(ips, ip.String())
		}
	}
	return ips
}

// findIPs returns the addresses of --node-ip, and fails if no interface has them. Without that flag it detects an
// address, and keeps the last one for as long as an interface has it.
func (h host) findIPs(ctx context.Context, cfg *config.Config, last []string) ([]string, error) {
	if cfg.ExternalCloudProvider && len(cfg.NodeIPs) == 0 {
		return nil, nil
	}
	assigned, err := h.interfaces()
	if err != nil {
		return nil, fmt.Errorf("list the machine's addresses: %w", err)
	}
	local := map[string]bool{}
	for _, address := range assigned {
		if network, ok := address.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
			local[network.IP.String()] = true
		}
	}
	if configured := configuredIPs(cfg); len(configured) > 0 {
		for _, ip := range configured {
			if !local[ip] {
				return nil, fmt.Errorf("--node-ip: no interface of this machine has the address %s", ip)
			}
		}
		return configured, nil
	}
	if len(last) > 0 && local[last[0]] {
		return last, nil
	}
	ip, err := h.detectIP(ctx, cfg, local)
	if err != nil {
		return nil, fmt.Errorf("find the node's address (set --node-ip): %w", err)
	}
	return []string{ip}, nil
}

// detectIP tries the node's name as an address, then what the name resolves to,
// then the interface of the default route.
func (h host) detectIP(ctx context.Context, cfg *config.Config, local map[string]bool) (string, error) {
	if ip, err := netip.ParseAddr(cfg.Hostname); err == nil {
		return ip.String(), nil
	}
	family := netip.IPv4Unspecified()
	if len(cfg.NodeIPs) > 0 {
		family = cfg.NodeIPs[0]
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	// A failed lookup is normal: many node names are not in DNS.
	named, _ := h.lookup(ctx, "ip", cfg.NodeName)
	named = slices.DeleteFunc(named, func(ip netip.Addr) bool { return !local[ip.Unmap().String()] })
	if len(named) > 0 {
		preferred := slices.IndexFunc(named, func(ip netip.Addr) bool { return ip.Unmap().Is4() == family.Is4() })
		return named[max(preferred, 0)].Unmap().String(), nil
	}
	ip, err := h.defaultRouteIP(family.AsSlice())
	return ip.String(), err
}

// addresses returns the value for status.addresses. The published ones are kept if a cloud provider owns them, or if no
// IP is known.
func (s settings) addresses(published []v1.NodeAddress, ips []string) []v1.NodeAddress {
	if len(published) > 0 && (s.cfg.ExternalCloudProvider || len(ips) == 0) {
		return published
	}
	var addresses []v1.NodeAddress
	for _, ip := range ips {
		addresses = append(addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: ip})
	}
	return append(addresses, v1.NodeAddress{Type: v1.NodeHostName, Address: s.cfg.Hostname})
}

// HostIPs picks the first address of each family, internal ones before external.
func HostIPs(addresses []v1.NodeAddress) []string {
	var ips []string
	taken := map[bool]bool{}
	for _, kind := range []v1.NodeAddressType{v1.NodeInternalIP, v1.NodeExternalIP} {
		for _, address := range addresses {
			if ip, err := netip.ParseAddr(address.Address); err == nil && address.Type == kind && !taken[ip.Is4()] {
				ips, taken[ip.Is4()] = append(ips, ip.String()), true
			}
		}
	}
	return ips
}
