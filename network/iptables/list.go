package iptables

import (
	"context"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"keelson/network/iptables/xtables"
	"keelson/network/service"
)

// List reads the frontends from the kernel's rules.
func (d *Dataplane) List(ctx context.Context) ([]service.Listing, error) {
	tools, err := xtables.FindAll(ctx, d.variant)
	if err != nil {
		return nil, err
	}
	var all []service.Listing
	for _, tool := range tools {
		names := map[service.Address]string{}
		backends := map[string][]netip.AddrPort{} // by chain
		reached := false
		for _, table := range []string{"nat", "filter"} {
			err := tool.Scan(ctx, table, func(chain, rule string) {
				switch target, destination := xtables.Target(rule); {
				case table == "nat" && chain == servicesChain && target == addressTree:
					reached = true
				case target == "DNAT" && isOwn(chain):
					backends[chain] = append(backends[chain], destination)
				case hasPrefix(chain, addressTree, portTree):
					if address, name, ok := parseLeafRule(tool.Family, rule); ok {
						names[address] = name
					}
				}
			})
			if err != nil {
				return nil, err
			}
		}
		if !reached {
			continue
		}
		for address, name := range names {
			id := chainID(address)
			found := slices.Concat(backends[frontendPrefix+id], backends[inClusterPrefix+id])
			slices.SortFunc(found, netip.AddrPort.Compare)
			all = append(all, service.Listing{Address: address, Service: name, Backends: slices.Compact(found)})
		}
	}
	slices.SortFunc(all, func(a, b service.Listing) int { return a.Compare(b.Address) })
	return all, nil
}

// parseLeafRule reads a rule of a tree. Only those of frontends have a comment.
func parseLeafRule(family service.Family, rule string) (address service.Address, name string, ok bool) {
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
