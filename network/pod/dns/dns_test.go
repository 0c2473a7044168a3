package dns

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

func podFrom(t *testing.T, spec string) *v1.Pod {
	t.Helper()
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web", Namespace: "shop"}}
	if err := yaml.UnmarshalStrict([]byte(spec), &pod.Spec); err != nil {
		t.Fatal(err)
	}
	return pod
}

func fileWith(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestConfig(t *testing.T) {
	resolv := fileWith(t, "\ufeffnameserver 192.0.2.1\r\n# comment\r\nsearch old\r\nsearch corp. . k8s # home\r\noptions ndots:1 edns0\r\noptions ndots:2")
	node := Settings{ClusterDNS: []string{"10.0.0.10"}, ClusterDomain: "k8s", ResolvConf: resolv}
	const cluster, host = "[10.0.0.10] [shop.svc.k8s svc.k8s k8s corp] [ndots:5]", "[192.0.2.1] [corp k8s] [ndots:2 edns0]"
	for _, test := range []struct {
		node       Settings
		spec, want string
	}{
		{node, `dnsPolicy: ClusterFirst`, cluster},
		{node, `{dnsPolicy: ClusterFirstWithHostNet, hostNetwork: true}`, cluster},
		{node, `{dnsPolicy: ClusterFirst, hostNetwork: true}`, host},
		{node, `dnsPolicy: Default`, host},
		{node, `{dnsPolicy: None, dnsConfig: {nameservers: [192.0.2.9]}}`, "[192.0.2.9] [] []"},
		{node, `{dnsPolicy: Default, dnsConfig: {nameservers: [192.0.2.1, 192.0.2.2], searches: [corp, x], options: [{name: ndots, value: "3\n"}, {name: rotate}]}}`,
			"[192.0.2.1 192.0.2.2] [corp k8s x] [ndots:3 edns0 rotate]"},
		{node, `{dnsPolicy: Default, dnsConfig: {nameservers: [a, b, c]}}`, "[192.0.2.1 a b] [corp k8s] [ndots:2 edns0] DNSConfigForming"},
		{Settings{ResolvConf: resolv}, `dnsPolicy: ClusterFirst`, host + " MissingClusterDNS"},
		{Settings{NodeIPs: []string{"fd00::1", "192.0.2.5"}}, `dnsPolicy: Default`, "[::1 127.0.0.1] [.] []"},
		{Settings{ClusterDNS: node.ClusterDNS, ResolvConf: os.DevNull}, `dnsPolicy: ClusterFirst`, "[10.0.0.10] [] [ndots:5]"},
	} {
		config, warnings, err := Config(test.node, podFrom(t, test.spec))
		got := fmt.Sprint(config.GetServers(), config.GetSearches(), config.GetOptions())
		for _, warning := range warnings {
			got += " " + warning.Reason
		}
		if err != nil || got != test.want {
			t.Errorf("%s:\n got %s, %v\nwant %s", test.spec, got, err, test.want)
		}
	}
}

func TestSearchLimits(t *testing.T) {
	for _, test := range []struct{ count, length, want int }{{33, 5, 32}, {2, 254, 0}, {9, 253, 8}, {9, 226, 9}, {9, 227, 8}} {
		searches := strings.Fields(strings.Repeat(strings.Repeat("a", test.length)+" ", test.count))
		if got := len(fitSearches(searches)); got != test.want {
			t.Errorf("%d domains of %d characters: kept %d, want %d", test.count, test.length, got, test.want)
		}
	}
}

func TestBrokenResolvConfNamesTheLine(t *testing.T) {
	path := fileWith(t, "search a\nnameserver\n")
	if _, _, err := Config(Settings{ResolvConf: path}, podFrom(t, `{}`)); err == nil || !strings.Contains(err.Error(), path+": line 2") {
		t.Errorf("got %v", err)
	}
}

func TestLineBreaksNeverReachAFile(t *testing.T) {
	for _, spec := range []string{
		`dnsConfig: {options: [{name: "a\nnameserver 192.0.2.6"}]}`,
		`dnsConfig: {options: [{name: a, value: "1\rb"}]}`,
		`dnsConfig: {searches: ["a\nb"]}`,
		`dnsConfig: {nameservers: ["a\nb"]}`,
		`hostAliases: [{ip: "192.0.2.1\n", hostnames: [a]}]`,
		`hostAliases: [{ip: 192.0.2.1, hostnames: ["a\n192.0.2.6 bank"]}]`,
		`hostname: "a\nb"`,
		`subdomain: "a\nb"`,
	} {
		pod := podFrom(t, spec)
		_, _, configErr := Config(Settings{}, pod)
		if _, hostsErr := Hosts(pod, []string{"10.0.0.2"}, "k8s"); configErr == nil && hostsErr == nil {
			t.Errorf("accepted %s", spec)
		}
	}
}

func TestKernelHostname(t *testing.T) {
	long := strings.Repeat("a", 62)
	for _, test := range []struct{ name, spec, want string }{
		{"web", `subdomain: s`, "web"},
		{long + "-b", `{}`, long},
		{"web", `{hostname: h, setHostnameAsFQDN: true}`, "h"},
		{"web", `{hostname: h, subdomain: s, setHostnameAsFQDN: true}`, "h.s.shop.svc.k8s"},
		{"web", `{hostnameOverride: a.b, subdomain: s}`, "a.b"},
		{long, `{subdomain: s, setHostnameAsFQDN: true}`, ""},
	} {
		pod := podFrom(t, test.spec)
		pod.Name = test.name
		if got, err := KernelHostname(pod, "k8s"); got != test.want || (err != nil) != (test.want == "") {
			t.Errorf("%s: got %q, %v; want %q", test.spec, got, err, test.want)
		}
	}
}

func TestHosts(t *testing.T) {
	pod := podFrom(t, `{subdomain: s, hostAliases: [{ip: 192.0.2.1, hostnames: [a, b]}]}`)
	const aliases = "\n# Entries added by HostAliases.\n192.0.2.1\ta\tb\n"
	got, err := Hosts(pod, []string{"10.0.0.2", "fd00::2"}, "k8s")
	if want := podNetworkHeader + "10.0.0.2\tweb.s.shop.svc.k8s\tweb\nfd00::2\tweb.s.shop.svc.k8s\tweb\n" + aliases; err != nil || string(got) != want {
		t.Errorf("pod network: got %q, %v", got, err)
	}
	got, err = nodeHosts(fileWith(t, "192.0.2.5 node"), pod.Spec.HostAliases)
	if want := hostNetworkHeader + "192.0.2.5 node" + aliases; err != nil || string(got) != want {
		t.Errorf("host network: got %q, %v", got, err)
	}
}

func TestAHostnameOverrideIsTheOnlyNameInTheHostsFile(t *testing.T) {
	file, err := Hosts(podFrom(t, `{hostname: h, subdomain: s, hostnameOverride: a.b}`), []string{"10.0.0.2"}, "k8s")
	if !strings.HasSuffix(string(file), "\n10.0.0.2\ta.b\n") {
		t.Errorf("got %q and %v", file, err)
	}
}
