package stats

import (
	"bytes"
	"cmp"
	"slices"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/kernelfile"
)

// The columns of /proc/net/dev. Each direction starts with the same four.
const (
	received, transmitted                 = 0, 8
	inBytes, inPackets, inErrors, inDrops = 0, 1, 2, 3
)

// A link is a network interface and its counters.
type link struct {
	name    string
	columns [12]uint64
}

// links returns the interfaces that a process sees, less those that stock leaves out.
func (s *Stats) links(r *kernelfile.Reader, process string) []link {
	if r.Enter(s.proc) != nil {
		return nil
	}
	var all []link
	for line := range bytes.Lines(r.Text(process + "/net/dev")) {
		name, counters, found := bytes.Cut(line, []byte{':'})
		name = bytes.TrimSpace(name)
		if !found || slices.ContainsFunc([]string{"lo", "veth", "docker", "nerdctl"}, func(prefix string) bool { return bytes.HasPrefix(name, []byte(prefix)) }) {
			continue
		}
		// A pod may name its interfaces, and one label that is not UTF-8 spoils a whole scrape.
		l := link{name: string(name)}
		if strings.ToValidUTF8(l.name, "") == l.name {
			kernelfile.Numbers(counters, l.columns[:])
			all = append(all, l)
		}
	}
	return all
}

// podLinks returns a pod's interfaces. CRI-O may run no process for the sandbox, so any of the pod's will do.
func (s *Stats) podLinks(r *kernelfile.Reader, sandbox *reading, pod *podReading) []link {
	pid := sandbox.PID
	for i := range pod.containers {
		pid = cmp.Or(pid, pod.containers[i].PID)
	}
	if pid == 0 {
		return nil
	}
	return s.links(r, strconv.FormatUint(pid, 10))
}

func networkSummary(links []link) *statsapi.NetworkStats {
	if len(links) == 0 {
		return nil
	}
	stats := &statsapi.NetworkStats{Time: metav1.Now()}
	for i := range links {
		c := &links[i].columns
		one := statsapi.InterfaceStats{
			Name: links[i].name, RxBytes: &c[received+inBytes], RxErrors: &c[received+inErrors],
			TxBytes: &c[transmitted+inBytes], TxErrors: &c[transmitted+inErrors],
		}
		if stats.Interfaces = append(stats.Interfaces, one); one.Name == "eth0" {
			stats.InterfaceStats = one
		}
	}
	return stats
}
