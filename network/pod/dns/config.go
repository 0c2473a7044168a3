// Package dns owns how a pod resolves names: its resolv.conf, its host name and its hosts file. The kubelet's
// counterpart is its dns.Configurer.
package dns

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// The limits of resolv.conf, which the API server also enforces.
const (
	maxServers      = 3
	maxSearches     = 32
	maxSearchLength = 253
	maxSearchLine   = 2048
)

// The event reasons of warnings.
const (
	ReasonMissingClusterDNS = "MissingClusterDNS"
	ReasonConfigForming     = "DNSConfigForming"
)

// Settings are the node's DNS settings for pods.
type Settings struct {
	ClusterDNS    []string
	ClusterDomain string
	// ResolvConf is the file that pods inherit from. If it is empty, their name server is the loopback address.
	ResolvConf string
	NodeIPs    []string
}

// A Warning says that a pod does not get the configuration that it asked for. The caller records it as an event.
type Warning struct{ Reason, Message string }

// Config returns a pod's resolver configuration: what its policy gives, plus its dnsConfig.
func Config(s Settings, pod *v1.Pod) (*rt.DNSConfig, []Warning, error) {
	config, warnings, err := byPolicy(s, pod)
	if err != nil {
		return nil, nil, err
	}
	if extra := pod.Spec.DNSConfig; extra != nil {
		if err := merge(config, extra); err != nil {
			return nil, nil, err
		}
	}
	if len(config.Servers) > maxServers {
		config.Servers = config.Servers[:maxServers]
		warnings = append(warnings, Warning{ReasonConfigForming,
			"Nameserver limits were exceeded, some nameservers have been omitted, the applied nameserver line is: " + strings.Join(config.Servers, " ")})
	}
	if kept := fitSearches(config.Searches); len(kept) < len(config.Searches) {
		config.Searches = kept
		warnings = append(warnings, Warning{ReasonConfigForming,
			"Search Line limits were exceeded, some search paths have been omitted, the applied search line is: " + strings.Join(kept, " ")})
	}
	return config, warnings, nil
}

func byPolicy(s Settings, pod *v1.Pod) (*rt.DNSConfig, []Warning, error) {
	policy := pod.Spec.DNSPolicy
	if policy == v1.DNSNone {
		return &rt.DNSConfig{}, nil, nil
	}
	config, err := readResolvConf(s.ResolvConf)
	if err != nil {
		return nil, nil, err
	}
	var warnings []Warning
	switch {
	case policy == v1.DNSDefault, policy == v1.DNSClusterFirst && pod.Spec.HostNetwork:
	case len(s.ClusterDNS) == 0:
		warnings = []Warning{{ReasonMissingClusterDNS, fmt.Sprintf(
			"The node has no clusterDNS configured, so the pod cannot use the %q policy. Falling back to the %q policy.", v1.DNSClusterFirst, v1.DNSDefault)}}
	default:
		config.Servers, config.Options = slices.Clone(s.ClusterDNS), []string{"ndots:5"}
		if domain := s.ClusterDomain; domain != "" {
			config.Searches = union([]string{pod.Namespace + ".svc." + domain, "svc." + domain, domain}, config.Searches)
		}
		return config, nil, nil
	}
	if s.ResolvConf == "" {
		// These are set explicitly, because a runtime fills an empty configuration from the host's.
		config.Servers, config.Searches = loopbacks(s.NodeIPs), []string{"."}
	}
	return config, warnings, nil
}

func loopbacks(nodeIPs []string) []string {
	servers := slices.Repeat([]string{"127.0.0.1"}, max(len(nodeIPs), 1))
	for i, ip := range nodeIPs {
		if strings.Contains(ip, ":") {
			servers[i] = "::1"
		}
	}
	return servers
}

func merge(config *rt.DNSConfig, extra *v1.PodDNSConfig) error {
	if err := checkWords("dnsConfig.nameservers", extra.Nameservers...); err != nil {
		return err
	}
	if err := checkWords("dnsConfig.searches", extra.Searches...); err != nil {
		return err
	}
	config.Servers = union(config.Servers, extra.Nameservers)
	config.Searches = union(config.Searches, extra.Searches)
	for _, option := range extra.Options {
		text := option.Name
		if option.Value != nil && *option.Value != "" {
			text += ":" + *option.Value
		}
		// The API server does not validate the text of options.
		if text = strings.TrimSpace(text); strings.ContainsFunc(text, unicode.IsControl) {
			return fmt.Errorf("dnsConfig.options: %q has a line break or another control character", text)
		}
		config.Options = withOption(config.Options, text)
	}
	return nil
}

// withOption adds a name or name:value, in place of an earlier one of that name.
func withOption(options []string, option string) []string {
	name, _, _ := strings.Cut(option, ":")
	for i, old := range options {
		if oldName, _, _ := strings.Cut(old, ":"); oldName == name {
			options[i] = option
			return options
		}
	}
	return append(options, option)
}

// fitSearches drops overlong domains, and those at the end that do not fit.
func fitSearches(searches []string) []string {
	var kept []string
	line := -1 // no space before the first
	for _, domain := range searches[:min(len(searches), maxSearches)] {
		if len(domain) > maxSearchLength {
			continue
		}
		if line += 1 + len(domain); line > maxSearchLine {
			break
		}
		kept = append(kept, domain)
	}
	return kept
}

func union(first, second []string) []string {
	var result []string
	seen := map[string]bool{}
	for _, item := range slices.Concat(first, second) {
		if !seen[item] {
			seen[item] = true
			result = append(result, item)
		}
	}
	return result
}

// checkWords refuses text that would not stay one word of one line in a file.
func checkWords(field string, words ...string) error {
	for _, word := range words {
		if strings.ContainsFunc(word, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }) {
			return fmt.Errorf("%s: %q has white space or a control character", field, word)
		}
	}
	return nil
}
