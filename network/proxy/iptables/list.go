package iptables

import (
	"context"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"keelson/internal/ipfamily"
	"keelson/internal/xtables"
	"keelson/network/proxy/service"
)

// List reads the frontends from the kernel's rules.
func (d *Dataplane) List(ctx context.Context) ([]service.Listing, error) {
	tools, err := xtables.ProbeAll(ctx)
	if err != nil {
		return nil, err
	}
	var all []service.Listing
	for _, tool := range tools {
		s := snapshot{
			reached: map[string]bool{}, names: map[service.Address]string{},
			entries: map[service.Address][]string{}, next: map[string][]string{}, backends: map[string][]netip.AddrPort{},
		}
		for _, table := range []string{"nat", "filter"} {
			if err := tool.Scan(ctx, table, func(chain, rule string) { s.add(tool.Family, table, chain, rule) }); err != nil {
				return nil, err
			}
		}
		if !s.reached["PREROUTING"] || !s.reached["OUTPUT"] || !s.reached[servicesChain] {
			continue
		}
		for address, name := range s.names {
			all = append(all, service.Listing{Address: address, Service: name, Backends: s.reachable(s.entries[address])})
		}
	}
	return service.Normalize(all), nil
}

// A snapshot is one family's frontends as the kernel has them.
type snapshot struct {
	// reached has the nat chains that jump to KUBE-SERVICES or to the address tree.
	reached map[string]bool
	names   map[service.Address]string
	// entries has the chains that each address jumps to, and next has the chains that each chain jumps to.
	entries  map[service.Address][]string
	next     map[string][]string
	backends map[string][]netip.AddrPort // by chain
}

func (s *snapshot) add(family ipfamily.Family, table, chain, rule string) {
	switch target, destination := xtables.Target(rule); {
	case table == "nat" && (target == servicesChain || target == addressTree):
		s.reached[chain] = true
	case hasPrefix(chain, addressTree, portTree, branchPrefix):
		// A rule that accepts is for a health check port.
		if address, name, ok := parseLeafRule(family, rule); ok && target != "ACCEPT" {
			s.names[address], s.entries[address] = name, append(s.entries[address], target)
		}
	case isOwn(chain) && target == "DNAT":
		s.backends[chain] = append(s.backends[chain], destination)
	case isOwn(chain) && isOwn(target) && !slices.Contains(s.next[chain], target):
		s.next[chain] = append(s.next[chain], target)
	}
}

// reachable returns the backends reachable from some chains. The kernel allows no loop among chains.
func (s *snapshot) reachable(chains []string) (found []netip.AddrPort) {
	for _, chain := range chains {
		found = slices.Concat(found, s.backends[chain], s.reachable(s.next[chain]))
	}
	return found
}

// parseLeafRule parses a rule of a tree. ok is false unless it is a frontend's, which alone have a comment.
func parseLeafRule(family ipfamily.Family, rule string) (address service.Address, name string, ok bool) {
	address.IP = family.Any()
	words := strings.Fields(rule)
	for i := 1; i < len(words); i++ {
		switch value := words[i]; words[i-1] {
		case "-d":
			if prefix, err := netip.ParsePrefix(value); err == nil {
				address.IP = prefix.Addr()
			}
		case "-m":
			for _, protocol := range []service.Protocol{service.TCP, service.UDP, service.SCTP} {
				if value == protocol.String() {
					address.Protocol = protocol
				}
			}
		case "--dport":
			if port, err := strconv.ParseUint(value, 10, 16); err == nil {
				address.Port = uint16(port)
			}
		case "--comment":
			name, ok = strings.Trim(value, `"`), true
		}
	}
	return address, name, ok
}
