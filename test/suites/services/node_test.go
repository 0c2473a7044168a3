package services

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// What a proxy can leave in a node's kernel.
const (
	keelsonChains = "Keelson's iptables chains"
	sharedChains  = "the iptables chains of both proxies"
	stockChains   = "kube-proxy's iptables chains"
	keelsonTable  = "Keelson's nftables table"
	stockTable    = "kube-proxy's nftables table"
	hooks         = "socket hooks"
	pins          = "pinned eBPF objects"
)

func footprintOf(mode string) []string {
	return map[string][]string{
		"iptables":       {keelsonChains, sharedChains},
		"nftables":       {keelsonTable},
		"ebpf":           {keelsonTable, hooks, pins},
		"stock iptables": {stockChains, sharedChains},
		"stock nftables": {stockTable},
	}[mode]
}

// hasOnly returns a check that a node's kernel holds these things, and nothing else of any proxy.
// It asks the system's tools, not Keelson.
func (f *fixture) hasOnly(node *lab.Node, wanted ...string) func() error {
	return func() error {
		rules, err := node.Run(f.Ctx, "sh", "-ec", "iptables-save; ip6tables-save; nft list tables")
		if err != nil {
			return err
		}
		var found []string
		for what, pattern := range map[string]string{
			keelsonChains: `:KEELSON-`,
			sharedChains:  `:KUBE-(SERVICES|EXTERNAL-SERVICES|NODEPORTS|FORWARD|MARK-MASQ|POSTROUTING) `,
			stockChains:   `:KUBE-(SVC|SVL|SEP|EXT|FW|PROXY)-`,
			keelsonTable:  `table \w+ keelson`,
			stockTable:    `table \w+ kube-proxy`,
		} {
			if regexp.MustCompile("(?m)^" + pattern).MatchString(rules) {
				found = append(found, what)
			}
		}
		if pinned, _ := filepath.Glob(node.Path("/sys/fs/bpf/keelson-*")); len(pinned) > 0 { // the pattern is sound
			found = append(found, pins)
		}
		if f.hasConnectHook(node) {
			found = append(found, hooks)
		}
		slices.Sort(found)
		return labtest.Want(slices.Equal(found, slices.Sorted(slices.Values(wanted))), "%s has %q, want %q", node.Name, found, wanted)
	}
}

func (f *fixture) hasConnectHook(node *lab.Node) bool {
	f.Helper()
	root, err := os.Open(node.Path("/sys/fs/cgroup/unified"))
	if errors.Is(err, fs.ErrNotExist) {
		root, err = os.Open(node.Path("/sys/fs/cgroup"))
	}
	f.Must(err)
	defer func() { _ = root.Close() }()
	attached, err := link.QueryPrograms(link.QueryOptions{Target: int(root.Fd()), Attach: ebpf.AttachCGroupInet4Connect})
	f.Must(err)
	return len(attached.Programs) > 0
}

func healthURL(node *lab.Node, route string) string {
	return fmt.Sprint("http://", node.IP, ":10256", route)
}

// awaitMode waits until the proxy half that runs now has synced in this mode, and tidied up.
func (f *fixture) awaitMode(node *lab.Node, mode string) {
	f.Helper()
	f.eventually(node.Name+" to be healthy", func() error {
		body, err := fetch(cluster.Hub, healthURL(node, "/healthz"), http.StatusOK)
		return errors.Join(err, labtest.Want(!strings.Contains(body, `"lastUpdated": "0001-`), "it is so by the rules of its last run"))
	})
	f.eventually(node.Name+" to report its mode", func() error {
		got, err := fetch(&node.Host, "http://127.0.0.1:10249/proxyMode", http.StatusOK)
		return errors.Join(err, labtest.Want(got == mode, "it is %q, want %q", got, mode))
	})
	f.eventually("the rules of mode "+mode+" alone", f.hasOnly(node, footprintOf(mode)...))
}

// restartIn stops whatever agent a node runs, and starts Keelson in a mode.
func (f *fixture) restartIn(node *lab.Node, mode string) {
	f.Helper()
	f.Must(node.Stop(f.Ctx))
	f.Must(node.Start(f.Ctx, agentIn(mode)))
	f.awaitMode(node, mode)
}

// restoreAfterFailure gives the next test a working node. A test that passes must leave it so itself.
func (f *fixture) restoreAfterFailure(node *lab.Node, mode string) {
	f.Cleanup(func() {
		if f.Failed() {
			f.restartIn(node, mode)
		}
	})
}
