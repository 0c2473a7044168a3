package node

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/cpuset"

	"keelson/agent/config"
)

// capacity returns status.capacity: the machine's resources, plus those that other writers have published.
func (s settings) capacity(m machineInfo, published v1.ResourceList) v1.ResourceList {
	capacity := v1.ResourceList{}
	for name, amount := range published {
		if !isHugePages(name) && name != v1.ResourceEphemeralStorage {
			capacity[name] = amount
		}
	}
	cpus, pods := int64(m.cpus.Size()), int64(s.cfg.MaxPods)
	if s.cfg.PodsPerCore > 0 {
		pods = min(pods, cpus*int64(s.cfg.PodsPerCore))
	}
	capacity[v1.ResourceCPU] = count(cpus)
	capacity[v1.ResourcePods] = count(pods)
	capacity[v1.ResourceMemory] = size(m.memory)
	if *s.cfg.LocalStorageCapacityIsolation {
		capacity[v1.ResourceEphemeralStorage] = size(m.storage)
	}
	for page, total := range m.hugePages {
		pageSize := size(page)
		capacity[v1.ResourceName(v1.ResourceHugePagesPrefix+pageSize.String())] = size(total)
	}
	return capacity
}

// nonAllocatable returns the part of the capacity that pods cannot request: reservations and hard eviction thresholds.
func (s settings) nonAllocatable(capacity v1.ResourceList) v1.ResourceList {
	nonAllocatable := s.reserved.DeepCopy()
	if s.cfg.AllocatableIgnoresEviction {
		return nonAllocatable
	}
	for name, signal := range map[v1.ResourceName]string{v1.ResourceMemory: config.MemoryAvailable, v1.ResourceEphemeralStorage: config.NodeFSAvailable} {
		if total, ok := capacity[name]; ok {
			margin := size(s.thresholds[signal].Of(total.Value()))
			margin.Add(nonAllocatable[name])
			nonAllocatable[name] = margin
		}
	}
	return nonAllocatable
}

func (s settings) allocatable(capacity v1.ResourceList) v1.ResourceList {
	allocatable := subtract(capacity, s.nonAllocatable(capacity))
	for name, amount := range capacity {
		// MemTotal includes huge pages, but ordinary allocations cannot use them.
		if isHugePages(name) {
			allocatable = subtract(allocatable, v1.ResourceList{v1.ResourceMemory: amount})
		}
	}
	return allocatable
}

// checkMachine fails if the configuration cannot work on this machine.
func (s settings) checkMachine(m machineInfo) error {
	var errs []error
	if *s.cfg.FailSwapOn && m.swap > 0 {
		errs = append(errs, errors.New("failSwapOn: swap is on; turn it off, or set failSwapOn to false"))
	}
	if *s.cfg.FailCgroupV1 && !m.cgroupV2 {
		errs = append(errs, errors.New("failCgroupV1: this machine uses cgroup v1"))
	}
	if cpus, err := cpuset.Parse(s.cfg.ReservedSystemCPUs); err != nil || !cpus.IsSubsetOf(m.cpus) {
		errs = append(errs, fmt.Errorf("reservedSystemCPUs: %s is not among the online CPUs, %s", s.cfg.ReservedSystemCPUs, m.cpus))
	}
	capacity := s.capacity(m, nil)
	capacity[config.ResourcePID] = count(m.maxProcessIDs)
	nonAllocatable := s.nonAllocatable(capacity)
	for _, name := range slices.Sorted(maps.Keys(capacity)) {
		if total, kept := capacity[name], nonAllocatable[name]; kept.Cmp(total) > 0 {
			errs = append(errs, fmt.Errorf("kubeReserved, systemReserved and evictionHard keep back %s of %s, but the machine has %s", &kept, name, &total))
		}
	}
	return errors.Join(errs...)
}

// subtract returns from minus taken for each resource in from, and never less than zero.
func subtract(from, taken v1.ResourceList) v1.ResourceList {
	left := make(v1.ResourceList, len(from))
	for name, amount := range from {
		amount = amount.DeepCopy()
		if amount.Sub(taken[name]); amount.Sign() < 0 {
			amount.Set(0)
		}
		left[name] = amount
	}
	return left
}

func isHugePages(name v1.ResourceName) bool {
	return strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
}

func count(n int64) resource.Quantity    { return *resource.NewQuantity(n, resource.DecimalSI) }
func size(bytes int64) resource.Quantity { return *resource.NewQuantity(bytes, resource.BinarySI) }
