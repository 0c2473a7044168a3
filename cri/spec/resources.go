package spec

import (
	"cmp"
	"maps"
	"math"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresource "k8s.io/component-helpers/resource"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

// The kernel's bounds on CPU shares, and on a quota in microseconds.
const (
	minShares = 2
	maxShares = 1 << 18
	minQuota  = 1000
)

// OOM score adjustments. Burstable containers lie strictly between the two.
const (
	oomGuaranteed = -997
	oomBestEffort = 1000
)

// Resources returns a container's cgroup settings, for its creation or a resize.
func Resources(node Node, pod *v1.Pod, c *v1.Container) *rt.LinuxContainerResources {
	limits := effectiveLimits(pod, c)
	r := cpuAndMemory(node, c.Resources.Requests, limits)
	r.OomScoreAdj = oomScoreAdj(pod, c, node.Capacity.Memory().Value())
	r.HugepageLimits = hugePageLimits(node.Host.HugePageSizes, limits)
	if node.CgroupV2 {
		if r.Unified == nil {
			r.Unified = map[string]string{}
		}
		setMemoryQoS(node, pod, c, r.Unified)
	}
	switch {
	case !node.Host.SwapControl:
	case node.CgroupV2:
		r.Unified["memory.swap.max"] = strconv.FormatInt(swapLimit(node, pod, c), 10)
	default:
		// On cgroup v1 this limit counts memory and swap together.
		r.MemorySwapLimitInBytes = r.MemoryLimitInBytes
	}
	return r
}

func sandboxResources(node Node, pod *v1.Pod) *rt.LinuxContainerResources {
	options := podresource.PodResourcesOptions{ExcludeOverhead: true}
	r := cpuAndMemory(node, podresource.PodRequests(pod, options), podresource.PodLimits(pod, options))
	if node.StaticCPUs && node.CPUCFSQuota && HasExclusiveCPUs(pod) {
		r.CpuQuota = -1
	}
	return r
}

// ResizedSandbox returns the request that tells the runtime of a pod's new size.
func ResizedSandbox(node Node, pod *v1.Pod, sandboxID string) *rt.UpdatePodSandboxResourcesRequest {
	r := sandboxResources(node, pod)
	// A sum that leaves out an unlimited container is no limit of the pod.
	if podspec.Limit(pod, v1.ResourceMemory).IsZero() {
		r.MemoryLimitInBytes = 0
	}
	if podspec.Limit(pod, v1.ResourceCPU).IsZero() {
		r.CpuQuota = min(r.CpuQuota, 0)
	}
	return &rt.UpdatePodSandboxResourcesRequest{PodSandboxId: sandboxID, Overhead: Overhead(node, pod), Resources: r}
}

// MilliCPUToShares converts a CPU request to CPU shares.
func MilliCPUToShares(milliCPU int64) int64 {
	return min(max(milliCPU*1024/1000, minShares), maxShares)
}

// Overhead returns what the pod's RuntimeClass adds for the sandbox itself.
func Overhead(node Node, pod *v1.Pod) *rt.LinuxContainerResources {
	if pod.Spec.Overhead == nil {
		return &rt.LinuxContainerResources{}
	}
	return cpuAndMemory(node, pod.Spec.Overhead, pod.Spec.Overhead)
}

// effectiveLimits returns a container's limits, with the pod-level limit for each that it does not set.
func effectiveLimits(pod *v1.Pod, c *v1.Container) v1.ResourceList {
	if pod.Spec.Resources == nil {
		return c.Resources.Limits
	}
	limits := v1.ResourceList{}
	maps.Copy(limits, pod.Spec.Resources.Limits)
	for name, limit := range c.Resources.Limits {
		// Zero huge pages means none, but zero CPU or memory means no limit.
		if !limit.IsZero() || strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix) {
			limits[name] = limit
		}
	}
	return limits
}

func cpuAndMemory(node Node, requests, limits v1.ResourceList) *rt.LinuxContainerResources {
	weight, requested := requests[v1.ResourceCPU]
	if !requested {
		weight = limits[v1.ResourceCPU]
	}
	r := &rt.LinuxContainerResources{
		CpuShares:          MilliCPUToShares(weight.MilliValue()),
		MemoryLimitInBytes: limits.Memory().Value(),
	}
	if node.CPUCFSQuota {
		r.CpuPeriod = cmp.Or(node.CPUCFSQuotaPeriod, 100*time.Millisecond).Microseconds()
		if milli := limits.Cpu().MilliValue(); milli != 0 {
			r.CpuQuota = max(milli*r.CpuPeriod/1000, minQuota)
		}
	}
	if node.CgroupV2 && !node.SingleProcessOOMKill {
		r.Unified = map[string]string{"memory.oom.group": "1"}
	}
	return r
}

// hugePageLimits has an entry for every size, so that a container gets none that it did not ask for.
func hugePageLimits(sizes []string, limits v1.ResourceList) []*rt.HugepageLimit {
	var result []*rt.HugepageLimit
	for _, size := range sizes {
		entry := &rt.HugepageLimit{PageSize: size}
		result = append(result, entry)
		// The cgroup's "2MB" is a Quantity's "2Mi".
		pageSize, err := resource.ParseQuantity(strings.TrimSuffix(size, "B") + "i")
		if err != nil {
			continue
		}
		for name, limit := range limits {
			if text, ok := strings.CutPrefix(string(name), v1.ResourceHugePagesPrefix); ok {
				if quantity, err := resource.ParseQuantity(text); err == nil && quantity.Equal(pageSize) {
					entry.Limit = uint64(limit.Value())
				}
			}
		}
	}
	return result
}

// oomScoreAdj returns a score that is higher the smaller a container's memory request is, relative to the
// node's capacity.
func oomScoreAdj(pod *v1.Pod, c *v1.Container, capacity int64) int64 {
	switch qos := podspec.QOS(pod); {
	case qos == v1.PodQOSGuaranteed, podspec.IsCritical(pod) && pod.Spec.PriorityClassName == "system-node-critical":
		return oomGuaranteed
	case qos == v1.PodQOSBestEffort:
		return oomBestEffort
	}
	reserved := c.Resources.Requests.Memory().Value()
	if _, role := podspec.Container(pod, c.Name); role == podspec.Sidecar {
		// A sidecar's score must not be higher than that of every app container.
		smallest := int64(math.MaxInt64)
		for i := range pod.Spec.Containers {
			smallest = min(smallest, pod.Spec.Containers[i].Resources.Requests.Memory().Value())
		}
		reserved = max(reserved, smallest)
	}
	reserved += podRequestShare(pod)
	score := oomBestEffort - 1000*reserved/max(capacity, 1)
	return min(max(score, 1000+oomGuaranteed), oomBestEffort-1)
}

// podRequestShare divides among the containers the part of the pod-level memory request that exceeds their own.
func podRequestShare(pod *v1.Pod) int64 {
	if pod.Spec.Resources == nil || pod.Spec.Resources.Requests.Memory().IsZero() {
		return 0
	}
	claimed := podresource.AggregateContainerRequests(pod, podresource.PodResourcesOptions{})
	unclaimed := pod.Spec.Resources.Requests.Memory().Value() - claimed.Memory().Value()
	return max(unclaimed, 0) / int64(len(pod.Spec.InitContainers)+len(pod.Spec.Containers))
}
