package cgroup

import (
	"cmp"
	"errors"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// requests are the CPU and memory requests of one pod.
type requests struct {
	class            v1.PodQOSClass
	milliCPU, memory int64
}

// setRequests replaces a pod's requests. It keeps running sums, so that an update does not iterate
// over all pods. The caller holds the lock.
func (t *Tree) setRequests(uid types.UID, requested requests) {
	old := t.requests[uid]
	t.requests[uid] = requested
	t.milliCPU[old.class] -= old.milliCPU
	t.milliCPU[requested.class] += requested.milliCPU
	t.memory[old.class] -= old.memory
	t.memory[requested.class] += requested.memory
}

// qosLimits are the settings of kubepods and the QoS cgroups that depend on the pods.
type qosLimits struct {
	burstableShares int64
	// The memory limits are zero without qosReserved.
	burstableMemory, bestEffortMemory int64
	// The protections are zero without TieredReservation.
	memoryMin, memoryLow int64
}

// desiredQOS gives the Burstable cgroup the CPU shares of all its pods. With qosReserved, each
// QoS cgroup's memory limit leaves out that percentage of what the higher classes request.
func (t *Tree) desiredQOS() qosLimits {
	want := qosLimits{burstableShares: shares(t.milliCPU[v1.PodQOSBurstable])}
	if percent := t.options.QOSReservedPercent; percent != nil {
		want.burstableMemory = max(t.options.Limit.Memory().Value()-t.memory[v1.PodQOSGuaranteed]**percent/100, 1)
		want.bestEffortMemory = max(want.burstableMemory-t.memory[v1.PodQOSBurstable]**percent/100, 1)
	}
	if hard, soft := t.protected(); t.options.MemoryQoS.Tiered {
		want.memoryMin, want.memoryLow = cmp.Or(hard+soft, unprotected), cmp.Or(soft, unprotected)
	}
	return want
}

// syncQOS updates the QoS cgroups. Only one caller writes at a time, and it repeats until nothing has changed;
// the others return at once, so no pod waits for another. A failure is no single pod's fault, so Run retries it.
func (t *Tree) syncQOS() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for tried := t.qos; !t.syncingQOS; {
		want := t.desiredQOS()
		if want == tried {
			return err
		}
		t.syncingQOS = true
		t.mu.Unlock()
		err = t.updateQOS(v1.PodQOSBurstable, resourceConfig{shares: want.burstableShares, memory: want.burstableMemory, memoryLow: want.memoryLow})
		if want.memoryMin != 0 && t.mounts.v2 {
			err = errors.Join(err, t.update(t.kubepods, resourceConfig{memoryMin: want.memoryMin, memoryLow: want.memoryLow}))
		}
		if want.bestEffortMemory != 0 {
			err = errors.Join(err, t.updateQOS(v1.PodQOSBestEffort, resourceConfig{memory: want.bestEffortMemory}))
		}
		t.mu.Lock()
		t.syncingQOS, t.qos, tried = false, want, want
		if err != nil {
			t.qos = qosLimits{}
			t.retry.Send()
		}
	}
	return nil
}

// updateQOS sets a QoS cgroup's limits. If cgroup v1 refuses a memory limit below the usage, it
// sets the limit to the usage, so that the cgroup at least stops growing.
func (t *Tree) updateQOS(class v1.PodQOSClass, config resourceConfig) error {
	err := t.update(t.qosCgroup(class), config)
	if errors.Is(err, errInUse) {
		if usage, readErr := t.memoryUsage(t.qosCgroup(class)); readErr == nil {
			err = errors.Join(err, t.update(t.qosCgroup(class), resourceConfig{memory: usage}))
		}
	}
	return err
}
