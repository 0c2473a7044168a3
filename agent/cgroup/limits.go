package cgroup

import (
	"maps"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresource "k8s.io/component-helpers/resource"

	"keelson/internal/podspec"
)

// ResourcePIDs is the key of the number of processes in Options.Limit.
const ResourcePIDs v1.ResourceName = "pid"

// The kernel's bounds.
const (
	minShares = 2
	maxShares = 1 << 18
	minQuota  = 1000 // microseconds
)

const (
	unlimited     = -1
	defaultPeriod = 100 * time.Millisecond
)

// limits are the settings of one cgroup. Zero leaves a setting as it is.
type limits struct {
	shares        int64
	quota, period int64 // microseconds
	memory        int64
	pids          int64
	// hugePages maps a page size to bytes. Unless it is nil, a size that it lacks gets none.
	hugePages map[int64]int64
}

func (l limits) equal(o limits) bool {
	return l.shares == o.shares && l.quota == o.quota && l.period == o.period &&
		l.memory == o.memory && l.pids == o.pids && maps.Equal(l.hugePages, o.hugePages)
}

// podLimits returns the settings of a pod's cgroup, and what the pod requests.
func podLimits(pod *v1.Pod, o Options) (l limits, asks demand) {
	requests := podresource.PodRequests(pod, podresource.PodResourcesOptions{})
	l = limits{shares: minShares, pids: max(o.PodPIDsLimit, 0), hugePages: hugePages(requests)}
	asks = demand{class: podspec.QOS(pod), milliCPU: requests.Cpu().MilliValue(), memory: requests.Memory().Value()}
	if asks.class == v1.PodQOSBestEffort {
		return l, asks
	}
	l.shares = shares(asks.milliCPU)
	ceilings := podresource.PodLimits(pod, podresource.PodResourcesOptions{})
	if isBounded(pod, v1.ResourceMemory) {
		l.memory = ceilings.Memory().Value()
	}
	if isBounded(pod, v1.ResourceCPU) {
		l.quota, l.period = unlimited, o.CPUCFSQuotaPeriod.Microseconds()
		if o.CPUCFSQuota && (o.Unthrottled == nil || !o.Unthrottled(pod)) {
			l.quota = max(ceilings.Cpu().MilliValue()*l.period/1000, minQuota)
		}
	}
	return l, asks
}

// isBounded reports whether the pod as a whole has a limit: its own, or one on every container.
func isBounded(pod *v1.Pod, name v1.ResourceName) bool {
	limited := func(r *v1.ResourceRequirements) bool {
		limit := r.Limits[name]
		return limit.Sign() > 0
	}
	if pod.Spec.Resources != nil && limited(pod.Spec.Resources) {
		return true
	}
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Ephemeral && !limited(&c.Resources) {
			return false
		}
	}
	return true
}

// nodeLimits returns the settings of the cgroup that holds all pods.
func nodeLimits(o Options) limits {
	l := limits{memory: unlimited, pids: unlimited}
	if cpu, ok := o.Limit[v1.ResourceCPU]; ok {
		l.shares = shares(cpu.MilliValue())
	}
	if o.Enforce {
		l.memory, l.hugePages = o.Limit.Memory().Value(), hugePages(o.Limit)
		if pids, ok := o.Limit[ResourcePIDs]; ok {
			l.pids = pids.Value()
		}
	}
	return l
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
