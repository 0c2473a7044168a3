package services

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

func TestFullConntrackTableCausesNoSpikeAndNoStall(t *testing.T) {
	// Loading the table whole takes some hundred bytes for each entry.
	const allowedGrowth = 40 << 20
	f, node := begin(t), modeNodes()[1] // all modes share the code that cleans the table
	backends := f.startBackends(node, node)
	changing, other := f.expose(backends[0]), f.expose(backends[0])
	f.awaitServed(other, node, backends[0])
	load := f.startLoad(changing, []*lab.Node{node}, traffic.UDP)
	f.eventually("replies from the first backend", load.reaches(backends[0]))

	// The limit is the whole machine's, so it stays as it is. A tenth is left for real traffic.
	limit := f.conntrack(node, "max")
	total := min(500_000, limit*9/10)
	bystanders, stale := total/3, total-total/3
	f.on(node, "conntrack", "-F")
	f.Cleanup(func() { f.on(node, "conntrack", "-F") })
	f.addFlows(node, bystanders, "198.51.100.1", "198.51.100.1")

	// A busy machine may hold the other change up until the cleaning is over. A stall does so every time.
	for round := range 3 {
		from, to := backends[round%2], backends[(round+1)%2]
		f.addFlows(node, stale, changing.clusterIP, from.Status.PodIP)
		filled, deleted := f.conntrack(node, "count"), f.deletedFlows(node)
		f.Must(labtest.Want(filled >= total, "the table has %d entries, want %d", filled, total))
		f.resetPeak(node)
		resident := f.memory(node, "VmRSS")

		f.point(changing, to)
		f.eventually("the cleaning to begin", func() error {
			now := f.conntrack(node, "count")
			return labtest.Want(now < filled-stale/50, "%d of %d entries are left", now, filled)
		})
		f.point(other, to)
		took := f.within(waitTimeout, "the other Service's change", func() error {
			name, err := traffic.Ask(f.Ctx, cluster.Hub.Dial, other.outside(node))
			return labtest.Want(name == to.Name, "%q answered; error: %v", name, err)
		})
		meanwhile := f.deletedFlows(node) < deleted+stale // counted when a pass ends

		f.eventually("the stale flows to go", func() error {
			now := f.deletedFlows(node) - deleted
			return labtest.Want(now >= stale, "%d of %d have", now, stale)
		})
		f.eventually("replies from the new backend", load.reaches(to))
		left, growth := f.conntrack(node, "count"), f.memory(node, "VmHWM")-resident
		f.Logf("%d entries (nf_conntrack_max is %d), %d of them stale: memory grew by %d KiB, and another change took %v",
			filled, limit, stale, growth>>10, took)
		f.Must(labtest.Want(left >= bystanders, "%d entries are left, but %d had nothing to do with the Service", left, bystanders))
		f.Must(labtest.Want(growth <= allowedGrowth, "resident memory grew by %d MiB", growth>>20))
		if meanwhile {
			return
		}
	}
	f.Error("another Service's change was never served while the table was being cleaned")
}

// addFlows puts UDP entries in a node's own table, as if replier had answered what was sent to
// destination. No packet is sent.
func (f *fixture) addFlows(node *lab.Node, count int, destination, replier string) {
	f.Helper()
	f.Must(node.InNetwork(func() error {
		handle, err := netlink.NewHandle(unix.NETLINK_NETFILTER)
		if err != nil {
			return err
		}
		defer handle.Close()
		to, from := net.ParseIP(destination).To4(), net.ParseIP(replier).To4()
		for i := range count {
			client, port := net.IP{198, 18, byte(i >> 8), byte(i)}, uint16(1024+i>>16)
			if err := handle.ConntrackCreate(netlink.ConntrackTable, unix.AF_INET, &netlink.ConntrackFlow{
				FamilyType: unix.AF_INET, TimeOut: 600,
				Forward: netlink.IPTuple{Protocol: unix.IPPROTO_UDP, SrcIP: client, SrcPort: port, DstIP: to, DstPort: servicePort},
				Reverse: netlink.IPTuple{Protocol: unix.IPPROTO_UDP, SrcIP: from, SrcPort: podPort, DstIP: client, DstPort: port},
			}); err != nil {
				return fmt.Errorf("add conntrack entry %d of %d: %w", i+1, count, err)
			}
		}
		return nil
	}))
}

// conntrack reads one of the node's nf_conntrack settings.
func (f *fixture) conntrack(node *lab.Node, name string) (value int) {
	f.Helper()
	f.Must(node.InNetwork(func() error {
		text, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_" + name)
		if err == nil {
			value, err = strconv.Atoi(strings.TrimSpace(string(text)))
		}
		return err
	}))
	return value
}

// deletedFlows reads a counter that the first pass over the table creates.
func (f *fixture) deletedFlows(node *lab.Node) int {
	f.Helper()
	metrics, err := fetch(&node.Host, "http://127.0.0.1:10249/metrics", http.StatusOK)
	f.Must(err)
	return f.number(metrics, `kubeproxy_conntrack_reconciler_deleted_entries_total\{ip_family="IPv4"\}`)
}

// number returns the value on the line that starts with label.
func (f *fixture) number(text, label string) int {
	f.Helper()
	match := regexp.MustCompile(`(?m)^` + label + `\s+(\S+)`).FindStringSubmatch(text)
	f.Must(labtest.Want(match != nil, "no line starts with %s", label))
	value, err := strconv.ParseFloat(match[1], 64)
	f.Must(err)
	return int(value)
}

func (f *fixture) procFile(node *lab.Node, name string) string {
	f.Helper()
	pid, running := node.PID("keelson")
	f.Must(labtest.Want(running, "Keelson has exited on %s", node.Name))
	return fmt.Sprintf("/proc/%d/%s", pid, name)
}

// memory returns a field of Keelson's /proc status, in bytes.
func (f *fixture) memory(node *lab.Node, field string) int {
	f.Helper()
	status, err := os.ReadFile(f.procFile(node, "status"))
	f.Must(err)
	return f.number(string(status), field+":") << 10
}

// resetPeak makes VmHWM start again from the present resident size.
func (f *fixture) resetPeak(node *lab.Node) {
	f.Helper()
	f.Must(os.WriteFile(f.procFile(node, "clear_refs"), []byte("5"), 0))
}
