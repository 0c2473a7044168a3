package iptables

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"slices"
	"strings"
	"time"

	"keelson/network/service"
)

const markMasq = "-j " + markMasqChain

// frontendRules are all the rules of one frontend. The zero value has none.
type frontendRules struct {
	// dispatch, in a leaf of the nat table, leads to chain, which may lead to inCluster.
	dispatch, chain, inCluster []string
	// refuse, in a leaf of the filter table, meets what was not translated.
	refuse []string
	// accept lets health checks through the node's firewall.
	accept []string
}

func rulesFor(f service.Frontend, settings service.Settings) frontendRules {
	var r frontendRules
	match := fmt.Sprintf(`-p %s -m %[1]s --dport %d -m comment --comment "%s %s" `, f.Protocol, f.Port, commentText(f.Service), f.Kind)
	if !f.OnNode() {
		match = "-d " + f.IP.String() + " " + match
	}
	switch {
	case f.Kind == service.HealthCheck:
		return frontendRules{accept: []string{match + "-j ACCEPT"}}
	case f.Rejects() && f.Protocol == service.TCP:
		// The kernel limits the rate of ICMP errors, so some clients would wait.
		return frontendRules{refuse: []string{match + "-j REJECT --reject-with tcp-reset"}}
	case f.Rejects():
		return frontendRules{refuse: []string{match + "-j REJECT"}}
	case f.Drop || len(f.SourceRanges) > 0:
		r.refuse = []string{match + "-j DROP"}
	}
	if len(f.Backends)+len(f.InCluster) == 0 {
		return r
	}

	jump := match + "-j " + frontendPrefix + chainID(f.Address)
	for _, clients := range f.SourceRanges {
		r.dispatch = append(r.dispatch, "-s "+clients.String()+" "+jump)
	}
	if r.dispatch == nil {
		r.dispatch = []string{jump}
	}
	if f.Kind == service.NodePort && closedLoopback(f.Family(), settings) == "" {
		r.chain = []string{"-d 127.0.0.0/8 -j " + localhostChain}
	}
	r.chain = slices.Concat(r.chain, sourceRules(f, settings), balance(f, f.Backends))
	r.inCluster = balance(f, f.InCluster)
	return r
}

// sourceRules masquerade or divert a connection by where it comes from.
func sourceRules(f service.Frontend, settings service.Settings) []string {
	fromPod := podMatch(f.Family(), settings.Pods)
	switch {
	case f.KeepsSource() && len(f.InCluster) > 0:
		const fromNode = "-m addrtype --src-type LOCAL "
		toInCluster := "-j " + inClusterPrefix + chainID(f.Address)
		var rules []string
		if fromPod != "" {
			rules = append(rules, fromPod+toInCluster)
		}
		return append(rules, fromNode+markMasq, fromNode+toInCluster)
	case f.KeepsSource():
		return nil
	case f.Kind != service.ClusterIP || settings.MasqueradeAll:
		return []string{markMasq}
	case fromPod != "":
		return []string{"! " + fromPod + markMasq}
	}
	return nil
}

func podMatch(family service.Family, pods service.PodTraffic) string {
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
			// The list has kube-proxy's name, so that clients keep their backend across a takeover.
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

// commentText keeps a name from being read as anything but one word of a comment.
func commentText(name string) string {
	const room = 230 // of 255 bytes, leaving enough for the kind
	name = strings.Map(func(r rune) rune {
		if r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' || strings.ContainsRune("-./:", r) {
			return r
		}
		return '_'
	}, name)
	return name[:min(len(name), room)]
}
