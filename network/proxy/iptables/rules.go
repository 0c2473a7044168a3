package iptables

import (
	"cmp"
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

const markMasqJump = "-j " + markMasqChain

// A groupID identifies a group: the frontends of one Service port. They share the chains that pick a backend.
type groupID struct {
	service  string
	protocol service.Protocol
}

// groupRules are all the rules of some groups. The zero value has none.
type groupRules struct {
	frontends map[service.Address]frontendRules
	chains    map[string][]string // of the nat table
	// hairpins are the backends that may connect to themselves. pickerBackends sums the lengths of all pickers.
	hairpins       []netip.Addr
	pickerBackends int
}

// frontendRules are one frontend's rules in the trees.
type frontendRules struct {
	// dispatch, in the nat table, jumps to its group's chains.
	dispatch []string
	// refuse, in the filter table, rejects or drops what was not translated.
	refuse []string
	// accept lets health checks through the node's firewall.
	accept []string
}

// A group builds each of its chains once, and names it for the first frontend that needs it.
// So a change of endpoints changes no chain's name, and therefore no tree.
type group struct {
	*groupRules
	settings service.Settings
	pickers  []picker
	// shared has the other chains, by their text.
	shared map[string]string
	// ranges are the source ranges common to all its frontends that have any.
	ranges []netip.Prefix
}

// A picker is a chain that sends each connection to one of the backends.
type picker struct {
	chain    string
	affinity time.Duration
	backends []service.Backend
}

// add includes the rules of one group, whose frontends it sorts.
func (r *groupRules) add(frontends []service.Frontend, settings service.Settings) {
	if r.chains == nil {
		r.chains, r.frontends = map[string][]string{}, map[service.Address]frontendRules{}
	}
	slices.SortFunc(frontends, func(a, b service.Frontend) int { return cmp.Or(cmp.Compare(a.Kind, b.Kind), a.Compare(b.Address)) })
	g := group{groupRules: r, settings: settings, shared: map[string]string{}, ranges: commonRanges(frontends)}
	for _, f := range frontends {
		r.frontends[f.Address] = g.rulesFor(f)
	}
}

// commonRanges returns the source ranges common to the frontends that have any.
// Usually that is all of them except each load balancer's own address.
func commonRanges(frontends []service.Frontend) (common []netip.Prefix) {
	for _, f := range frontends {
		if common == nil {
			common = slices.Clone(f.SourceRanges)
		} else if len(f.SourceRanges) > 0 {
			common = slices.DeleteFunc(common, func(p netip.Prefix) bool { return !hasRange(f.SourceRanges, p) })
		}
	}
	return common
}

func hasRange(sorted []netip.Prefix, p netip.Prefix) bool {
	_, found := slices.BinarySearchFunc(sorted, p, netip.Prefix.Compare)
	return found
}

func (g *group) rulesFor(f service.Frontend) frontendRules {
	var r frontendRules
	match := fmt.Sprintf(`-p %s -m %[1]s --dport %d -m comment --comment "%s %s" `, f.Protocol, f.Port, commentText(f.Service), f.Kind)
	if !f.OnNode() {
		match = "-d " + f.IP.String() + " " + match
	}
	switch {
	case f.Kind == service.HealthCheck:
		return frontendRules{accept: []string{match + "-j ACCEPT"}}
	case f.Rejects() && f.Protocol == service.TCP:
		// A reset, because the kernel limits the rate of ICMP errors and some clients would get none.
		return frontendRules{refuse: []string{match + "-j REJECT --reject-with tcp-reset"}}
	case f.Rejects():
		return frontendRules{refuse: []string{match + "-j REJECT"}}
	case f.Drop || len(f.SourceRanges) > 0:
		r.refuse = []string{match + "-j DROP"}
	}
	if len(f.Backends)+len(f.InCluster) == 0 {
		return r
	}
	target := "-j " + g.sourceChain(f)
	if len(f.SourceRanges) == 0 {
		r.dispatch = []string{match + target}
		return r
	}
	var allowed []string
	for _, clients := range f.SourceRanges {
		if from := "-s " + clients.String() + " "; hasRange(g.ranges, clients) {
			allowed = append(allowed, from+target)
		} else {
			r.dispatch = append(r.dispatch, from+match+target)
		}
	}
	if allowed != nil {
		r.dispatch = append(r.dispatch, match+"-j "+g.sharedChain(rangesPrefix, f, allowed))
	}
	return r
}

// sourceChain returns the chain that masquerades or diverts a connection by where it comes from.
func (g *group) sourceChain(f service.Frontend) string {
	fromPod := podMatch(f.Family(), g.settings.Pods)
	if f.Kind == service.ClusterIP {
		// Other frontends jump to this chain too, so the rule matches the cluster IP.
		var masquerade []string
		if to := "-d " + f.IP.String() + " "; g.settings.MasqueradeAll {
			masquerade = []string{to + markMasqJump}
		} else if fromPod != "" {
			masquerade = []string{"! " + fromPod + to + markMasqJump}
		}
		return g.addPicker(frontendPrefix, f, masquerade, f.Backends)
	}
	const fromNode, masquerade = "-m addrtype --src-type LOCAL ", "-j " + externalMasqChain
	var rules []string
	if !f.KeepsSource() {
		rules = []string{masquerade}
	} else if len(f.InCluster) > 0 {
		toInCluster := "-j " + g.pickerChain(inClusterPrefix, f, f.InCluster)
		if fromPod != "" {
			rules = append(rules, fromPod+toInCluster)
		}
		rules = append(rules, fromNode+masquerade, fromNode+toInCluster)
	}
	if len(f.Backends) > 0 {
		rules = append(rules, "-j "+g.pickerChain(frontendPrefix, f, f.Backends))
	}
	return g.sharedChain(externalPrefix, f, rules)
}

// sharedChain returns the group's chain that has these rules, and adds it if there is none.
func (g *group) sharedChain(prefix string, f service.Frontend, rules []string) string {
	text := strings.Join(rules, "\n")
	if g.shared[text] == "" {
		g.shared[text] = prefix + chainID(f.Address)
		g.chains[g.shared[text]] = rules
	}
	return g.shared[text]
}

// pickerChain returns the group's picker for these backends, and adds it if there is none.
func (g *group) pickerChain(prefix string, f service.Frontend, backends []service.Backend) string {
	for _, p := range g.pickers {
		if p.affinity == f.Affinity && slices.Equal(p.backends, backends) {
			return p.chain
		}
	}
	return g.addPicker(prefix, f, nil, backends)
}

func (g *group) addPicker(prefix string, f service.Frontend, first []string, backends []service.Backend) string {
	chain := prefix + chainID(f.Address)
	g.pickers = append(g.pickers, picker{chain, f.Affinity, backends})
	g.pickerBackends += len(backends)
	g.chains[chain] = append(first, balance(f, backends)...)
	for _, backend := range backends {
		if backend.Hairpin {
			g.hairpins = append(g.hairpins, backend.IP)
		}
	}
	return chain
}

// podMatch returns the match for traffic from pods, or "" if the settings give no way to detect it.
func podMatch(family ipfamily.Family, pods service.PodTraffic) string {
	switch cidr, ok := pods.CIDR(family); {
	case ok:
		return "-s " + cidr.String() + " "
	case pods.Interface != "":
		return "-i " + pods.Interface + " "
	case pods.InterfacePrefix != "":
		return "-i " + pods.InterfacePrefix + "+ "
	}
	return ""
}

// balance returns the rules that send each connection to one of the backends.
func balance(f service.Frontend, backends []service.Backend) []string {
	var returning, fresh []string
	protocol := "-p " + f.Protocol.String()
	for i, backend := range backends {
		dnat := " -j DNAT --to-destination " + backend.AddrPort().String()
		rule := protocol
		if left := len(backends) - i; left > 1 {
			rule += fmt.Sprintf(" -m statistic --mode random --probability %.10f", 1/float64(left))
		}
		if f.Affinity > 0 {
			// The xt_recent list has kube-proxy's name, so that clients keep their backend across a takeover.
			clients := " -m recent --name KUBE-SEP-" + hash(f.Service+f.Protocol.String()+backend.AddrPort().String())
			returning = append(returning, fmt.Sprintf("%s%s --update --seconds %d --reap%s", protocol, clients, f.Affinity/time.Second, dnat))
			rule += clients + " --set"
		}
		fresh = append(fresh, rule+dnat)
	}
	return append(returning, fresh...)
}

func chainID(address service.Address) string { return hash(address.String()) }

func hash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return base32.StdEncoding.EncodeToString(sum[:10])
}

// commentText makes a name safe to use as one word of a rule's comment.
func commentText(name string) string {
	const maxLength = 230 // of 255 bytes, leaving enough for the kind
	name = strings.Map(func(r rune) rune {
		if r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' || strings.ContainsRune("-./:", r) {
			return r
		}
		return '_'
	}, name)
	return name[:min(len(name), maxLength)]
}
