package node

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/test/harness/labtest"
)

// summary returns what /stats/summary has for the node, a pod, and its container app.
func (f *fixture) summary(of *v1.Pod) (node stats.NodeStats, pod stats.PodStats, app stats.ContainerStats, err error) {
	page, err := vm.Get(f.Ctx, "/stats/summary")
	if err != nil {
		return node, pod, app, err
	}
	var summary stats.Summary
	f.Must(json.Unmarshal(page, &summary))
	for _, pod := range summary.Pods {
		if pod.PodRef.UID == string(of.UID) && len(pod.Containers) == 1 {
			return summary.Node, pod, pod.Containers[0], nil
		}
	}
	return node, pod, app, fmt.Errorf("the summary lacks pod %s or its container: %s", of.Name, page)
}

// value returns NaN for a figure that is missing, which fails every comparison.
func value(figure *uint64) float64 {
	if figure == nil {
		return math.NaN()
	}
	return float64(*figure)
}

// sample returns the value of the first series of a page that has this name and these labels, or NaN.
func sample(page []byte, name string, labels ...string) float64 {
	for line := range strings.Lines(string(page)) {
		series, rest, _ := strings.Cut(line, " ")
		if end := strings.LastIndexByte(line, '}'); end >= 0 {
			series, rest = line[:end], line[end+1:]
		}
		found, have, _ := strings.Cut(series, "{")
		if found == name && !slices.ContainsFunc(labels, func(l string) bool { return !slices.Contains(strings.Split(have, ","), l) }) {
			if n, err := strconv.ParseFloat(strings.Fields(rest)[0], 64); err == nil {
				return n
			}
		}
	}
	return math.NaN()
}

func near(what string, got float64, want int64) error {
	return labtest.Want(math.Abs(got-float64(want)) <= float64(want)/10, "%s is %.0f, want %d within 10%%", what, got, want)
}

// between checks a counter against the kernel's, as read before and after it. The 1 is for rounding.
func between(what string, got float64, before, after int64) error {
	return labtest.Want(before > 0 && got >= float64(before-1) && got <= float64(after+1), "%s is %.0f, want %d to %d and not 0", what, got, before, after)
}

// counters are a cgroup's, in microseconds but for the periods.
type counters struct{ cpu, waited, throttledPeriods int64 }

func (f *fixture) counters(dir string) counters {
	f.Helper()
	return counters{f.number(dir+"/cpu.stat", "usage_usec"), f.number(dir+"/cpu.pressure", "total"), f.number(dir+"/cpu.stat", "nr_throttled")}
}

func (f *fixture) workingSet(dir string) int64 {
	f.Helper()
	return f.number(dir+"/memory.current", "") - f.number(dir+"/memory.stat", "inactive_file")
}

// nodeWorkingSet is as cAdvisor has it for the root of cgroup v2, which has no memory.current.
func (f *fixture) nodeWorkingSet() int64 {
	f.Helper()
	const stat = "/sys/fs/cgroup/memory.stat"
	return f.number(stat, "anon") + f.number(stat, "file") - f.number(stat, "inactive_file")
}

func (f *fixture) checkCgroup(what, dir string, before counters, cpu *stats.CPUStats, memory *stats.MemoryStats, io *stats.IOStats) error {
	if cpu == nil || cpu.PSI == nil || memory == nil || memory.PSI == nil || io == nil || io.PSI == nil {
		return fmt.Errorf("the %s lacks figures or PSI: CPU %+v, memory %+v, I/O %+v", what, cpu, memory, io)
	}
	after := f.counters(dir)
	return errors.Join(
		between(what+"'s CPU time", value(cpu.UsageCoreNanoSeconds)/1e3, before.cpu, after.cpu),
		between(what+"'s CPU pressure", float64(cpu.PSI.Some.Total), before.waited, after.waited),
		labtest.Want(value(cpu.UsageNanoCores) > 0.1e9 && value(cpu.UsageNanoCores) < 0.5e9, "the %s uses %.0f nanocores, under a limit of 300m", what, value(cpu.UsageNanoCores)),
		near(what+"'s working set", value(memory.WorkingSetBytes), f.workingSet(dir)),
		near(what+"'s RSS", value(memory.RSSBytes), f.number(dir+"/memory.stat", "anon")),
		near(what+"'s available memory", value(memory.AvailableBytes), 192*mebibyte-f.workingSet(dir)))
}

func TestMetricsAgreeWithTheCgroupFiles(t *testing.T) {
	f := begin(t)
	// Its CPU limit throttles it, which is pressure too.
	const script = "trap 'exit 0' TERM; workload hold 48 & while :; do :; done"
	pod := f.start(newPod("busy", script, burstable(amounts("100m", "64Mi"), amounts("300m", "192Mi"))))[0]
	f.awaitOutput(pod, "holding")
	podBefore, appBefore, nodeBefore := f.counters(slice(pod)), f.counters(scope(pod)), f.number("/sys/fs/cgroup/cpu.stat", "usage_usec")
	ofPod := []string{`pod="busy"`, `namespace="` + f.NS + `"`}
	ofApp := append([]string{`container="app"`}, ofPod...)
	nodeCPU := func(what string, got float64) error {
		return between(what, got, nodeBefore, f.number("/sys/fs/cgroup/cpu.stat", "usage_usec"))
	}

	f.eventually("/stats/summary to agree", func() error {
		node, whole, app, err := f.summary(pod)
		if err != nil {
			return err
		} else if node.CPU == nil || node.CPU.PSI == nil || node.Memory == nil || node.Memory.PSI == nil {
			return fmt.Errorf("the node lacks figures or PSI: CPU %+v, memory %+v", node.CPU, node.Memory)
		}
		return errors.Join(
			f.checkCgroup("pod", slice(pod), podBefore, whole.CPU, whole.Memory, whole.IO),
			f.checkCgroup("container", scope(pod), appBefore, app.CPU, app.Memory, app.IO),
			nodeCPU("the node's CPU time", value(node.CPU.UsageCoreNanoSeconds)/1e3),
			near("the node's working set", value(node.Memory.WorkingSetBytes), f.nodeWorkingSet()),
			near("the node's available memory", value(node.Memory.AvailableBytes), f.number("/proc/meminfo", "MemTotal:")*1024-f.nodeWorkingSet()))
	})

	f.eventually("/metrics/resource to agree", func() error {
		page, err := vm.Get(f.Ctx, "/metrics/resource")
		return errors.Join(err,
			between("container_cpu_usage_seconds_total", sample(page, "container_cpu_usage_seconds_total", ofApp...)*1e6, appBefore.cpu, f.counters(scope(pod)).cpu),
			between("pod_cpu_usage_seconds_total", sample(page, "pod_cpu_usage_seconds_total", ofPod...)*1e6, podBefore.cpu, f.counters(slice(pod)).cpu),
			nodeCPU("node_cpu_usage_seconds_total", sample(page, "node_cpu_usage_seconds_total")*1e6),
			near("container_memory_working_set_bytes", sample(page, "container_memory_working_set_bytes", ofApp...), f.workingSet(scope(pod))),
			near("pod_memory_working_set_bytes", sample(page, "pod_memory_working_set_bytes", ofPod...), f.workingSet(slice(pod))),
			near("node_memory_working_set_bytes", sample(page, "node_memory_working_set_bytes"), f.nodeWorkingSet()))
	})

	f.eventually("/metrics/cadvisor to agree", func() error {
		page, err := vm.Get(f.Ctx, "/metrics/cadvisor")
		id, after := `id="`+strings.TrimPrefix(scope(pod), "/sys/fs/cgroup")+`"`, f.counters(scope(pod))
		get := func(name string) float64 { return sample(page, name, append([]string{id}, ofApp...)...) }
		return errors.Join(err,
			between("container_cpu_usage_seconds_total", get("container_cpu_usage_seconds_total")*1e6, appBefore.cpu, after.cpu),
			between("container_pressure_cpu_waiting_seconds_total", get("container_pressure_cpu_waiting_seconds_total")*1e6, appBefore.waited, after.waited),
			between("container_cpu_cfs_throttled_periods_total", get("container_cpu_cfs_throttled_periods_total"), appBefore.throttledPeriods, after.throttledPeriods),
			near("container_memory_working_set_bytes", get("container_memory_working_set_bytes"), f.workingSet(scope(pod))),
			near("container_memory_rss", get("container_memory_rss"), f.number(scope(pod)+"/memory.stat", "anon")),
			near("container_spec_memory_limit_bytes", get("container_spec_memory_limit_bytes"), 192*mebibyte),
			near("container_spec_cpu_quota", get("container_spec_cpu_quota"), 30000))
	})
}
