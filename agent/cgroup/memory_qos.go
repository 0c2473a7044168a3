package cgroup

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"
	podresource "k8s.io/component-helpers/resource"

	"keelson/cri/spec"
)

// setMemoryQoS protects a pod's memory request. It throttles only a pod with resources at
// pod level: the containers of any other have throttles of their own.
func setMemoryQoS(config *resourceConfig, pod *v1.Pod, requested requests, qos spec.MemoryQoS) {
	if qos.Tiered && requested.class == v1.PodQOSGuaranteed {
		config.memoryMin = requested.memory
	} else if qos.Tiered {
		config.memoryLow = requested.memory
	}
	if podresource.IsPodLevelResourcesSet(pod) && config.memory > 0 {
		config.memoryHigh = cmp.Or(qos.High(requested.memory, config.memory), unlimited)
	}
}

// A memoryQoSSetting is a value under its names in cgroup v2 and in systemd.
type memoryQoSSetting struct {
	file, property string
	value          int64
}

func memoryQoSSettings(config resourceConfig) []memoryQoSSetting {
	return slices.DeleteFunc([]memoryQoSSetting{
		{"memory.min", "MemoryMin", config.memoryMin},
		{"memory.low", "MemoryLow", config.memoryLow},
		{"memory.high", "MemoryHigh", config.memoryHigh},
	}, func(s memoryQoSSetting) bool { return s.value == 0 })
}

// ProtectedMemory returns the bytes that Guaranteed pods have as memory.min, and Burstable pods as memory.low.
func (t *Tree) ProtectedMemory() (hard, soft int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.protected()
}

func (t *Tree) protected() (hard, soft int64) {
	if !t.options.MemoryQoS.Tiered || !t.mounts.v2 {
		return 0, 0
	}
	return t.memory[v1.PodQOSGuaranteed], t.memory[v1.PodQOSBurstable]
}
