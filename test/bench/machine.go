package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/bench/cpu"
	"keelson/test/bench/proc"
	"keelson/test/harness/lab"
)

func procHas(pid int, file, text string) bool {
	content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file)) // a process that has gone has nothing
	return strings.Contains(string(content), text)
}

func processes(wanted func(pid int) bool) (pids []int) {
	entries, _ := os.ReadDir("/proc") // the callers count what was found
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && wanted(pid) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func (c *candidate) agentProcesses() ([]int, error) {
	pids, expected := c.node.PIDs(), 1
	if c.agent.Kind == lab.Stock {
		expected = 2
	}
	if len(pids) != expected {
		return nil, fmt.Errorf("%d of its %d processes run", len(pids), expected)
	}
	return pids, nil
}

// readMemory adds a sample of the resident memory of all the agent's processes.
func (c *candidate) readMemory(into figure) error {
	pids, err := c.agentProcesses()
	var total float64
	for _, pid := range pids {
		mib, readErr := proc.MiB(fmt.Sprintf("/proc/%d/status", pid), "VmRSS")
		total, err = total+mib, cmp.Or(err, readErr)
	}
	c.figures.add(into, total)
	return err
}

// A meter counts the CPU time of processes, with that of the programs that they have run and waited for.
type meter struct {
	pids  []int
	since time.Time
	base  time.Duration
}

func (c *candidate) meterAgent() (meter, error) {
	pids, err := c.agentProcesses()
	m := meter{pids: pids}
	err = cmp.Or(err, m.reset())
	return m, err
}

// meterRuntime covers the node's containerd and its shims.
func (c *candidate) meterRuntime() (meter, error) {
	spaceOf := func(pid int) string {
		space, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", pid)) // a process that has gone has none
		return space
	}
	daemon, _ := c.node.PID("containerd")
	m := meter{pids: processes(func(pid int) bool { return procHas(pid, "comm", "containerd") && spaceOf(pid) == spaceOf(daemon) })}
	if !slices.Contains(m.pids, daemon) || len(m.pids) <= c.pods {
		return m, fmt.Errorf("found %d processes of the runtime, want containerd and %d shims", len(m.pids), c.pods)
	}
	err := m.reset()
	return m, err
}

func (m *meter) reset() (err error) {
	m.since = time.Now()
	m.base, err = cpu.Time(m.pids...)
	return err
}

func (m *meter) read() (used time.Duration, millicores float64, err error) {
	total, err := cpu.Time(m.pids...)
	used = total - m.base
	return used, 1000 * used.Seconds() / time.Since(m.since).Seconds(), err
}

// setting describes the hardware and the software that the figures belong to.
func (c *candidate) setting(ctx context.Context) (string, error) {
	model, modelErr := proc.Field("/proc/cpuinfo", "model name")
	memory, memoryErr := proc.MiB("/proc/meminfo", "MemTotal")
	kernel, kernelErr := os.ReadFile("/proc/sys/kernel/osrelease")
	version, err := c.runtime.Version(ctx, &rt.VersionRequest{})
	return fmt.Sprintf("Machine: %d cores of %s, %.1f GiB, Linux %s, shared with a %s control plane.\n"+
		"%s %s, iptables mode, %d API requests a second, %d rounds, %d pods on the full node.",
		runtime.NumCPU(), cmp.Or(model, runtime.GOARCH), memory/1024, strings.TrimSpace(string(kernel)), c.version,
		version.GetRuntimeName(), version.GetRuntimeVersion(), c.qps, c.rounds, c.pods), cmp.Or(modelErr, memoryErr, kernelErr, err)
}
