package stats

import (
	"context"
	"sync"
	"time"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/cgroup"
	"keelson/internal/kernelfile"
)

const (
	// runtimeTimeout is how long a request waits for values that only the runtime has.
	runtimeTimeout = 2 * time.Second
	// scrapeMaxAge is how long scrapes reuse a sample of a pod's CPU time and memory.
	scrapeMaxAge = 2 * time.Second
	// settleTime is how long a cgroup must be idle before its metrics are taken as stable. It
	// outlasts what follows a task's last run, such as its reaping and the end of its CFS period.
	settleTime = 2 * time.Second
)

// readOptions say which optional metrics a sample must have, and how old a cached one may be.
type readOptions struct {
	metrics cgroup.MetricSet
	maxAge  time.Duration
}

// A sample is the usage and the limits of a cgroup at one time.
type sample struct {
	cgroup.Usage
	limits    cgroup.Limits
	metrics   cgroup.MetricSet
	nanoCores uint64
	// CPU time and memory have not changed since idleSince. Until they do, the metrics in stable are not read again.
	idleSince time.Time
	stable    cgroup.MetricSet
}

// empty reports whether there is no usage to report. That includes a cgroup that nothing has run
// in, as with gVisor. metrics-server drops a whole pod if one of its containers reports zero.
func (s *sample) empty() bool { return s.CPU == 0 || s.WorkingSet() == 0 }

// read samples a cgroup. Opening files is most of a scrape's cost, so it skips those that cannot have changed.
func (n *nodeCgroups) read(r *kernelfile.Reader, info *cgroupInfo, options readOptions) (usage sample, err error) {
	if info.path == "" {
		return sample{}, nil
	}
	if last := info.last.Load(); last != nil {
		usage = *last
	} else {
		usage.limits = n.ReadLimits(r, info.path)
	}
	if time.Since(usage.Time) >= options.maxAge {
		cpu, memory := usage.CPU, usage.Memory
		if err := n.Read(r, info.path, &usage.Usage); err != nil {
			return sample{}, err
		}
		usage.nanoCores = info.rate.nanoCores(cpuSample{usage.Time, usage.CPU})
		if usage.empty() || usage.CPU != cpu || usage.Memory != memory {
			usage.idleSince, usage.stable = usage.Time, 0
		}
	}
	if usage.metrics = options.metrics; usage.limits.Quota == 0 {
		usage.metrics &^= cgroup.Throttling
	}
	n.ReadMetrics(r, info.path, usage.metrics&^usage.stable, &usage.Usage)
	if usage.Time.Sub(usage.idleSince) >= settleTime {
		usage.stable |= usage.metrics & n.StableWhenIdle()
	}
	if info.ofPod {
		info.last.Store(new(usage))
	}
	return usage, nil
}

// A podSample is a sample of a pod's cgroup, and of its containers' in the order of cgroups.containers.
type podSample struct {
	cgroups    *podCgroups
	pod        sample
	containers []sample
}

// readPod ignores errors: a cgroup is removed when its container exits, before the pod's status shows that.
func (n *nodeCgroups) readPod(r *kernelfile.Reader, pod *podCgroups, options readOptions) *podSample {
	usage := &podSample{cgroups: pod, containers: make([]sample, len(pod.containers))}
	usage.pod, _ = n.read(r, pod.cgroupInfo, readOptions{options.metrics &^ cgroup.Processes, options.maxAge})
	for i, c := range pod.containers {
		usage.containers[i], _ = n.read(r, c.cgroupInfo, options)
	}
	return usage
}

// readPods reads the running pods, and asks the runtime for each container that
// has no cgroup on the node, such as one in a virtual machine.
func (s *Stats) readPods(ctx context.Context, n *nodeCgroups, r *kernelfile.Reader, options readOptions) []*podSample {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	var calls sync.WaitGroup
	defer calls.Wait()
	var all []*podSample
	for _, pod := range s.runningPods(n) {
		usage := n.readPod(r, pod, options)
		all = append(all, usage)
		for i, c := range pod.containers {
			if usage.containers[i].empty() {
				calls.Go(func() { usage.containers[i] = s.sampleFromRuntime(ctx, c) })
			}
		}
	}
	return all
}

func (s *Stats) sampleFromRuntime(ctx context.Context, c containerCgroup) (usage sample) {
	reply, err := s.options.Runtime.ContainerStats(ctx, &rt.ContainerStatsRequest{ContainerId: c.id})
	if err != nil {
		return usage
	}
	cpu, memory := reply.GetStats().GetCpu(), reply.GetStats().GetMemory()
	working := memory.GetWorkingSetBytes().GetValue()
	usage.Usage = cgroup.Usage{
		Time: time.Unix(0, cpu.GetTimestamp()), CPU: time.Duration(cpu.GetUsageCoreNanoSeconds().GetValue()),
		Memory: max(working, memory.GetUsageBytes().GetValue()), RSS: memory.GetRssBytes().GetValue(),
		Faults: memory.GetPageFaults().GetValue(), MajorFaults: memory.GetMajorPageFaults().GetValue(),
		Swap: reply.GetStats().GetSwap().GetSwapUsageBytes().GetValue(),
	}
	usage.InactiveFile = usage.Memory - working
	if available := memory.GetAvailableBytes().GetValue(); available > 0 {
		usage.limits.Memory = working + available
	}
	if !usage.empty() {
		usage.nanoCores = c.rate.nanoCores(cpuSample{usage.Time, usage.CPU})
	}
	return usage
}

// total returns the sample of the pod's cgroup or, if that is empty, the sum of its containers'.
func (p *podSample) total() sample {
	if !p.pod.empty() {
		return p.pod
	}
	var sum sample
	for _, c := range p.containers {
		if !c.empty() {
			sum.Time = c.Time
			sum.CPU += c.CPU
			sum.nanoCores += c.nanoCores
			sum.Memory += c.Memory
			sum.InactiveFile += min(c.InactiveFile, c.Memory)
			sum.RSS += c.RSS
			sum.Swap += c.Swap
			sum.Faults += c.Faults
			sum.MajorFaults += c.MajorFaults
		}
	}
	return sum
}
