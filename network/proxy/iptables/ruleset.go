package iptables

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"keelson/internal/ipfamily"
	"keelson/internal/sysctl"
	"keelson/internal/xtables"
	"keelson/network/proxy/service"
)

// A ruleset is the desired rules of one IP family.
type ruleset struct {
	tool        *xtables.Tool
	settings    service.Settings
	nat, filter *table
	// translate and refuse dispatch from an address to its rules, in the nat and the filter table.
	translate, refuse dispatch
	health            *tree
	// markHairpins (nat) and acceptHairpins (filter) have the backends that may connect to themselves.
	markHairpins, acceptHairpins *tree

	groups  map[groupID][]service.Frontend
	groupOf map[service.Address]groupID
	// hairpinRefs counts the pickers that have each such backend. pickerBackends sums the lengths of all pickers.
	hairpinRefs    map[netip.Addr]int
	pickerBackends int
	// reopened are the addresses whose REJECT or DROP rule is removed once their nat rules are in place.
	reopened     map[service.Address]bool
	moduleErrors map[string]error // the result of each kernel module's probe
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
		hairpinRefs: map[netip.Addr]int{}, reopened: map[service.Address]bool{}, moduleErrors: map[string]error{},
	}
}

// stageChange stages the family's part of a change. A frontend that the kernel cannot
// serve is staged for removal, and added to refused.
func (r *ruleset) stageChange(ctx context.Context, changed []service.Frontend, removed []service.Address, refused service.Refused) error {
	var served []service.Frontend
	removed = slices.Clone(removed)
	for _, f := range changed {
		if f.Family() != r.tool.Family {
			continue
		}
		switch missing, err := r.missingModule(ctx, f); {
		case err != nil:
			return err
		case missing != nil:
			refused[f.Address], removed = missing, append(removed, f.Address)
		default:
			served = append(served, f)
		}
	}
	r.stageGroups(served, removed)
	return nil
}

// stageGroups recomputes the rules of each group that a change touches, and stages those that differ.
func (r *ruleset) stageGroups(changed []service.Frontend, removed []service.Address) {
	next, detached := map[groupID][]service.Frontend{}, map[service.Address]bool{}
	detach := func(address service.Address) {
		if id, known := r.groupOf[address]; known {
			next[id], detached[address] = nil, true
			delete(r.groupOf, address)
		}
	}
	for _, address := range removed {
		detach(address)
	}
	for _, f := range changed {
		detach(f.Address)
	}
	for _, f := range changed {
		id := groupID{f.Service, f.Protocol}
		next[id], r.groupOf[f.Address] = append(next[id], f), id
	}
	// An address, and so a chain's name, can move from one group to another. So all groups are compared together.
	before, after := groupRules{}, groupRules{}
	for id, frontends := range next {
		old := r.groups[id]
		for _, f := range old {
			if !detached[f.Address] {
				frontends = append(frontends, f)
			}
		}
		before.add(old, r.settings)
		after.add(frontends, r.settings)
		if r.groups[id] = frontends; frontends == nil {
			delete(r.groups, id)
		}
	}
	r.stageDiff(before, after)
}

func (r *ruleset) stageDiff(before, after groupRules) {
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
	r.pickerBackends += after.pickerBackends - before.pickerBackends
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

// countHairpins keeps the rules that masquerade a connection which, after DNAT, goes from a backend
// to itself. Matching after DNAT saves a chain for each backend. The mark is set too late for
// KUBE-FORWARD to accept the connection by it, so the filter table has a rule of its own.
func (r *ruleset) countHairpins(ips []netip.Addr, change int) {
	for _, ip := range ips {
		address := service.Address{IP: ip}
		switch r.hairpinRefs[ip] += change; {
		case r.hairpinRefs[ip] == 0:
			delete(r.hairpinRefs, ip)
			r.markHairpins.put(address, nil)
			r.acceptHairpins.put(address, nil)
		case !r.markHairpins.has(address):
			match := fmt.Sprintf("-s %s -d %[1]s ", ip)
			r.markHairpins.put(address, []string{match + markMasqJump})
			r.acceptHairpins.put(address, []string{match + "-j ACCEPT"})
		}
	}
}

// stagedNAT returns the nat table with its trees staged. kube-proxy has at least one rule more for
// each endpoint, so the trees may use that many rules for branches without exceeding its total.
func (r *ruleset) stagedNAT() *table {
	spare := r.pickerBackends / 2 // under a Local policy, two chains pick one endpoint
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

// updateScript returns the script for what is staged. Tables commit one by one, and a
// connection that is neither translated nor rejected in between would hang. So
// REJECT and DROP rules are added before the nat table changes, and removed after.
func (r *ruleset) updateScript() *xtables.Script {
	r.nat.last, r.filter.last = 0, 0
	script := new(xtables.Script).Add("filter", r.stagedFilter().takeStaged()).Add("nat", r.stagedNAT().takeStaged())
	for address := range r.reopened {
		r.refuse.of(address).put(address, nil)
	}
	clear(r.reopened)
	return script.Add("filter", r.stagedFilter().takeStaged())
}

// replace writes a new ruleset over whatever the kernel has.
func (r *ruleset) replace(ctx context.Context) error {
	kernel, err := r.tool.Read(ctx, "nat", "filter")
	if err != nil {
		return err
	}
	obsolete := func(chain string) bool { return isOwn(chain) || isKubeProxyOnly(chain) }
	nat, filter := r.stagedNAT().replace(kernel["nat"], obsolete), r.stagedFilter().replace(kernel["filter"], obsolete)
	if err := r.tool.Restore(ctx, new(xtables.Script).Add("nat", nat).Add("filter", filter)); err != nil || !r.servesLoopback() {
		return err
	}
	// route_localnet lets a connection from 127.0.0.1 be routed to a backend. KUBE-FIREWALL must be in place first.
	if err := r.tool.EnsureFirewall(ctx, kernel["filter"]); err != nil {
		return err
	}
	if err := sysctl.Ensure("net/ipv4/conf/all/route_localnet", "1"); err != nil {
		return fmt.Errorf("serve NodePorts on localhost (iptables.localhostNodePorts turns that off): %w", err)
	}
	return nil
}

// verify returns an error if the kernel lacks a rule. It removes duplicate jumps itself, since they need no full sync.
func (r *ruleset) verify(ctx context.Context) error {
	kernel, err := r.tool.Read(ctx, "nat", "filter")
	if err != nil {
		return err
	}
	if err := cmp.Or(r.nat.verify(kernel["nat"]), r.filter.verify(kernel["filter"])); err != nil {
		return fmt.Errorf("%s: %w", r.tool.Family, err)
	}
	if r.servesLoopback() && !xtables.HasFirewall(kernel["filter"]) {
		return fmt.Errorf("%s: KUBE-FIREWALL was removed", r.tool.Family)
	}
	var nat, filter xtables.Transaction
	filter.DeleteDuplicateFirewallJumps(kernel["filter"])
	r.nat.deleteDuplicateJumps(kernel["nat"], &nat)
	r.filter.deleteDuplicateJumps(kernel["filter"], &filter)
	return r.tool.Restore(ctx, new(xtables.Script).Add("nat", &nat).Add("filter", &filter))
}

// servesLoopback reports whether some loopback address serves NodePorts.
func (r *ruleset) servesLoopback() bool {
	return r.tool.Family == ipfamily.IPv4 && r.settings.LocalhostNodePorts &&
		slices.ContainsFunc(r.settings.NodePortPrefixes(ipfamily.IPv4), netip.MustParsePrefix("127.0.0.0/8").Overlaps)
}

// missingModule returns, as missing, the module that the kernel lacks for a frontend. One rule that
// the kernel refuses would fail the transaction for all Services. err means that the probe itself failed.
func (r *ruleset) missingModule(ctx context.Context, f service.Frontend) (missing, err error) {
	for _, m := range []struct {
		needed     bool
		name, rule string
	}{
		{f.Affinity > 0, "xt_recent", "-m recent --name " + probeChain + " --set"},
		{f.Protocol == service.SCTP, "xt_sctp", "-p sctp -m sctp --dport 1"},
	} {
		if !m.needed {
			continue
		}
		missing, known := r.moduleErrors[m.name]
		if !known {
			if missing = r.probe(ctx, m.rule); missing != nil {
				// The result is cached, so first rule out a cause such as a held xtables lock.
				if err := r.probe(ctx, "-j RETURN"); err != nil {
					return nil, err
				}
				missing = r.probe(ctx, m.rule)
			}
			r.moduleErrors[m.name] = missing
		}
		if missing != nil {
			return fmt.Errorf("it needs the kernel module %s: %w", m.name, missing), nil
		}
	}
	return nil, nil
}

// probe writes a rule in an unreferenced chain, and deletes the chain. It uses
// iptables-restore, because that is the program that must accept the real rules.
func (r *ruleset) probe(ctx context.Context, rule string) error {
	var add, remove xtables.Transaction
	add.WriteChain(probeChain, rule)
	remove.DeleteChain(probeChain)
	return r.tool.Restore(ctx, new(xtables.Script).Add("nat", &add).Add("nat", &remove))
}
