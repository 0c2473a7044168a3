package spec

import (
	"cmp"
	"os"
	"strconv"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/gates"
	"keelson/internal/podspec"
)

// MemoryQoS holds the settings that protect memory from reclaim, and throttle its use. They need cgroup v2.
type MemoryQoS struct {
	Gates gates.Set
	// ThrottlingFactor is zero for no throttling.
	ThrottlingFactor float64
	// Tiered is memoryReservationPolicy TieredReservation.
	Tiered bool
}

// On reports whether the feature is on now.
func (m MemoryQoS) On() bool { return m.Gates.On("MemoryQoS") }

// High returns the usage above which a cgroup is throttled, or 0 for none. The factor counts only while the
// gate is on: files from before 1.37 often hold the former default of 0.9, where it had no effect.
func (m MemoryQoS) High(request, limit int64) int64 {
	page := int64(os.Getpagesize())
	high := int64(float64(request)+m.ThrottlingFactor*float64(limit-request)) / page * page
	if high <= request || !m.On() {
		return 0
	}
	return high
}

// setMemoryQoS protects a container's request, and throttles it on the way to its limit.
func setMemoryQoS(node Node, pod *v1.Pod, c *v1.Container, unified map[string]string) {
	qos, request := node.MemoryQoS, c.Resources.Requests.Memory().Value()
	switch protected := qos.Tiered && request > 0; {
	case protected && podspec.QOS(pod) == v1.PodQOSGuaranteed:
		unified["memory.min"] = strconv.FormatInt(request, 10)
	case protected:
		unified["memory.low"] = strconv.FormatInt(request, 10)
	case qos.On():
		unified["memory.min"], unified["memory.low"] = "0", "0"
	}
	// The pod's cgroup throttles the containers that share its limit.
	if !podspec.Inherits(pod.Spec.Resources, &c.Resources, v1.ResourceMemory) {
		limit := cmp.Or(c.Resources.Limits.Memory().Value(), node.Allocatable.Memory().Value())
		if high := qos.High(request, limit); high > 0 {
			unified["memory.high"] = strconv.FormatInt(high, 10)
		}
	}
}

// ResizedResources is Resources for a running container. The runtime keeps what an
// update leaves out, so it also lifts a throttle that no longer applies.
func ResizedResources(node Node, pod *v1.Pod, c *v1.Container) *rt.LinuxContainerResources {
	r := Resources(node, pod, c)
	if node.CgroupV2 {
		r.Unified["memory.high"] = cmp.Or(r.Unified["memory.high"], "max")
	}
	return r
}
