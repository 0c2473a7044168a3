package iptables

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"keelson/internal/ipfamily"
	"keelson/internal/xtables"
	"keelson/network/proxy/service"
)

// A ruleset is the rules of one family.
type ruleset struct {
	tool        *xtables.Tool
	settings    service.Settings
	nat, filter *table
	// translate and refuse lead from an address to its rules, in the nat and filter tables.
	translate, refuse dispatch
	health            *tree
	// markHairpins and acceptHairpins have the backends that may call themselves.
	markHairpins, acceptHairpins *tree

	groups  map[groupID][]service.Frontend
	groupOf map[service.Address]groupID
	// hairpinUses counts the chains that pick each such backend, and picks the backends in all such chains.
	hairpinUses map[netip.Addr]int
	picks       int
	// reopened are the addresses whose refusal ends once their translation is in place.
	reopened map[service.Address]bool
	trials   map[string]error
}

// A dispatch has one tree for ports on the node, and one for all other addresses.
type dispatch struct{ addresses, ports *tree }

func (d dispatch) of(address service.Address) *tree {
	if address.OnNode() {
		return d.ports
	}
	return d.addresses
}

func newRuleset(tool *xtables.Tool, settings service.Settings) *ruleset {
	family := tool.Family
	return &ruleset{
		tool: tool, settings: settings, nat: newNAT(family, settings), filter: newFilter(family, settings),
		translate:    dispatch{newTree(addressTree, family), newTree(portTree, family)},
		refuse:       dispatch{newTree(addressTree, family), newTree(portTree, family)},
		health:       newTree(healthTree, family),
		markHairpins: newTree(hairpinTree, family), acceptHairpins: newTree(hairpinTree, family),
		groups: map[groupID][]service.Frontend{}, groupOf: map[service.Address]groupID{},
		hairpinUses: map[netip.Addr]int{}, reopened: map[service.Address]bool{}, trials: map[string]error{},
	}
}

// accept stages the family's part of a change. A frontend that the kernel cannot
// serve is staged for removal, and added to refused.
func (r *ruleset) accept(ctx context.Context, changed []service.Frontend, removed []service.Address, refused service.Refused) error {
	var served []service.Frontend
	removed = slices.Clone(removed)
	for _, f := range changed {
		if f.Family() != r.tool.Family {
			continue
		}
		switch lack, err := r.lacks(ctx, f); {
		case err != nil:
			return err
		case lack != nil:
			refused[f.Address], removed = lack, append(removed, f.Address)
		default:
			served = append(served, f)
		}
	}
	r.stage(served, removed)
	return nil
}

// stage works out again the rules of each group that a change touches, and stages those that differ.
func (r *ruleset) stage(changed []service.Frontend, removed []service.Address) {
	next, leaving := map[groupID][]service.Frontend{}, map[service.Address]bool{}
	leave := func(address service.Address) {
		if id, known := r.groupOf[address]; known {
			next[id], leaving[address] = nil, true
			delete(r.groupOf, address)
		}
	}
	for _, address := range removed {
		leave(address)
	}
	for _, f := range changed {
		leave(f.Address)
	}
	for _, f := range changed {
		id := groupID{f.Service, f.Protocol}
		next[id], r.groupOf[f.Address] = append(next[id], f), id
	}
	// An address, and with it a chain's name, can pass from one group to another, so they are compared together.
	before, after := groupRules{}, groupRules{}
	for id, frontends := range next {
		old := r.groups[id]
		for _, f := range old {
			if !leaving[f.Address] {
				frontends = append(frontends, f)
			}
		}
		before.add(old, r.settings)
		after.add(frontends, r.settings)
		if r.groups[id] = frontends; frontends == nil {
			delete(r.groups, id)
		}
	}
	r.exchange(before, after)
}

func (r *ruleset) exchange(before, after groupRules) {
	for chain := range before.chains {
		if after.chains[chain] == nil {
			r.nat.unset(chain)
		}
	}
	for chain, rules := range after.chains {
		if !slices.Equal(before.chains[chain], rules) {
			r.nat.set(chain, rules)
		}
	}
	for address := range before.frontends {
		if _, stays := after.frontends[address]; !stays {
			r.put(address, frontendRules{})
		}
	}
	for address, rules := range after.frontends {
		r.put(address, rules)
	}
	r.countHairpins(after.hairpins, 1)
	r.countHairpins(before.hairpins, -1)
	r.picks += after.picks - before.picks
}

func (r *ruleset) put(address service.Address, rules frontendRules) {
	r.translate.of(address).put(address, rules.dispatch)
	r.health.put(address, rules.accept)
	if delete(r.reopened, address); rules.refuse != nil {
		r.refuse.of(address).put(address, rules.refuse)
	} else if r.refuse.of(address).has(address) {
		r.reopened[address] = true
	}
}

// countHairpins masquerades connections that, once translated, go from a backend to itself.
// Matching them afterwards spares each backend a chain of its own. They get their mark
// too late for KUBE-FORWARD to accept them by it, so the filter table matches them too.
func (r *ruleset) countHairpins(ips []netip.Addr, change int) {
	for _, ip := range ips {
		address := service.Address{IP: ip}
		switch r.hairpinUses[ip] += change; {
		case r.hairpinUses[ip] == 0:
			delete(r.hairpinUses, ip)
			r.markHairpins.put(address, nil)
			r.acceptHairpins.put(address, nil)
		case !r.markHairpins.has(address):
			match := fmt.Sprintf("-s %s -d %[1]s ", ip)
			r.markHairpins.put(address, []string{match + markMasq})
			r.acceptHairpins.put(address, []string{match + "-j ACCEPT"})
		}
	}
}

// stagedNAT returns the nat table with its trees staged. kube-proxy has at least one rule more
// for each endpoint, so the trees may spend that many on branches and never exceed its count.
func (r *ruleset) stagedNAT() *table {
	spare := r.picks / 2 // under a Local policy, two chains pick one endpoint
	r.translate.addresses.stage(spare/2, r.nat.set, r.nat.unset)
	r.translate.ports.stage(spare/4, r.nat.set, r.nat.unset)
	r.markHairpins.stage(spare/4, r.nat.set, r.nat.unset)
	return r.nat
}

func (r *ruleset) stagedFilter() *table {
	for _, t := range []*tree{r.refuse.addresses, r.refuse.ports, r.health, r.acceptHairpins} {
		t.stage(math.MaxInt16, r.filter.set, r.filter.unset)
	}
	return r.filter
}

// changes returns the script for what is staged. Tables commit one by one, and a
// connection that is neither translated nor refused in between would hang. So
// refusals begin before the nat table changes, and end after.
func (r *ruleset) changes() *xtables.Script {
	r.nat.last, r.filter.last = 0, 0
	script := &xtables.Script{}
	script.Add("filter", r.stagedFilter().flush())
	script.Add("nat", r.stagedNAT().flush())
	for address := range r.reopened {
		r.refuse.of(address).put(address, nil)
	}
	clear(r.reopened)
	script.Add("filter", r.stagedFilter().flush())
	return script
}

// replace writes a new ruleset over whatever the kernel has.
func (r *ruleset) replace(ctx context.Context) error {
	kernel, err := r.tool.Read(ctx, "nat", "filter")
	if err != nil {
		return err
	}
	obsolete := func(chain string) bool { return isOwn(chain) || isStock(chain) }
	nat, filter := r.stagedNAT().replace(kernel["nat"], obsolete), r.stagedFilter().replace(kernel["filter"], obsolete)
	if err := r.tool.Restore(ctx, new(xtables.Script).Add("nat", nat).Add("filter", filter)); err != nil || !r.routesLoopback() {
		return err
	}
	// KUBE-FIREWALL must be in place before route_localnet is on.
	if err := r.tool.EnsureFirewall(ctx, kernel["filter"]); err != nil {
		return err
	}
	return routeLoopback()
}

// verify says what the kernel lacks. It removes repeated jumps itself, since they call for no full sync.
func (r *ruleset) verify(ctx context.Context) error {
	kernel, err := r.tool.Read(ctx, "nat", "filter")
	if err != nil {
		return err
	}
	if err := cmp.Or(r.nat.verify(kernel["nat"]), r.filter.verify(kernel["filter"])); err != nil {
		return fmt.Errorf("%s: %w", r.tool.Family, err)
	}
	if r.routesLoopback() && !xtables.HasFirewall(kernel["filter"]) {
		return fmt.Errorf("%s: KUBE-FIREWALL was removed", r.tool.Family)
	}
	var nat, filter xtables.Transaction
	filter.DeleteDuplicateFirewallJumps(kernel["filter"])
	r.nat.deleteRepeats(kernel["nat"], &nat)
	r.filter.deleteRepeats(kernel["filter"], &filter)
	return r.tool.Restore(ctx, new(xtables.Script).Add("nat", &nat).Add("filter", &filter))
}

// routesLoopback reports whether some loopback address serves NodePorts.
func (r *ruleset) routesLoopback() bool {
	return r.tool.Family == ipfamily.IPv4 && r.settings.LocalhostNodePorts &&
		slices.ContainsFunc(r.settings.NodePortPrefixes(ipfamily.IPv4), netip.MustParsePrefix("127.0.0.0/8").Overlaps)
}
