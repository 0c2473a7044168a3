package iptables_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"keelson/internal/ipfamily"
	"keelson/internal/xtables"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

// A node is a test's own network namespace, with one variant of the programs.
type node struct{ variant string }

// newNode puts programs first in PATH that run those of a variant, "nft" or "legacy". Call it after InNode.
func newNode(t *testing.T, variant string) node {
	folder := t.TempDir()
	for _, name := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			program, err := exec.LookPath(name + "-" + variant + suffix)
			if err != nil {
				t.Skip(err)
			}
			must(t, os.Symlink(program, filepath.Join(folder, name+suffix)))
		}
	}
	must(t, os.Setenv("PATH", folder+":"+os.Getenv("PATH"))) // the process is this test's alone
	if _, err := xtables.Probe(t.Context(), ipfamily.IPv4); errors.Is(err, xtables.ErrAbsent) {
		t.Skip(err)
	}
	if version := dataplanetest.Run(t, "", "iptables", "--version"); strings.Contains(version, "nf_tables") != (variant == "nft") {
		t.Fatalf("the %s variant is %s", variant, version)
	}
	return node{variant}
}

func onEachVariant(t *testing.T, test func(*testing.T, node)) {
	for _, variant := range []string{"nft", "legacy"} {
		t.Run(variant, func(t *testing.T) {
			t.Parallel()
			if dataplanetest.InNode(t) {
				test(t, newNode(t, variant))
			}
		})
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (n node) open(settings service.Settings) service.Dataplane {
	return iptables.New(settings)
}

func (n node) restore(t *testing.T, script string) {
	t.Helper()
	dataplanetest.Run(t, script, "iptables-restore", "--noflush")
}

// dump returns the chains and rules of both families, by chain and then in order.
func (n node) dump(t *testing.T) string {
	tools, err := xtables.ProbeAll(t.Context())
	must(t, err)
	var lines [][2]string
	for _, tool := range tools {
		for _, table := range []string{"mangle", "nat", "filter"} {
			must(t, tool.Scan(t.Context(), table, func(chain, rule string) {
				if rule != "" || !xtables.IsBuiltIn(chain) {
					lines = append(lines, [2]string{tool.Family.String() + " " + table + " " + chain, rule})
				}
			}))
		}
	}
	slices.SortStableFunc(lines, func(a, b [2]string) int { return strings.Compare(a[0], b[0]) })
	var text strings.Builder
	for _, line := range lines {
		text.WriteString(line[0] + " " + line[1] + "\n")
	}
	return text.String()
}

func (n node) suite() dataplanetest.Suite {
	return dataplanetest.Suite{
		Open: n.open, Dump: n.dump, LocalhostNodePorts: true, DropsInvalid: true,
		Flush: func(t *testing.T) { n.restore(t, "*nat\n-F\nCOMMIT\n") },
	}
}

func TestBehaviour(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) { n.suite().Behaviour(t) })
}

func TestUpdatesEqualOneReplace(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) { n.suite().Property(t) })
}

// web returns the frontend of a numbered Service with one backend on the bridge.
func web(number int, backend byte) service.Frontend {
	return service.Frontend{
		Address: service.Address{IP: dataplanetest.IP(ipfamily.IPv4, dataplanetest.ServiceSubnet+byte(number>>8), byte(number)), Port: 80, Protocol: service.TCP},
		Service: "shop/web", Backends: []service.Backend{{IP: dataplanetest.IP(ipfamily.IPv4, dataplanetest.PodSubnet, backend), Port: dataplanetest.Port}},
	}
}

func readFile(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func TestTakesOverFromKubeProxyAndGivesBack(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		network, frontend, stock := dataplanetest.NewNetwork(t), web(1, 4), readFile(t, "testdata/kube-proxy.rules")
		n.restore(t, stock)
		withStock := n.dump(t)
		network.Client.Reaches(t, frontend.Address, network.A)
		conn, err := network.Client.Dial(frontend.Address, dataplanetest.Timeout)
		must(t, err)

		dataplane := n.open(dataplanetest.Settings())
		network.Client.ReachesDuring(t, []service.Address{frontend.Address}, func() {
			must(t, dataplane.Replace(t.Context(), []service.Frontend{frontend}))
			must(t, dataplane.RemoveStock(t.Context()))
		})
		network.Client.Reaches(t, frontend.Address, network.B)
		if reply, err := dataplanetest.Exchange(conn, dataplanetest.Timeout); err != nil || reply.Server != "a" {
			t.Errorf("the connection from before the takeover got %v, %v", reply, err)
		}
		rules := n.dump(t)
		for text, want := range map[string]int{"KUBE-SVC-": 0, "KUBE-SEP-": 0, "KUBE-PROXY-": 0, "IPv4 nat PREROUTING": 1} {
			if got := strings.Count(rules, text); got != want {
				t.Errorf("%q occurs %d times, want %d, in:\n%s", text, got, want, rules)
			}
		}

		// kube-proxy rewrites its chains, and adds only the jumps that are missing.
		again := slices.DeleteFunc(strings.SplitAfter(stock, "\n"), func(line string) bool {
			return strings.HasPrefix(line, "-I ") && !strings.Contains(line, "KUBE-PROXY-FIREWALL")
		})
		n.restore(t, strings.Join(again, ""))
		must(t, dataplane.Cleanup(t.Context()))
		network.Client.Reaches(t, frontend.Address, network.A)
		if diff := cmp.Diff(withStock, n.dump(t)); diff != "" {
			t.Errorf("after going back (-kube-proxy's +now):\n%s", diff)
		}

		must(t, dataplane.RemoveStock(t.Context()))
		if left := n.dump(t); left != "" {
			t.Errorf("RemoveStock left:\n%s", left)
		}
	})
}

func TestCleanupKeepsForeignRules(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		n.restore(t, "*nat\n:CNI-HOSTPORT -\n-A PREROUTING -j CNI-HOSTPORT\nCOMMIT\n*filter\n-A INPUT -p tcp --dport 22 -j ACCEPT\nCOMMIT\n")
		before, dataplane := n.dump(t), n.open(dataplanetest.Settings())
		must(t, dataplane.Replace(t.Context(), []service.Frontend{web(1, 3)}))
		must(t, dataplane.Cleanup(t.Context()))
		if diff := cmp.Diff(before, n.dump(t)); diff != "" {
			t.Errorf("(-before +after):\n%s", diff)
		}

		must(t, dataplane.Replace(t.Context(), []service.Frontend{web(1, 3)}))
		n.restore(t, "*nat\n-A CNI-HOSTPORT -j KUBE-MARK-MASQ\nCOMMIT\n")
		must(t, dataplane.Cleanup(t.Context()))
		if left := n.dump(t); strings.Contains(left, "KEELSON") || !strings.Contains(left, "MASQUERADE") || !strings.Contains(left, "KUBE-MARK-MASQ -j MARK") {
			t.Errorf("want masquerading for the CNI to remain, and nothing else:\n%s", left)
		}
	})
}

func TestCheckNoticesAnyLoss(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		settings := dataplanetest.Settings()
		settings.LocalhostNodePorts = true
		dataplane := n.open(settings)
		for _, damage := range []string{"*nat\n-D PREROUTING 1", "*nat\n-F KEELSON-ADDR", "*filter\n-F KUBE-FORWARD", "*filter\n-F KUBE-FIREWALL"} {
			must(t, dataplane.Replace(t.Context(), []service.Frontend{web(1, 3)}))
			n.restore(t, "*nat\n-A POSTROUTING -s 10.9.9.9 -j RETURN\nCOMMIT\n")
			must(t, dataplane.Check(t.Context()))
			n.restore(t, damage+"\nCOMMIT\n")
			must(t, dataplane.Update(t.Context(), []service.Frontend{web(1, 4)}, nil))
			if dataplane.Check(t.Context()) == nil {
				t.Errorf("Check passed after %q", damage)
			}
		}
	})
}

// wrapRestore puts a script first in PATH that saves the input of iptables-restore
// in the file that it returns, and runs a shell command before the real program.
func (n node) wrapRestore(t *testing.T, before string) (input string) {
	input = filepath.Join(t.TempDir(), "input")
	n.wrap(t, "input='"+input+"'\ncat >\"$input\"\n"+before+"\nexec <\"$input\"", "-restore")
	return input
}

func TestCostDoesNotGrowWithServices(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		var all []service.Frontend
		for number := range 512 {
			all = append(all, web(number, 3))
		}
		input, dataplane := n.wrapRestore(t, ""), n.open(dataplanetest.Settings())
		must(t, dataplane.Replace(t.Context(), all))
		lengths := map[string]int{}
		for line := range strings.Lines(readFile(t, input)) {
			if words := strings.Fields(line); words[0] == "-A" {
				if lengths[words[1]]++; lengths[words[1]] == 17 {
					t.Errorf("%s has more than 16 rules", words[1])
				}
			}
		}
		must(t, dataplane.Update(t.Context(), []service.Frontend{web(7, 4)}, nil))
		if script := readFile(t, input); strings.Count(script, "\n:") != 1 {
			t.Errorf("an endpoint's change wrote more than one chain:\n%s", script)
		}

		must(t, dataplane.Check(t.Context()))
		must(t, os.Setenv("PATH", ""))
		if err := dataplane.Check(t.Context()); err != nil {
			t.Errorf("with nothing changed, Check ran a program: %v", err)
		}
	})
}

func TestAMissingModuleBlocksOnlyItsServices(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		n.wrapRestore(t, `if grep -q -e '-m recent' "$input"; then echo "Couldn't load match" >&2; exit 2; fi`)
		plain, sticky := web(1, 3), web(2, 3)
		plain.Service = "shop/\" -j DROP\n-F"
		sticky.Affinity = time.Hour
		dataplane := n.open(dataplanetest.Settings())
		refused, _ := errors.AsType[service.Refused](dataplane.Replace(t.Context(), []service.Frontend{plain, sticky}))
		if len(refused) != 1 || !strings.Contains(refused.Error(), "xt_recent") || refused[sticky.Address] == nil {
			t.Fatalf("got %v, want the Service with affinity refused for xt_recent", refused)
		}
		listings, err := dataplane.List(t.Context())
		must(t, err)
		if len(listings) != 1 || listings[0].Address != plain.Address || listings[0].Service != "shop/__-j_DROP_-F" {
			t.Errorf("the kernel has %v, want the other Service, with its name as text", listings)
		}
	})
}

func TestABusyLockIsNotTakenForAMissingModule(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		// Each line in this file fails one run.
		failures := n.wrapRestore(t, `if [ -s "$input.fail" ]; then sed -i 1d "$input.fail"; echo "the lock is held" >&2; exit 4; fi`) + ".fail"
		sticky := web(1, 3)
		sticky.Affinity = time.Hour
		dataplane := n.open(dataplanetest.Settings())
		must(t, os.WriteFile(failures, []byte("1\n"), 0o600))
		must(t, dataplane.Replace(t.Context(), []service.Frontend{sticky}))

		must(t, os.WriteFile(failures, []byte("1\n2\n"), 0o600))
		err := dataplane.Replace(t.Context(), []service.Frontend{sticky})
		if _, refused := errors.AsType[service.Refused](err); err == nil || refused {
			t.Errorf("got %v, want a failure that the caller retries", err)
		}
		if rules := n.dump(t); !strings.Contains(rules, "--to-destination") {
			t.Errorf("the Service lost its rules:\n%s", rules)
		}
	})
}

// breakProgram makes one of a family's programs fail until repair is called.
func (n node) breakProgram(t *testing.T, family ipfamily.Family, suffix string) (repair func()) {
	if _, err := xtables.Probe(t.Context(), ipfamily.IPv6); err != nil {
		t.Skip(err)
	}
	name := map[ipfamily.Family]string{ipfamily.IPv4: "iptables", ipfamily.IPv6: "ip6tables"}[family]
	broken := filepath.Join(t.TempDir(), name+suffix)
	must(t, os.WriteFile(broken, []byte("#!/bin/sh\nexit 1\n"), 0o755))
	must(t, os.Setenv("PATH", filepath.Dir(broken)+":"+os.Getenv("PATH")))
	return func() { must(t, os.Remove(broken)) }
}

// inBoth returns a frontend in each of two families, with one backend.
func inBoth(families [2]ipfamily.Family, backend byte) (all []service.Frontend) {
	for _, family := range families {
		all = append(all, service.Frontend{
			Address:  service.Address{IP: dataplanetest.IP(family, dataplanetest.ServiceSubnet, 1), Port: 80, Protocol: service.TCP},
			Backends: []service.Backend{{IP: dataplanetest.IP(family, dataplanetest.PodSubnet, backend), Port: 80}},
		})
	}
	return all
}

func (n node) mustLeadTo(t *testing.T, frontends ...service.Frontend) {
	t.Helper()
	rules := n.dump(t)
	for _, f := range frontends {
		if !strings.Contains(rules, "--to-destination "+f.Backends[0].AddrPort().String()) {
			t.Errorf("no rule leads to %s:\n%s", f.Backends[0].AddrPort(), rules)
		}
	}
}

func TestTheSecondaryFamilyFailsAndRecoversByItself(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		for suffix, settings := range map[string]service.Settings{"": {MasqueradeMark: 1}, "-restore": {MasqueradeMark: 1, IPv6First: true}} {
			families, dataplane := settings.Families(), n.open(settings)
			before, after := inBoth(families, 3), inBoth(families, 4)
			secondAlone := func(err error) {
				t.Helper()
				refused, _ := errors.AsType[service.Refused](err)
				if outage, _ := errors.AsType[service.Outage](refused[before[1].Address]); len(refused) != 1 || outage.Family != families[1] {
					t.Fatalf("got %v, want only %s refused", err, families[1])
				}
			}
			repair := n.breakProgram(t, families[1], suffix)
			secondAlone(dataplane.Replace(t.Context(), before))
			if _, ok := errors.AsType[service.Outage](dataplane.Check(t.Context())); !ok {
				t.Error("Check did not try again, and report the outage")
			}
			secondAlone(dataplane.Replace(t.Context(), before))
			secondAlone(dataplane.Update(t.Context(), after, nil))
			repair()
			n.mustLeadTo(t, after[0])
			if err := dataplane.Check(t.Context()); err == nil || !strings.Contains(err.Error(), "can be written now") {
				t.Errorf("got %v, want a call for Replace", err)
			}
			n.mustLeadTo(t, after...)
		}
	})
}

func TestAPrimaryFamilyFailureIsAnErrorButDoesNotBlockTheSecondary(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		dataplane, all := n.open(dataplanetest.Settings()), inBoth(service.Settings{}.Families(), 3)
		repair := n.breakProgram(t, ipfamily.IPv4, "")
		err := dataplane.Replace(t.Context(), all)
		if _, refused := errors.AsType[service.Refused](err); err == nil || refused {
			t.Errorf("got %v, want a failure that the caller retries", err)
		}
		repair()
		n.mustLeadTo(t, all[1])

		repair = n.breakProgram(t, ipfamily.IPv4, "")
		if dataplane.Cleanup(t.Context()) == nil {
			t.Error("Cleanup did not report the failure")
		}
		if repair(); n.dump(t) != "" {
			t.Errorf("Cleanup left:\n%s", n.dump(t))
		}
	})
}
