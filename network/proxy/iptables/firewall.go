package iptables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"keelson/internal/ipfamily"
	"keelson/internal/writes"
	"keelson/internal/xtables"
	"keelson/network/proxy/service"
)

// A firewall lets another back end's traffic through iptables' filter table, as
// kube-proxy's iptables and IPVS modes do. No nftables table can overrule a drop there.
type firewall struct {
	service.Dataplane
	settings service.Settings
	variant  xtables.Variant
	ipvs     bool

	tools   []*xtables.Tool // nil until all have been found
	changes xtables.ChangeDetector
	// frontends are those that need a rule, and written the chains that each family has.
	frontends map[service.Address]service.Frontend
	written   map[ipfamily.Family]map[string][]string
	pause     time.Duration
	due       time.Time // of the next attempt
}

// WithFirewall returns a back end that also keeps accept rules in iptables' filter table, on
// a node that has iptables. They fail nothing: a failure is reported, and retried in Check.
// With ipvs they are always there, and otherwise only if that table can drop a packet.
func WithFirewall(d service.Dataplane, settings service.Settings, variant xtables.Variant, ipvs bool) service.Dataplane {
	return &firewall{Dataplane: d, settings: settings, variant: variant, ipvs: ipvs}
}

func (f *firewall) Replace(ctx context.Context, all []service.Frontend) error {
	err := f.Dataplane.Replace(ctx, all)
	if _, partial := errors.AsType[service.Refused](err); err == nil || partial {
		f.frontends, f.written = map[service.Address]service.Frontend{}, map[ipfamily.Family]map[string][]string{}
		f.record(all, nil)
		f.changes, f.due = xtables.ChangeDetector{}, time.Time{}
		f.keep(ctx)
	}
	return err
}

func (f *firewall) Update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	err := f.Dataplane.Update(ctx, changed, removed)
	if f.frontends != nil && f.record(changed, removed) {
		f.changes = xtables.ChangeDetector{}
		f.keep(ctx)
	}
	return err
}

func (f *firewall) Check(ctx context.Context) error {
	if f.frontends != nil {
		f.keep(ctx)
	}
	return f.Dataplane.Check(ctx)
}

// record takes in a change, and reports whether it alters the rules.
func (f *firewall) record(changed []service.Frontend, removed []service.Address) (altered bool) {
	forget := func(address service.Address) {
		_, had := f.frontends[address]
		delete(f.frontends, address)
		altered = altered || had
	}
	for _, address := range removed {
		forget(address)
	}
	for _, next := range changed {
		// IPVS passes requests through INPUT and OUTPUT. What the table in front of it translates is forwarded.
		if next.Kind != service.HealthCheck && (!f.ipvs || next.Affinity == 0 && !next.KeepsSource()) {
			forget(next.Address)
		} else if old, had := f.frontends[next.Address]; !had || old.Kind != next.Kind {
			f.frontends[next.Address], altered = service.Frontend{Address: next.Address, Kind: next.Kind}, true
		}
	}
	return altered
}

// keep brings the rules up to date, if anything has changed since they last were.
func (f *firewall) keep(ctx context.Context) {
	if time.Now().Before(f.due) {
		return
	}
	tools, err := f.tools, error(nil)
	if tools == nil {
		if tools, err = xtables.ProbeAll(ctx, f.variant); err == nil {
			f.tools = tools
		}
	}
	if tools == nil {
		f.due = time.Now().Add(lastPause) // iptables may be installed later
	}
	err = errors.Join(err, f.changes.Verify(tools, []string{"filter"}, func() (failure error) {
		for _, tool := range tools {
			failure = errors.Join(failure, f.write(ctx, tool))
		}
		return failure
	}))
	writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "firewall rules for Services"}, err)
	if err == nil {
		f.pause = 0
	} else {
		f.pause = longer(f.pause)
		f.changes, f.due = xtables.ChangeDetector{}, time.Now().Add(f.pause)
	}
}

func (f *firewall) write(ctx context.Context, tool *xtables.Tool) error {
	kernel, err := tool.ReadChains(ctx, "filter", "INPUT", "FORWARD", forwardChain, nodePortsChain, translatedChain)
	if err != nil {
		return err
	}
	chains := map[string][]string{}
	if f.ipvs || canDrop(kernel, "INPUT") || canDrop(kernel, "FORWARD") {
		chains = f.chains(tool.Family)
	}
	hooks := append([]hook{{"FORWARD", "-m conntrack --ctstate DNAT ", "translated service traffic", translatedChain}}, filterHooks()...)
	t := newTable("filter", slices.DeleteFunc(hooks, func(h hook) bool { return chains[h.to] == nil }))
	// What kube-proxy lacks in the same mode must overrule only the default, and no network
	// policy's rule. A hook that is there from an earlier mode keeps its place.
	t.comesLast = func(h hook) bool { return !f.ipvs || h.to == translatedChain }
	for chain, rules := range chains {
		t.set(chain, rules)
	}
	tx := t.replace(kernel, isFirewall)
	if len(chains) > 0 && t.verify(kernel) == nil && maps.EqualFunc(chains, f.written[tool.Family], slices.Equal) {
		tx = &xtables.Transaction{}
		t.deleteRepeats(kernel, tx)
	}
	if err := tool.Restore(ctx, new(xtables.Script).Add("filter", tx)); err != nil {
		return err
	}
	f.written[tool.Family] = chains
	return nil
}

// isFirewall reports whether a chain of the filter table is one that WithFirewall may keep.
func isFirewall(chain string) bool {
	return chain == forwardChain || chain == nodePortsChain || chain == translatedChain
}

// canDrop reports whether a built-in chain drops by policy, or has a rule that is not Kubernetes' own.
func canDrop(kernel *xtables.Table, chain string) bool {
	others := kernel.RuleCounts[chain]
	for _, j := range kernel.Jumps {
		if j.From == chain && (isOwn(j.To) || isShared(j.To) || isStock(j.To) || j.To == xtables.FirewallChain) {
			others--
		}
	}
	return kernel.DropPolicy[chain] || others > 0
}

// chains returns one family's accept rules.
func (f *firewall) chains(family ipfamily.Family) map[string][]string {
	var ports []string
	health, translated := []string{}, []string{}
	for _, address := range slices.SortedFunc(maps.Keys(f.frontends), service.Address.Compare) {
		match := fmt.Sprintf("-p %s -m conntrack --ctorigdstport %d", address.Protocol, address.Port)
		switch {
		case address.Family() != family:
		case f.frontends[address].Kind == service.HealthCheck:
			ports = append(ports, strconv.Itoa(int(address.Port)))
		case address.OnNode():
			translated = append(translated, match+" -j ACCEPT")
		default:
			translated = append(translated, match+" --ctorigdst "+address.IP.String()+" -j ACCEPT")
		}
	}
	const portsInARule = 15 // the most that multiport takes
	for some := range slices.Chunk(ports, portsInARule) {
		health = append(health, "-p tcp -m multiport --dports "+strings.Join(some, ",")+" -j ACCEPT")
	}
	chains := map[string][]string{forwardChain: acceptForwarded(f.settings), nodePortsChain: health}
	if f.ipvs {
		chains[translatedChain] = translated
	}
	return chains
}
