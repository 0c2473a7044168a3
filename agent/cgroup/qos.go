package cgroup

import (
	"errors"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// requests are the CPU and memory requests of one pod, or their sum over a QoS class.
type requests struct {
	class            v1.PodQOSClass
	milliCPU, memory int64
}

// requestTotals keeps running sums of the pods' requests, so that an update does not iterate over all pods.
type requestTotals struct {
	byPod   map[types.UID]requests
	byClass map[v1.PodQOSClass]requests
}

func (r requestTotals) set(uid types.UID, requested requests) {
	r.forget(uid)
	r.byPod[uid] = requested
	r.add(requested, 1)
}

func (r requestTotals) forget(uid types.UID) (known bool) {
	requested, known := r.byPod[uid]
	if known {
		delete(r.byPod, uid)
		r.add(requested, -1)
	}
	return known
}

func (r requestTotals) add(requested requests, sign int64) {
	sum := r.byClass[requested.class]
	r.byClass[requested.class] = requests{requested.class, sum.milliCPU + sign*requested.milliCPU, sum.memory + sign*requested.memory}
}

// qosLimits are the settings of the Burstable and BestEffort cgroups that depend on the pods.
type qosLimits struct {
	burstableShares int64
	// The memory limits are zero without qosReserved.
	burstableMemory, bestEffortMemory int64
}

// qosLimitsFor gives the Burstable cgroup the CPU shares of all its pods. With qosReserved, each
// QoS cgroup's memory limit leaves out that percentage of what the higher classes request.
func qosLimitsFor(totals requestTotals, o Options) qosLimits {
	guaranteed, burstable := totals.byClass[v1.PodQOSGuaranteed], totals.byClass[v1.PodQOSBurstable]
	want := qosLimits{burstableShares: shares(burstable.milliCPU)}
	if percent := o.QOSReservedPercent; percent != nil {
		want.burstableMemory = max(o.Limit.Memory().Value()-guaranteed.memory**percent/100, 1)
		want.bestEffortMemory = max(want.burstableMemory-burstable.memory**percent/100, 1)
	}
	return want
}

// syncQOS updates the QoS cgroups. Only one caller writes at a time, and it repeats until nothing has changed;
// the others return at once, so no pod waits for another. A failure is no single pod's fault, so Run retries it.
func (t *Tree) syncQOS() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for tried := t.qos; !t.syncingQOS; {
		want := qosLimitsFor(t.requests, t.options)
		if want == tried {
			return err
		}
		t.syncingQOS = true
		t.mu.Unlock()
		err = t.updateQOS(v1.PodQOSBurstable, resourceConfig{shares: want.burstableShares, memory: want.burstableMemory})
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
