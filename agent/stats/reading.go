package stats

import (
	"context"
	"errors"
	"sync"
	"time"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/cgroup"
	"keelson/internal/kernelfile"
)

const (
	// runtimePatience is how long a request waits for what only the runtime can tell.
	runtimePatience = 2 * time.Second
	// shareFor is how long one look at a pod's CPU time and memory serves all scrapes.
	shareFor = 2 * time.Second
	// settleTime outlasts what follows a task's last run, such as its reaping and the end of its quota's period.
	settleTime = 2 * time.Second
)

// A need is what a caller wants of a reading.
type need struct {
	detail cgroup.Detail
	maxAge time.Duration
}

var errNoCgroup = errors.New("there is no cgroup")

// A reading is one look at a place. It is blank if there was nothing to read.
type reading struct {
	cgroup.Usage
	bounds    cgroup.Bounds
	detail    cgroup.Detail
	nanoCores uint64
	// The CPU time and the memory have been as they are since stillSince. While that lasts, so do the details in held.
	stillSince time.Time
	held       cgroup.Detail
}

// blank also holds for a cgroup that nothing has run in, as gVisor leaves them.
// metrics-server drops a whole pod if it is told of a container that uses nothing.
func (r *reading) blank() bool { return r.CPU == 0 || r.WorkingSet() == 0 }

// read looks at a place. Opening files is most of a scrape's cost, so it opens none whose figures cannot have changed.
func (m *machine) read(r *kernelfile.Reader, p *place, n need) (read reading, err error) {
	if p.path == "" {
		return reading{}, errNoCgroup
	}
	if last := p.last.Load(); last != nil {
		read = *last
	} else {
		read.bounds = m.Bounds(r, p.path)
	}
	if time.Since(read.Time) >= n.maxAge {
		cpu, memory := read.CPU, read.Memory
		if err := m.Read(r, p.path, &read.Usage); err != nil {
			return reading{}, err
		}
		read.nanoCores = p.rate.nanoCores(mark{read.Time, read.CPU})
		if read.blank() || read.CPU != cpu || read.Memory != memory {
			read.stillSince, read.held = read.Time, 0
		}
	}
	if read.detail = n.detail; read.bounds.Quota == 0 {
		read.detail &^= cgroup.Throttling
	}
	m.ReadDetails(r, p.path, read.detail&^read.held, &read.Usage)
	if read.Time.Sub(read.stillSince) >= settleTime {
		read.held |= read.detail & m.SelfMade()
	}
	if p.ofPod {
		p.last.Store(new(read))
	}
	return read, nil
}

// A podReading is one look at a pod. Its containers are in the order of its places.
type podReading struct {
	places     *podPlaces
	whole      reading
	containers []reading
}

// readPod ignores errors: a cgroup goes when its container ends, which the pod's status shows only later.
func (m *machine) readPod(r *kernelfile.Reader, pod *podPlaces, n need) *podReading {
	read := &podReading{places: pod, containers: make([]reading, len(pod.containers))}
	read.whole, _ = m.read(r, pod.place, need{n.detail &^ cgroup.Processes, n.maxAge})
	for i, c := range pod.containers {
		read.containers[i], _ = m.read(r, c.place, n)
	}
	return read
}

// readPods reads the running pods, and asks the runtime for each container that
// has no cgroup on the node, such as one in a virtual machine.
func (s *Stats) readPods(ctx context.Context, m *machine, r *kernelfile.Reader, n need) []*podReading {
	ctx, cancel := context.WithTimeout(ctx, runtimePatience)
	defer cancel()
	var asking sync.WaitGroup
	defer asking.Wait()
	var all []*podReading
	for _, pod := range s.runningPods(m) {
		read := m.readPod(r, pod, n)
		all = append(all, read)
		for i, c := range pod.containers {
			if read.containers[i].blank() {
				asking.Go(func() { read.containers[i] = s.askRuntime(ctx, c) })
			}
		}
	}
	return all
}

func (s *Stats) askRuntime(ctx context.Context, c containerPlace) (read reading) {
	reply, err := s.options.Runtime.ContainerStats(ctx, &rt.ContainerStatsRequest{ContainerId: c.id})
	if err != nil {
		return read
	}
	cpu, memory := reply.GetStats().GetCpu(), reply.GetStats().GetMemory()
	working := memory.GetWorkingSetBytes().GetValue()
	read.Usage = cgroup.Usage{
		Time: time.Unix(0, cpu.GetTimestamp()), CPU: time.Duration(cpu.GetUsageCoreNanoSeconds().GetValue()),
		Memory: max(working, memory.GetUsageBytes().GetValue()), RSS: memory.GetRssBytes().GetValue(),
		Faults: memory.GetPageFaults().GetValue(), MajorFaults: memory.GetMajorPageFaults().GetValue(),
		Swap: reply.GetStats().GetSwap().GetSwapUsageBytes().GetValue(),
	}
	read.InactiveFile = read.Memory - working
	if available := memory.GetAvailableBytes().GetValue(); available > 0 {
		read.bounds.Memory = working + available
	}
	if !read.blank() {
		read.nanoCores = c.rate.nanoCores(mark{read.Time, read.CPU})
	}
	return read
}

// total returns the pod's own reading, or else the sum of its containers'.
func (p *podReading) total() reading {
	if !p.whole.blank() {
		return p.whole
	}
	var sum reading
	for _, c := range p.containers {
		if !c.blank() {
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
