package memory

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/checkpoint"
	"keelson/agent/resources/topology"
	"keelson/cri/spec"
)

// memoryCheckpoint is the file memory_manager_state. Its checksum covers the names and the order of its fields.
type memoryCheckpoint struct {
	PolicyName   string          `json:"policyName"`
	MachineState numaNodeMap     `json:"machineState"`
	Entries      containerBlocks `json:"entries,omitempty"`
	Checksum     checksum        `json:"checksum"`
}

type checksum uint64

// stockType is the name under which every release accepts the checksum. Stock 1.37 writes these fields
// too, beside a newer form of them. Early versions of 1.36 sum them under a name with a version.
const stockType = "state.MemoryManagerCheckpoint"

func (c memoryCheckpoint) sum(typeName string) checksum {
	c.Checksum = 0
	return checksum(checkpoint.Sum(&c,
		"memory.memoryCheckpoint", typeName, "memory.numaNodeMap", "state.NUMANodeMap",
		"memory.numaNodeState", "state.NUMANodeState", "memory.memoryTable", "state.MemoryTable",
		"memory.containerBlocks", "state.ContainerMemoryAssignments", "memory.Block", "state.Block", "memory.checksum", "checksum.Checksum"))
}

// Policy implements checkpoint.PolicyState.
func (c memoryCheckpoint) Policy() (string, bool) {
	return c.PolicyName, c.Checksum == c.sum(stockType) || c.Checksum == c.sum(stockType+"V1")
}

// emptyCheckpoint has the empty maps that the checksum covers but the file omits.
func emptyCheckpoint() *memoryCheckpoint {
	return &memoryCheckpoint{MachineState: numaNodeMap{}, Entries: containerBlocks{}}
}

// RejectStaleCheckpoint is for a node that runs without the Static policy. It renames a
// checkpoint of any policy but "None", which would otherwise go stale.
func RejectStaleCheckpoint(file string) error {
	_, err := checkpoint.LoadPolicy(file, "None", emptyCheckpoint(), nil)
	return err
}

// Load restores the assignments from a checkpoint. If it returns false, the caller must call Rebuild.
// It ignores the saved sizes of NUMA nodes, which can shift by a few pages from one boot to the next.
func (p *Policy) Load(file string) (bool, error) {
	return checkpoint.LoadPolicy(file, "Static", emptyCheckpoint(), func(saved *memoryCheckpoint) error {
		assigned := containerBlocks{}
		for uid, containers := range saved.Entries {
			for name, blocks := range containers {
				for _, block := range blocks {
					if !p.hasNodes(block.NUMAAffinity) {
						return fmt.Errorf("container %s of pod %s has NUMA nodes %v, and the machine has %v", name, uid, block.NUMAAffinity, p.all.Nodes())
					}
				}
				checkpoint.Put(assigned, uid, name, blocks)
			}
		}
		p.replace(assigned)
		return nil
	})
}

func (p *Policy) hasNodes(nodes []int) bool {
	return len(nodes) > 0 && !slices.ContainsFunc(nodes, func(id int) bool { return !p.all.Has(id) })
}

// Rebuild infers the assignments from the resources of running containers. Only this policy sets cpuset.mems.
func (p *Policy) Rebuild(running []*rt.ContainerStatus) {
	assigned := containerBlocks{}
	for _, c := range running {
		r := c.GetResources().GetLinux()
		nodes, err := cpuset.Parse(r.GetCpusetMems())
		if err != nil || !p.hasNodes(nodes.List()) || r.GetMemoryLimitInBytes() <= 0 {
			continue
		}
		sizes := amounts{v1.ResourceMemory: uint64(r.GetMemoryLimitInBytes())}
		for _, pages := range r.GetHugepageLimits() {
			if pages.GetLimit() > 0 {
				// The cgroup's "2MB" is the API's "2Mi".
				sizes[v1.ResourceName(v1.ResourceHugePagesPrefix+strings.Replace(pages.GetPageSize(), "B", "i", 1))] = pages.GetLimit()
			}
		}
		checkpoint.Put(assigned, c.GetLabels()[spec.LabelPodUID], c.GetMetadata().GetName(), sizes.blocks(topology.MaskOf(nodes.List()...)))
	}
	p.replace(assigned)
}

func (p *Policy) replace(assigned containerBlocks) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.assigned = assigned
}

// Save writes the checkpoint. Calls must not overlap.
func (p *Policy) Save(file string) error {
	p.mu.Lock()
	saved := memoryCheckpoint{PolicyName: "Static", MachineState: p.idle.with(p.assigned), Entries: containerBlocks{}}
	for uid, containers := range p.assigned {
		for name, blocks := range containers {
			checkpoint.Put(saved.Entries, uid, name, slices.Clone(blocks))
		}
	}
	p.mu.Unlock()
	saved.Checksum = saved.sum(stockType)
	return checkpoint.Save(file, saved)
}
