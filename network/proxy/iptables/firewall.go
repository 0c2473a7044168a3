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

	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/ipfamily"
	"keelson/internal/writes"
	"keelson/internal/xtables"
	"keelson/network/proxy/service"
)

// A firewall wraps another back end, and accepts its traffic in iptables' filter table, as
// kube-proxy's iptables and IPVS modes do. No nftables table can overrule a drop there.
type firewall struct {
	service.Dataplane
	settings service.Settings
	ipvs     bool

	tools   []*xtables.Tool // nil until both families have been probed without an error
	changes xtables.ChangeDetector
	// frontends are those that need an accept rule. written has the chains of each family as last written.
	frontends map[service.Address]service.Frontend
	written   map[ipfamily.Family]map[string][]string
	backoff   wait.Backoff
	retryAt   time.Time
}

// WithFirewall returns a back end that also keeps accept rules in iptables' filter table, if the
// node has iptables. A failure to write them fails no sync: it is reported, and retried in Check.
// With ipvs the rules are always there, and otherwise only if that table can drop a packet.
func WithFirewall(d service.Dataplane, settings service.Settings, ipvs bool) service.Dataplane {
	return &firewall{Dataplane: d, settings: settings, ipvs: ipvs, backoff: newBackoff()}
}

func (f *firewall) Replace(ctx context.Context, all []service.Frontend) error {
	err := f.Dataplane.Replace(ctx, all)
	if _, partial := errors.AsType[service.Refused](err); err == nil || partial {
		f.frontends, f.written = map[service.Address]service.Frontend{}, map[ipfamily.Family]map[string][]string{}
		f.record(all, nil)
		f.changes, f.retryAt = xtables.ChangeDetector{}, time.Time{}
		f.sync(ctx)
	}
	return err
}

func (f *firewall) Update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	err := f.Dataplane.Update(ctx, changed, removed)
	if f.frontends != nil && f.record(changed, removed) {
		f.changes = xtables.ChangeDetector{}
		f.sync(ctx)
	}
	return err
}

func (f *firewall) Check(ctx context.Context) error {
	if f.frontends != nil {
		f.sync(ctx)
	}
	return f.Dataplane.Check(ctx)
}

// record applies a change to f.frontends, and reports whether the rules must change.
func (f *firewall) record(changed []service.Frontend, removed []service.Address) (dirty bool) {
	forget := func(address service.Address) {
		_, had := f.frontends[address]
		delete(f.frontends, address)
		dirty = dirty || had
	}
	for _, address := range removed {
		forget(address)
	}
	for _, next := range changed {
		// What IPVS serves passes INPUT and OUTPUT. Only what its nftables table translates passes FORWARD.
		if next.Kind != service.HealthCheck && (!f.ipvs || next.Affinity == 0 && !next.KeepsSource()) {
			forget(next.Address)
		} else if old, had := f.frontends[next.Address]; !had || old.Kind != next.Kind {
			f.frontends[next.Address], dirty = service.Frontend{Address: next.Address, Kind: next.Kind}, true
		}
	}
	return dirty
}

// sync updates the accept rules, if they or the filter table have changed and no back-off is running.
func (f *firewall) sync(ctx context.Context) {
	if time.Now().Before(f.retryAt) {
		return
	}
	tools, err := f.tools, error(nil)
	if tools == nil {
		if tools, err = xtables.ProbeAll(ctx); err == nil {
			f.tools = tools
		}
	}
	if tools == nil {
		f.retryAt = time.Now().Add(maxRetryDelay) // iptables may be installed later
	}
	err = errors.Join(err, f.changes.Verify(tools, []string{"filter"}, func() (failure error) {
		for _, tool := range tools {
			failure = errors.Join(failure, f.syncFamily(ctx, tool))
		}
		return failure
	}))
	writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "firewall rules for Services"}, err)
	if err == nil {
		f.backoff = newBackoff()
	} else {
		f.changes, f.retryAt = xtables.ChangeDetector{}, time.Now().Add(f.backoff.Step())
	}
}

func (f *firewall) syncFamily(ctx context.Context, tool *xtables.Tool) error {
	kernel, err := tool.ReadChains(ctx, "filter", "INPUT", "FORWARD", forwardChain, nodePortsChain, translatedChain)
	if err != nil {
		return err
	}
	chains := map[string][]string{}
	if f.ipvs || canDrop(kernel, "INPUT") || canDrop(kernel, "FORWARD") {
		chains = f.chains(tool.Family)
	}
	jumps := append([]jump{{"FORWARD", "-m conntrack --ctstate DNAT ", "translated service traffic", translatedChain}}, filterJumps...)
	t := newTable("filter", slices.DeleteFunc(jumps, func(j jump) bool { return chains[j.to] == nil }))
	// A jump that kube-proxy does not have in the same mode goes last, so that it overrules only the
	// chain's default and no network policy's rule. A jump left by an earlier mode keeps its place.
	t.appended = func(j jump) bool { return !f.ipvs || j.to == translatedChain }
	for chain, rules := range chains {
		t.set(chain, rules)
	}
	tx := t.replace(kernel, isFirewall)
	if len(chains) > 0 && t.verify(kernel) == nil && maps.EqualFunc(chains, f.written[tool.Family], slices.Equal) {
		tx = &xtables.Transaction{}
		t.deleteDuplicateJumps(kernel, tx)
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
		if j.From == chain && (isOwn(j.To) || isShared(j.To) || isKubeProxyOnly(j.To) || j.To == xtables.FirewallChain) {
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
