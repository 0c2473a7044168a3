package dns

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// asWritten is the resolv.conf that a runtime makes of a configuration.
func asWritten(c *rt.DNSConfig) string {
	text := "search " + strings.Join(c.Searches, " ") + "\n"
	for _, server := range c.Servers {
		text += "nameserver " + server + "\n"
	}
	return text + "options " + strings.Join(c.Options, " ") + "\n"
}

// FuzzResolvConf checks that neither line ends nor a trip through a pod's file change what was read.
func FuzzResolvConf(f *testing.F) {
	f.Add("nameserver 192.0.2.1 # one\nsearch a. b .\n; two\noptions ndots:1 rotate ndots:2\n")
	f.Add("nameserver\n")
	f.Add("search corp.. ..\n")
	f.Fuzz(func(t *testing.T, text string) {
		config, err := parseResolvConf(text)
		if err != nil {
			return
		}
		for _, other := range []string{strings.ReplaceAll(text, "\n", "\r\n"), asWritten(config)} {
			again, err := parseResolvConf(other)
			if err != nil || !slices.Equal(again.Servers, config.Servers) || !slices.Equal(again.Searches, config.Searches) || !slices.Equal(again.Options, config.Options) {
				t.Fatalf("%q gives %v (error: %v), want %v", other, again, err, config)
			}
		}
	})
}

// FuzzPodTextAddsNoLine checks that what a pod asks for is refused, or stays on its own line.
func FuzzPodTextAddsNoLine(f *testing.F) {
	f.Add("192.0.2.1", "db", "ndots", "2")
	f.Add("192.0.2.1\n", "db\n192.0.2.2 bank", "ndots", "2\nnameserver 192.0.2.2")
	f.Fuzz(func(t *testing.T, ip, name, option, value string) {
		breaks := func(text string) int {
			return strings.Count(text, "\n") + strings.Count(text, "\r") + strings.Count(text, "\x00")
		}
		if file, err := appendAliases(nil, []v1.HostAlias{{IP: ip, Hostnames: []string{name}}}); err == nil && breaks(string(file)) != 3 {
			t.Fatalf("the hosts file gains %q", file)
		}
		config, _, err := Config(Settings{}, &v1.Pod{Spec: v1.PodSpec{DNSPolicy: v1.DNSNone, DNSConfig: &v1.PodDNSConfig{
			Nameservers: []string{ip}, Searches: []string{name}, Options: []v1.PodDNSConfigOption{{Name: option, Value: &value}},
		}}})
		if err == nil && breaks(asWritten(config)) != 3 {
			t.Fatalf("resolv.conf is %q", asWritten(config))
		}
	})
}
