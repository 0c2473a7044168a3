package iptables

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"keelson/network/iptables/xtables"
	"keelson/network/service"
)

// A ruleset is the rules of one family.
type ruleset struct {
	tool        *xtables.Tool
	settings    service.Settings
	nat, filter *table
	// hairpins has the backends of each frontend that may call themselves, and
	// hairpinUses counts the frontends that have each.
	hairpins    map[service.Address][]netip.Addr
	hairpinUses map[netip.Addr]int
	// reopened are the addresses whose refusal ends once their translation is in place.
	reopened []service.Address
	trials   map[string]error
}

func newRuleset(tool *xtables.Tool, settings service.Settings) *ruleset {
	return &ruleset{
		tool: tool, settings: settings,
		nat: newNAT(tool.Family, settings), filter: newFilter(tool.Family, settings),
		hairpins: map[service.Address][]netip.Addr{}, hairpinUses: map[netip.Addr]int{}, trials: map[string]error{},
	}
}

// accept stages the family's part of a change. A frontend that the kernel cannot
// serve is staged for removal, and added to refused.
func (r *ruleset) accept(ctx context.Context, changed []service.Frontend, removed []service.Address, refused service.Refused) error {
	for _, address := range removed {
		if address.Family() == r.tool.Family {
			r.remove(address)
		}
	}
	for _, f := range changed {
		if f.Family() != r.tool.Family {
			continue
		}
		switch lack, err := r.lacks(ctx, f); {
		case err != nil:
			return err
		case lack != nil:
			refused[f.Address] = lack
			r.remove(f.Address)
		default:
			r.set(f)
		}
	}
	return nil
}

func (r *ruleset) set(f service.Frontend) {
	r.stage(f.Address, rulesFor(f, r.settings))
	var hairpins []netip.Addr
	for _, backend := range slices.Concat(f.Backends, f.InCluster) {
		if backend.Hairpin && f.Kind != service.HealthCheck {
			hairpins = append(hairpins, backend.IP)
		}
	}
	r.stageHairpins(f.Address, hairpins)
}

func (r *ruleset) remove(address service.Address) {
	r.stage(address, frontendRules{})
	r.stageHairpins(address, nil)
}

func (r *ruleset) stage(address service.Address, rules frontendRules) {
	key, id, leaf := address.String(), chainID(address), pathTo(address)
	r.nat.put(leaf, key, rules.dispatch)
	r.nat.set(frontendPrefix+id, rules.chain)
	r.nat.set(inClusterPrefix+id, rules.inCluster)
	if address.OnNode() {
		r.filter.put(portPath(healthTree, address), key, rules.accept)
	}
	if rules.refuse != nil {
		r.filter.put(leaf, key, rules.refuse)
	} else if r.filter.branches[leaf.chains[2]][key] != nil {
		r.reopened = append(r.reopened, address)
	}
}

func pathTo(address service.Address) path {
	if address.OnNode() {
		return portPath(portTree, address)
	}
	return addressPath(addressTree, address.IP)
}

// stageHairpins masquerades connections that, once translated, go from a backend
// to itself. Matching them afterwards spares each backend a chain of its own.
func (r *ruleset) stageHairpins(address service.Address, ips []netip.Addr) {
	for _, ip := range ips {
		if r.hairpinUses[ip]++; r.hairpinUses[ip] == 1 {
			r.nat.put(addressPath(hairpinTree, ip), ip.String(), []string{fmt.Sprintf("-s %s -d %[1]s %s", ip, markMasq)})
		}
	}
	for _, ip := range r.hairpins[address] {
		if r.hairpinUses[ip]--; r.hairpinUses[ip] == 0 {
			delete(r.hairpinUses, ip)
			r.nat.put(addressPath(hairpinTree, ip), ip.String(), nil)
		}
	}
	if len(ips) > 0 {
		r.hairpins[address] = ips
	} else {
		delete(r.hairpins, address)
	}
}

// changes returns the script for what is staged. Tables commit one by one, and a
// connection that is neither translated nor refused in between would hang. So
// refusals begin before the nat table changes, and end after.
func (r *ruleset) changes() *xtables.Script {
	r.nat.last, r.filter.last = 0, 0
	script := &xtables.Script{}
	script.Add("filter", r.filter.flush())
	script.Add("nat", r.nat.flush())
	for _, address := range r.reopened {
		r.filter.put(pathTo(address), address.String(), nil)
	}
	r.reopened = nil
	script.Add("filter", r.filter.flush())
	return script
}

// replace writes a new ruleset over whatever the kernel has.
func (r *ruleset) replace(ctx context.Context) error {
	kernel, err := r.tool.Read(ctx, "nat", "filter")
	if err != nil {
		return err
	}
	script := &xtables.Script{}
	script.Add("nat", r.nat.replace(kernel["nat"]))
	filter := r.filter.replace(kernel["filter"])
	if r.routesLoopback() {
		xtables.GuardLoopback(kernel["filter"], filter)
	}
	script.Add("filter", filter)
	return r.tool.Restore(ctx, script)
}

func (r *ruleset) verify(ctx context.Context) error {
	kernel, err := r.tool.Read(ctx, "nat", "filter")
	if err != nil {
		return err
	}
	if err := cmp.Or(r.nat.verify(kernel["nat"]), r.filter.verify(kernel["filter"])); err != nil {
		return fmt.Errorf("%s: %w", r.tool.Family, err)
	}
	if r.routesLoopback() && xtables.GuardLoopback(kernel["filter"], &xtables.Transaction{}) {
		return fmt.Errorf("%s: KUBE-FIREWALL was removed", r.tool.Family)
	}
	return nil
}

// routesLoopback reports whether some loopback address serves NodePorts.
func (r *ruleset) routesLoopback() bool {
	return r.tool.Family == service.IPv4 && r.settings.LocalhostNodePorts &&
		slices.ContainsFunc(r.settings.NodePortPrefixes(service.IPv4), netip.MustParsePrefix("127.0.0.0/8").Overlaps)
}
