package proxy

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/ebpf"
	"keelson/network/proxy/service"
)

// confineHooks puts a cgroup and a BPF file system of the test's own where the
// eBPF mode looks for the node's. The mounts are in the test's namespace.
func confineHooks(t *testing.T) {
	if err := ebpf.Supported(t.Context(), ebpf.Options{}); err != nil {
		t.Skip(err)
	}
	root := "/sys/fs/cgroup"
	if _, err := os.Stat(root + "/cgroup.controllers"); err != nil {
		root += "/unified"
	}
	table, err := os.ReadFile("/proc/self/cgroup")
	must(t, err)
	_, own, _ := strings.Cut("\n"+string(table), "\n0::")
	home := filepath.Join(root, strings.TrimSpace(own))
	cgroup, err := os.MkdirTemp(home, "keelson-test-")
	must(t, err)
	join := func(dir string) { must(t, os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)) }
	join(cgroup)
	must(t, unix.Mount(cgroup, "/sys/fs/cgroup", "", unix.MS_BIND, ""))
	must(t, unix.Mount("bpf", "/sys/fs/bpf", "bpf", 0, ""))
	t.Cleanup(func() {
		must(t, unix.Unmount("/sys/fs/cgroup", 0))
		join(home)
		must(t, os.Remove(cgroup))
	})
}

func TestAChangeOfModeFailsNoRequestAndLeavesNothing(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	dataplanetest.Run(t, "", "iptables", "--version")
	confineHooks(t)
	n := dataplanetest.NewNetwork(t)
	var all []service.Frontend
	var addresses []service.Address
	for _, family := range n.Families {
		for kind, ip := range map[service.Kind]netip.Addr{service.ClusterIP: dataplanetest.IP(family, dataplanetest.ServiceSubnet, 1), service.NodePort: family.Any()} {
			address := service.Address{IP: ip, Port: 30080, Protocol: service.TCP}
			all = append(all, service.Frontend{Address: address, Kind: kind, Service: "shop/web", Backends: []service.Backend{n.A.Backend(family)}})
			addresses = append(addresses, address)
		}
	}
	var held []net.Conn
	start := func(name, listedAs string) {
		m, err := chooseMode(t.Context(), name)
		must(t, err)
		dataplane := m.open(dataplanetest.Settings())
		must(t, dataplane.Replace(t.Context(), all))
		must(t, removeLeftovers(t.Context(), m))
		must(t, dataplane.Check(t.Context()))
		out := listRules(t)
		if strings.Count(out, "shop/web") != len(all) || strings.Count(out, " "+listedAs+" ") != len(all) {
			t.Errorf("in mode %s, the kernel has\n%s", name, out)
		}
		for _, address := range addresses {
			conn, err := n.Client.Dial(address, dataplanetest.Timeout)
			must(t, err)
			held = append(held, conn)
		}
		for _, conn := range held {
			if _, err := dataplanetest.Exchange(conn, dataplanetest.Timeout); err != nil {
				t.Fatalf("in mode %s, an older connection failed: %v", name, err)
			}
		}
	}
	start("iptables", "iptables")
	n.Client.ReachesDuring(t, addresses, func() {
		for _, name := range []string{"nftables", "ebpf", "iptables", "ebpf", "auto", "ebpf-host", "nftables", "iptables", "ebpf"} {
			start(name, strings.NewReplacer("auto", "nftables", "-host", "").Replace(name))
		}
	})
	must(t, RemoveRules(t.Context()))
	for _, address := range addresses {
		n.Client.IsNotServed(t, address)
	}
	if left, _ := filepath.Glob("/sys/fs/bpf/keelson*"); len(left) > 0 {
		t.Errorf("cleanup left %v", left)
	}
}
