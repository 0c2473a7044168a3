package stats

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"strconv"
	"unicode/utf8"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/kernelfile"
)

// The columns of /proc/net/dev. Each direction starts with the same four.
const (
	received, transmitted                 = 0, 8
	inBytes, inPackets, inErrors, inDrops = 0, 1, 2, 3
)

type netInterface struct {
	name    string
	columns [12]uint64
}

// interfaces returns the interfaces in a process's network namespace, except those that stock leaves out.
func (s *Stats) interfaces(r *kernelfile.Reader, process string) (all []netInterface) {
	_ = r.Enter(s.proc) // If it fails, there are no lines.
	for line := range bytes.Lines(r.Text(process + "/net/dev")) {
		name, counters, found := bytes.Cut(line, []byte{':'})
		name = bytes.TrimSpace(name)
		if !found || slices.ContainsFunc([]string{"lo", "veth", "docker", "nerdctl"}, func(prefix string) bool { return bytes.HasPrefix(name, []byte(prefix)) }) {
			continue
		}
		// A pod may name its interfaces, and one label that is not UTF-8 spoils a whole scrape.
		if utf8.Valid(name) {
			iface := netInterface{name: string(name)}
			kernelfile.Numbers(counters, iface.columns[:])
			all = append(all, iface)
		}
	}
	return all
}

// podInterfaces returns a pod's interfaces, through any of its processes: CRI-O may run none for the sandbox.
func (s *Stats) podInterfaces(ctx context.Context, r *kernelfile.Reader, sandbox *sample, pod *podSample) []netInterface {
	pid := sandbox.PID
	for i := range pod.containers {
		pid = cmp.Or(pid, pod.containers[i].PID)
	}
	if pid == 0 { // any PID that the runtime once gave may be another process's by now
		return nil
	}
	if found := s.interfaces(r, strconv.FormatUint(pid, 10)); found != nil {
		return found
	}
	// The first process under gVisor is its file server, which has an empty network namespace.
	if info := s.sandboxInfo(ctx, pod.cgroups); info != nil && info.PID != 0 {
		return s.interfaces(r, strconv.FormatUint(info.PID, 10))
	}
	for _, c := range pod.cgroups.containers {
		if info, _ := s.runtimeInfo(ctx, pod.cgroups.files, c.id); info.PID != 0 { // the next request asks again
			return s.interfaces(r, strconv.FormatUint(info.PID, 10))
		}
	}
	return nil
}

func networkSummary(interfaces []netInterface) *statsapi.NetworkStats {
	if len(interfaces) == 0 {
		return nil
	}
	stats := &statsapi.NetworkStats{Time: metav1.Now()}
	for i := range interfaces {
		c := &interfaces[i].columns
		one := statsapi.InterfaceStats{
			Name: interfaces[i].name, RxBytes: &c[received+inBytes], RxErrors: &c[received+inErrors],
			TxBytes: &c[transmitted+inBytes], TxErrors: &c[transmitted+inErrors],
		}
		if stats.Interfaces = append(stats.Interfaces, one); one.Name == "eth0" {
			stats.InterfaceStats = one
		}
	}
	return stats
}
