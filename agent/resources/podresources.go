package resources

import (
	"k8s.io/apimachinery/pkg/types"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/memory"
)

// CPUs returns a container's exclusive CPUs.
func (r *Resources) CPUs(uid types.UID, container string) []int64 {
	if r.options.CPUs == nil {
		return nil
	}
	return cpuIDs(r.options.CPUs.Assigned(uid, container))
}

// AllocatableCPUs returns the CPUs that can be exclusive, whether or not they are.
func (r *Resources) AllocatableCPUs() []int64 {
	if r.options.CPUs == nil {
		return nil
	}
	return cpuIDs(r.options.CPUs.Allocatable())
}

// Memory returns a container's pinned memory.
func (r *Resources) Memory(uid types.UID, container string) []*podresourcesapi.ContainerMemory {
	if r.options.Memory == nil {
		return nil
	}
	return containerMemory(r.options.Memory.Assigned(uid, container))
}

// AllocatableMemory returns the memory of each NUMA node that can be pinned, whether or not it is.
func (r *Resources) AllocatableMemory() []*podresourcesapi.ContainerMemory {
	if r.options.Memory == nil {
		return nil
	}
	return containerMemory(r.options.Memory.Allocatable())
}

func cpuIDs(cpus cpuset.CPUSet) (ids []int64) {
	for _, id := range cpus.List() {
		ids = append(ids, int64(id))
	}
	return ids
}

func containerMemory(blocks []memory.Block) (all []*podresourcesapi.ContainerMemory) {
	for _, block := range blocks {
		where := &podresourcesapi.TopologyInfo{}
		for _, id := range block.NUMAAffinity {
			where.Nodes = append(where.Nodes, &podresourcesapi.NUMANode{ID: int64(id)})
		}
		all = append(all, &podresourcesapi.ContainerMemory{MemoryType: string(block.Type), Size: block.Size, Topology: where})
	}
	return all
}
