package bridge

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	v1 "k8s.io/api/core/v1"

	"keelson/network/pod/cni"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func prefixes(texts ...string) []netip.Prefix { return parseAll(texts, parsePrefix) }

func newNode(name, cidrs, ips string) *v1.Node {
	node := &v1.Node{Spec: v1.NodeSpec{PodCIDRs: strings.Fields(cidrs)}}
	node.Name = name
	node.Status.Addresses = []v1.NodeAddress{{Type: v1.NodeExternalIP, Address: "203.0.113.1"}}
	for _, ip := range strings.Fields(ips) {
		node.Status.Addresses = append(node.Status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: ip})
	}
	trim(node)
	return node
}

func TestPeersAreTheRangesThatAreSafeToRoute(t *testing.T) {
	nodes := []*v1.Node{
		newNode("self", "10.0.1.0/24", "192.0.2.1"),
		newNode("twin", "10.0.2.0/24", "192.0.2.9"),
		newNode("dual", "fd00:2::/64 10.0.2.0/24", "2001:db8::2 192.0.2.2"),
		newNode("new", "", "192.0.2.3"),
		newNode("nowhere", "10.0.4.0/24", ""),
		newNode("over-our-pods", "10.0.0.0/16", "192.0.2.5"),
		newNode("over-our-address", "192.0.2.0/25", "192.0.2.6"),
	}
	for own, want := range map[string]string{
		"10.0.1.0/24":             "dual 10.0.2.0/24 192.0.2.2; nowhere 10.0.4.0/24 invalid IP; ",
		"10.0.1.0/24 fd00:1::/64": "dual fd00:2::/64 2001:db8::2; dual 10.0.2.0/24 192.0.2.2; nowhere 10.0.4.0/24 invalid IP; ",
	} {
		var got string
		for _, p := range peersOf(nodes, "self", prefixes(strings.Fields(own)...), []netip.Addr{netip.MustParseAddr("192.0.2.1")}) {
			got += fmt.Sprintf("%s %s %s; ", p.node, p.pods, p.via)
		}
		if got != want {
			t.Errorf("with %s:\n got %s\nwant %s", own, got, want)
		}
	}
}

func TestTheConfigurationWaitsForItsPluginsAndIsWrittenOnce(t *testing.T) {
	layout, own := cni.Layout{ConfDir: t.TempDir() + "/net.d", BinDirs: []string{t.TempDir()}}, prefixes("10.0.1.0/24", "fd00:1::/64")
	path := filepath.Join(layout.ConfDir, configFile)
	for _, name := range []string{"bridge", "host-local", "portmap"} {
		err := writeConfig(layout, own, 1450)
		if _, absent := os.Stat(path); absent == nil || !strings.Contains(fmt.Sprint(err), `"`+name+`"`) {
			t.Fatalf("without %s, got %v", name, err)
		}
		must(t, os.WriteFile(filepath.Join(layout.BinDirs[0], name), nil, 0o755))
	}
	must(t, writeConfig(layout, own, 1450))
	network, err := libcni.NetworkConfFromFile(path)
	must(t, err)
	for _, want := range []string{`"mtu":1450`, `"hairpinMode":true`, `[[{"subnet":"10.0.1.0/24"}],[{"subnet":"fd00:1::/64"}]]`} {
		if len(network.Plugins) != 2 || !strings.Contains(string(network.Plugins[0].Bytes), want) {
			t.Errorf("want two plugins and %s in:\n%s", want, network.Bytes)
		}
	}
	before, err := os.Stat(path)
	must(t, err)
	must(t, writeConfig(layout, own, 1450))
	if after, err := os.Stat(path); err != nil || !os.SameFile(before, after) {
		t.Errorf("the same text was written again (%v)", err)
	}
}
