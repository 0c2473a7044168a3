package cgroup

import (
	"maps"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresource "k8s.io/component-helpers/resource"

	"keelson/internal/podspec"
)

// ResourcePIDs is the resource name of the process limit in Options.Limit.
const ResourcePIDs v1.ResourceName = "pid"

// The kernel's limits on CPU shares and CFS quota.
const (
	minShares = 2
	maxShares = 1 << 18
	minQuota  = 1000 // microseconds
)

const (
	unlimited = -1
	// unprotected stands for a memory.min or memory.low of 0.
	unprotected   = -2
	defaultPeriod = 100 * time.Millisecond
)

// A resourceConfig is the desired settings of one cgroup. A zero field leaves that setting as it is.
type resourceConfig struct {
	shares        int64
	quota, period int64 // microseconds
	memory        int64
	pids          int64
	// These three exist only on cgroup v2.
	memoryMin, memoryLow, memoryHigh int64
	// hugePages maps a page size to a limit in bytes. Unless it is nil, a missing size is limited to zero.
	hugePages map[int64]int64
}

func (c resourceConfig) equal(o resourceConfig) bool {
	return c.shares == o.shares && c.quota == o.quota && c.period == o.period &&
		c.memoryMin == o.memoryMin && c.memoryLow == o.memoryLow && c.memoryHigh == o.memoryHigh &&
		c.memory == o.memory && c.pids == o.pids && maps.Equal(c.hugePages, o.hugePages)
}

// podConfig returns the settings of a pod's cgroup, and what the pod requests.
func podConfig(pod *v1.Pod, o Options) (config resourceConfig, requested requests) {
	amounts := podresource.PodRequests(pod, podresource.PodResourcesOptions{})
	config = resourceConfig{shares: minShares, pids: max(o.PodPIDsLimit, 0), hugePages: hugePages(amounts)}
	requested = requests{class: podspec.QOS(pod), milliCPU: amounts.Cpu().MilliValue(), memory: amounts.Memory().Value()}
	if requested.class == v1.PodQOSBestEffort {
		return config, requested
	}
	config.shares = shares(requested.milliCPU)
	config.memory = podspec.Limit(pod, v1.ResourceMemory).Value()
	if milliCPU := podspec.Limit(pod, v1.ResourceCPU).MilliValue(); milliCPU > 0 {
		config.quota, config.period = unlimited, o.CPUCFSQuotaPeriod.Microseconds()
		if o.CPUCFSQuota && (o.SkipCPUQuota == nil || !o.SkipCPUQuota(pod)) {
			config.quota = max(milliCPU*config.period/1000, minQuota)
		}
	}
	setMemoryQoS(&config, pod, requested, o.MemoryQoS)
	return config, requested
}

// nodeConfig returns the settings of the cgroup that holds all pods.
func nodeConfig(o Options) resourceConfig {
	config := resourceConfig{memory: unlimited, pids: unlimited}
	if cpu, ok := o.Limit[v1.ResourceCPU]; ok {
		config.shares = shares(cpu.MilliValue())
	}
	if !o.MemoryQoS.Tiered {
		// An earlier run may have had the policy. No cgroup is protected more than its parent.
		config.memoryMin, config.memoryLow = unprotected, unprotected
	}
	if o.Enforce {
		config.memory, config.hugePages = o.Limit.Memory().Value(), hugePages(o.Limit)
		if pids, ok := o.Limit[ResourcePIDs]; ok {
			config.pids = pids.Value()
		}
	}
	return config
}

func shares(milliCPU int64) int64 {
	return max(min(milliCPU, maxShares*1000/1024)*1024/1000, minShares)
}

// weight maps the range of cgroup v1's shares onto that of v2's weight, 1 to 10,000.
func weight(shares int64) int64 {
	return 1 + (shares-minShares)*9999/(maxShares-minShares)
}

func hugePages(list v1.ResourceList) map[int64]int64 {
	bySize := map[int64]int64{}
	for name, amount := range list {
		if text, ok := strings.CutPrefix(string(name), v1.ResourceHugePagesPrefix); ok {
			if size, err := resource.ParseQuantity(text); err == nil {
				bySize[size.Value()] += amount.Value()
			}
		}
	}
	return bySize
}

// A setting is one write to a control file.
type setting struct {
	controller, file, value string
}

// settings returns the writes that apply a resourceConfig on cgroup v1 or v2.
func settings(config resourceConfig, v2 bool, hugeTLB []hugeTLBFile) []setting {
	none, memoryFile := "-1", "memory.limit_in_bytes"
	if v2 {
		none, memoryFile = "max", "memory.max"
	}
	text := func(n int64) string {
		if n == unlimited {
			return none
		}
		return strconv.FormatInt(max(n, 0), 10)
	}
	var all []setting
	add := func(controller, file, value string) { all = append(all, setting{controller, file, value}) }
	switch {
	case config.shares != 0 && v2:
		add("cpu", "cpu.weight", text(weight(config.shares)))
	case config.shares != 0:
		add("cpu", "cpu.shares", text(config.shares))
	}
	switch {
	case config.quota != 0 && v2:
		add("cpu", "cpu.max", text(config.quota)+" "+text(config.period))
	case config.quota != 0:
		add("cpu", "cpu.cfs_period_us", text(config.period))
		add("cpu", "cpu.cfs_quota_us", text(config.quota))
	}
	if config.memory != 0 {
		add("memory", memoryFile, text(config.memory))
	}
	if v2 {
		for _, s := range memoryQoSSettings(config) {
			add("memory", s.file, text(s.value))
		}
	}
	if config.pids == unlimited {
		add("pids", "pids.max", "max") // on cgroup v1 too
	} else if config.pids != 0 {
		add("pids", "pids.max", text(config.pids))
	}
	if config.hugePages != nil {
		for _, file := range hugeTLB {
			add("hugetlb", file.name, text(config.hugePages[file.pageSize]))
		}
	}
	return all
}
