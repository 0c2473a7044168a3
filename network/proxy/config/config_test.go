package config

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"keelson/internal/ipfamily"
)

const header = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"

func write(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.conf")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func parse(t *testing.T, args ...string) *Command {
	t.Helper()
	command, err := Parse(args)
	if err != nil {
		t.Fatal(err)
	}
	return command
}

func TestZerosAsKubeadmWritesThemAreDefaults(t *testing.T) {
	defaults := parse(t).Config
	zeros := header + `bindAddress: 0.0.0.0
clientConnection: {acceptContentTypes: "", burst: 0, contentType: "", qps: 0}
configSyncPeriod: 0s
conntrack: {maxPerCore: null, min: null, tcpCloseWaitTimeout: null, udpTimeout: 0s}
detectLocalMode: ""
healthzBindAddress: ""
iptables: {localhostNodePorts: null, masqueradeBit: null, minSyncPeriod: 0s, syncPeriod: 0s}
mode: ""
nodePortAddresses: null
oomScoreAdj: null
`
	defaults.source.FeatureGates = nil
	for name, text := range map[string]string{
		"YAML":         zeros,
		"from Windows": "\ufeff---\r\n# a comment\r\n" + strings.ReplaceAll(zeros, "\n", "\r\n"),
		"JSON":         `{"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration"}`,
	} {
		defaults.File = write(t, text)
		if got := parse(t, "--config", defaults.File).Config; !reflect.DeepEqual(got, defaults) {
			t.Errorf("%s: got %+v, want %+v", name, got, defaults)
		}
	}
	got := fmt.Sprintln(defaults.Mode, defaults.HealthzAddress, defaults.MetricsAddress, defaults.OOMScoreAdj,
		defaults.Conntrack.TCPEstablished, defaults.Conntrack.TCPCloseWait, defaults.Conntrack.Max >= 131072, defaults.SyncPeriod("iptables"))
	if want := "iptables 0.0.0.0:10256 127.0.0.1:10249 -999 24h0m0s 1h0m0s true 30s\n"; got != want {
		t.Errorf("the defaults are %q, want %q", got, want)
	}
}

func TestAnExplicitZeroTurnsASettingOff(t *testing.T) {
	c := parse(t, "--config", write(t, header+"oomScoreAdj: 0\nconntrack: {maxPerCore: 0, tcpCloseWaitTimeout: 0s}"))
	if c.OOMScoreAdj != 0 || c.Conntrack.Max != 0 || c.Conntrack.TCPCloseWait != 0 || c.Conntrack.TCPEstablished != 24*time.Hour {
		t.Errorf("got %+v", c.Config)
	}
	if c := parse(t, "--healthz-bind-address=", "--metrics-bind-address=::"); c.HealthzAddress.IsValid() || c.MetricsAddress.String() != "[::]:10249" {
		t.Errorf("got %v and %v", c.HealthzAddress, c.MetricsAddress)
	}
}

func TestABadFileIsNamedWithItsFieldAndCause(t *testing.T) {
	for text, want := range map[string]string{
		"- a list":                                        "want a KubeProxyConfiguration",
		"kind: KubeletConfiguration":                      `kind: got "KubeletConfiguration"`,
		"kind: KubeProxyConfiguration":                    `apiVersion: got ""`,
		header + "mode: [":                                "line 3",
		header + "iptables: {syncPeriod: soon}":           `iptables: time: invalid duration "soon"`,
		header + "iptables: {masqueradeBit: 32}":          "iptables.masqueradeBit: 32 is not between 0 and 31",
		header + "clusterCIDR: 10.244.0.0":                `clusterCIDR: "10.244.0.0" is not a CIDR`,
		header + "clusterCIDR: 10.1.0.0/16,10.2.0.0/16":   "more than one CIDR of a family",
		header + "nodePortAddresses: [primary, loopback]": `localhost or all): "loopback" is not a CIDR`,
		header + "detectLocalMode: Guess":                 `detectLocalMode: got "Guess"`,
		header + "healthzBindAddress: localhost:1":        "healthzBindAddress:",
		header + "conntrack: {udpTimeout: -1s}":           "conntrack.udpTimeout: -1s is negative",
		header + "#" + strings.Repeat("x", maxFileSize):   "read the proxy configuration",
		header + "detectLocalMode: BridgeInterface\ndetectLocal: {bridgeInterface: 'a -j DROP'}": "detectLocal.bridgeInterface:",
	} {
		path := write(t, text)
		if _, err := Load(path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("got %v, want the path and %q", err, want)
		}
	}
	for _, arg := range []string{"--no-such-flag", "stray", "--cluster-cidr=wide", "--feature-gates=A=maybe"} {
		if _, err := Parse([]string{arg}); err == nil {
			t.Errorf("%s was accepted", arg)
		}
	}
}

func TestWhatHasNoEffectIsNamed(t *testing.T) {
	path := write(t, header+"hostnameOverride: a\nfuture: 1\nfeatureGates: {Gate: true}\niptables: {minSyncPeriod: 10s}\n---\nmode: ebpf")
	c := parse(t, "--config", path, "--hostname-override=b", "--proxy-mode=ipvs", "--logtostderr", "-v=2")
	if c.HostnameOverride != "b" || c.Mode != "iptables" || c.Verbosity != 2 {
		t.Errorf("got %+v", c.Config)
	}
	for _, want := range []string{`"future"`, `"Gate"`, "minSyncPeriod", "--proxy-mode", "--logtostderr", "first document"} {
		if len(c.Warnings) != 6 || !strings.Contains(strings.Join(c.Warnings, "\n"), want) {
			t.Errorf("got warnings %q, want six, with %s", c.Warnings, want)
		}
	}
}

func TestSettingsDependOnTheMode(t *testing.T) {
	c := parse(t, "--config", write(t, header+"clusterCIDR: 10.244.0.1/16, fd00::/48\niptables: {masqueradeAll: true}\nnftables: {masqueradeBit: 3}"))
	for mode, want := range map[string]string{
		"iptables": "16384 true true [] [10.244.0.0/16 fd00::/48]",
		"ipvs":     "16384 true false [] [10.244.0.0/16 fd00::/48]",
		"nftables": "8 false false [192.0.2.1/32] [10.244.0.0/16 fd00::/48]",
	} {
		s, err := c.Settings(mode, []netip.Addr{netip.MustParseAddr("192.0.2.1")}, nil)
		if got := fmt.Sprint(s.MasqueradeMark, s.MasqueradeAll, s.LocalhostNodePorts, s.NodePortAddresses, s.Pods.CIDRs); err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", mode, got, err, want)
		}
	}
	if _, err := c.Settings("nftables", nil, nil); err == nil {
		t.Error("NodePorts on the primary addresses were set up without any")
	}
}

func TestNodePortAddressesMixKeywordsAndCIDRs(t *testing.T) {
	for list, want := range map[string]string{
		"all":                    "[0.0.0.0/0] [::/0]",
		"localhost":              "[127.0.0.0/8] [::1/128]",
		"localhost,primary":      "[127.0.0.0/8 192.0.2.1/32] [::1/128]",
		"primary,10.0.0.0/8":     "[10.0.0.0/8 192.0.2.1/32] [::/0]",
		"primary,all,10.0.0.0/8": "[0.0.0.0/0] [::/0]",
	} {
		s, err := parse(t, "--nodeport-addresses="+list).Settings("nftables", []netip.Addr{netip.MustParseAddr("192.0.2.1")}, nil)
		if got := fmt.Sprint(s.NodePortPrefixes(ipfamily.IPv4), s.NodePortPrefixes(ipfamily.IPv6)); err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", list, got, err, want)
		}
	}
}

func TestAWrittenConfigurationReadsBack(t *testing.T) {
	given, path := parse(t, "--cluster-cidr=10.244.0.0/16", "--masquerade-all", "--nodeport-addresses=primary").Config, write(t, "")
	if err := given.Write(path); err != nil {
		t.Fatal(err)
	}
	read := parse(t, "--config", path).Config
	if len(read.Warnings) > 0 || !read.nodePortsPrimary || !read.source.NFTables.MasqueradeAll || !reflect.DeepEqual(read.pods, given.pods) {
		t.Errorf("got %+v, want %+v", read, given)
	}
}
