package cgroup

import (
	"errors"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// A demand is what one pod requests.
type demand struct {
	class            v1.PodQOSClass
	milliCPU, memory int64
}

// demands are what the pods request. The sums are kept, so that no pod's work grows with their number.
type demands struct {
	byPod   map[types.UID]demand
	byClass map[v1.PodQOSClass]demand
}

func newDemands() demands {
	return demands{map[types.UID]demand{}, map[v1.PodQOSClass]demand{}}
}

func (d demands) set(uid types.UID, asks demand) {
	d.forget(uid)
	d.byPod[uid] = asks
	d.add(asks, 1)
}

func (d demands) forget(uid types.UID) (counted bool) {
	asked, counted := d.byPod[uid]
	if counted {
		delete(d.byPod, uid)
		d.add(asked, -1)
	}
	return counted
}

func (d demands) add(asks demand, sign int64) {
	sum := d.byClass[asks.class]
	d.byClass[asks.class] = demand{asks.class, sum.milliCPU + sign*asks.milliCPU, sum.memory + sign*asks.memory}
}

// tiers are the settings of the two lower tiers that depend on the pods.
type tiers struct {
	burstableShares int64
	// The memory limits are zero without qosReserved.
	burstableMemory, bestEffortMemory int64
}

// tiersFor gives the burstable tier the shares of all its pods. With qosReserved,
// each tier is kept from that percentage of the memory that the classes above it request.
func tiersFor(d demands, o Options) tiers {
	guaranteed, burstable := d.byClass[v1.PodQOSGuaranteed], d.byClass[v1.PodQOSBurstable]
	want := tiers{burstableShares: shares(burstable.milliCPU)}
	if percent := o.QOSReservedPercent; percent != nil {
		want.burstableMemory = max(o.Limit.Memory().Value()-guaranteed.memory**percent/100, 1)
		want.bestEffortMemory = max(want.burstableMemory-burstable.memory**percent/100, 1)
	}
	return want
}

// balance brings the tiers up to date. One caller at a time writes, and goes
// on until it has caught up, so no pod waits for another. Run tries again after
// a failure, for which no single pod should fail.
func (t *Tree) balance() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for tried := t.tiers; !t.balancing; {
		want := tiersFor(t.demands, t.options)
		if want == tried {
			return err
		}
		t.balancing = true
		t.mu.Unlock()
		err = t.setTier(v1.PodQOSBurstable, limits{shares: want.burstableShares, memory: want.burstableMemory})
		if want.bestEffortMemory != 0 {
			err = errors.Join(err, t.setTier(v1.PodQOSBestEffort, limits{memory: want.bestEffortMemory}))
		}
		t.mu.Lock()
		t.balancing, t.tiers, tried = false, want, want
		if err != nil {
			t.tiers = tiers{}
			t.refused.Send()
		}
	}
	return nil
}

// setTier at least stops a tier from growing if cgroup v1 refuses a memory limit below its usage.
func (t *Tree) setTier(class v1.PodQOSClass, l limits) error {
	err := t.update(t.tierOf(class), l)
	if errors.Is(err, errInUse) {
		if usage, unread := t.memoryUsage(t.tierOf(class)); unread == nil {
			err = errors.Join(err, t.update(t.tierOf(class), limits{memory: usage}))
		}
	}
	return err
}
