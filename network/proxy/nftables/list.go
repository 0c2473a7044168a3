package nftables

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

// List returns the table's frontends, unless no packet reaches them.
func (d *Dataplane) List(ctx context.Context) ([]service.Listing, error) {
	all, err := d.ListInstalled(ctx)
	if err != nil || len(all) == 0 {
		return nil, err
	}
	if _, dormant, err := d.table.State(ctx); err != nil || dormant {
		return nil, err
	}
	for _, chain := range []string{"prerouting", "output", servicesChain} {
		empty := true
		if err := d.table.StoredRules(ctx, chain, func(nfnl.StoredRule) { empty = false }); err != nil || empty {
			return nil, err
		}
	}
	return all, nil
}

// ListInstalled returns the table's frontends even if no packet reaches them. It follows
// each element of the verdict maps through the kernel's rules.
func (d *Dataplane) ListInstalled(ctx context.Context) ([]service.Listing, error) {
	if _, err := d.conn.Generation(); errors.Is(err, nfnl.ErrAbsent) {
		return nil, nil
	}
	s := snapshot{rules: map[string][]nfnl.RuleSummary{}, backends: map[elementID][]netip.AddrPort{}}
	backendMaps := map[string]bool{}
	err := d.table.Rules(ctx, func(r nfnl.RuleSummary) {
		s.rules[r.Chain] = append(s.rules[r.Chain], r)
		if r.Map != "" && !isVerdictMap(r.Map) {
			backendMaps[r.Map] = true
		}
	})
	for name := range backendMaps {
		err = errors.Join(err, d.table.Elements(ctx, name, func(e nfnl.Element) bool {
			if len(e.Key) >= 4 && len(e.Value) > 4 {
				frontend, cut := elementID{name, e.Key[:len(e.Key)-4]}, len(e.Value)-4
				s.backends[frontend] = append(s.backends[frontend], parseAddrPort(e.Value[:cut], e.Value[cut:]))
			}
			return true
		}))
	}
	var all []service.Listing
	for _, f := range families() {
		for _, name := range []string{f.addressMap(), f.portMap()} {
			err = errors.Join(err, d.table.Elements(ctx, name, func(e nfnl.Element) bool {
				if len(e.Key) >= 8 {
					all = append(all, s.listing(f, e))
				}
				return true
			}))
		}
	}
	return service.Normalize(all), err
}

// A snapshot is the table's rules, by chain, and its backends as read from the kernel.
type snapshot struct {
	rules map[string][]nfnl.RuleSummary
	// backends are by map, and by the key without its index.
	backends map[elementID][]netip.AddrPort
}

func (s snapshot) listing(f family, entry nfnl.Element) service.Listing {
	cut := len(entry.Key) - 8
	ip, protocol, port := entry.Key[:cut], entry.Key[cut], entry.Key[cut+4:]
	l := service.Listing{Address: service.AddressOf(parseAddrPort(ip, port), service.Protocol(protocol)), Service: entry.Comment}
	if ip == "" {
		l.IP = f.Any()
	}
	for chains := []string{entry.Chain}; len(chains) > 0; chains = chains[1:] {
		for _, r := range s.rules[chains[0]] {
			l.Backends = slices.Concat(l.Backends, s.backends[elementID{r.Map, ip + port}], s.backends[elementID{r.Map, ""}])
			if len(r.Constants) == 2 && len(r.Constants[1]) == 2 {
				l.Backends = append(l.Backends, parseAddrPort(r.Constants[0], r.Constants[1]))
			}
			if r.Next != "" && !slices.Contains(chains, r.Next) {
				chains = append(chains, r.Next)
			}
		}
	}
	return l
}

func parseAddrPort(ip, port string) netip.AddrPort {
	address, _ := netip.AddrFromSlice([]byte(ip))
	return netip.AddrPortFrom(address, binary.BigEndian.Uint16([]byte(port)))
}
