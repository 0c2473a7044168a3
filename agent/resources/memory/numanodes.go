package memory

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"keelson/agent/resources/topology"
)

// A numaNodeMap is the memory accounting of each NUMA node. It is derived from the machine and the
// assignments, and has the checkpoint's layout: the checksum covers the names and the order of the fields.
type numaNodeMap map[int]*numaNodeState

type numaNodeState struct {
	NumberOfAssignments int                              `json:"numberOfAssignments"`
	MemoryMap           map[v1.ResourceName]*memoryTable `json:"memoryMap"`
	// Cells are the NUMA nodes that this one is grouped with, itself included.
	Cells []int `json:"cells"`
}

type memoryTable struct {
	TotalMemSize   uint64 `json:"total"`
	SystemReserved uint64 `json:"systemReserved"`
	Allocatable    uint64 `json:"allocatable"`
	Reserved       uint64 `json:"reserved"`
	Free           uint64 `json:"free"`
}

func hugePagesName(size uint64) v1.ResourceName {
	return v1.ResourceName(v1.ResourceHugePagesPrefix + resource.NewQuantity(int64(size), resource.BinarySI).String())
}

// New validates reservedMemory against the machine, and against withheld: the bytes that
// kubeReserved, systemReserved and the hard eviction threshold subtract from allocatable memory.
func New(m *topology.Machine, reserved []kubeletv1beta1.MemoryReservation, withheld uint64) (*Policy, error) {
	p := &Policy{all: m.Mask(), idle: numaNodeMap{}, assigned: containerBlocks{}}
	for _, node := range m.Nodes {
		regular := &memoryTable{TotalMemSize: node.Memory, Allocatable: node.Memory}
		tables := map[v1.ResourceName]*memoryTable{v1.ResourceMemory: regular}
		for size, count := range node.HugePages {
			tables[hugePagesName(size)] = &memoryTable{TotalMemSize: size * count, Allocatable: size * count}
			regular.Allocatable -= min(size*count, regular.Allocatable)
		}
		p.idle[node.ID] = &numaNodeState{MemoryMap: tables, Cells: []int{node.ID}}
	}
	var total uint64
	for _, r := range reserved {
		state := p.idle[int(r.NumaNode)]
		if state == nil {
			return nil, fmt.Errorf("reservedMemory: the machine has no NUMA node %d, only %v", r.NumaNode, p.all.Nodes())
		}
		for _, kind := range slices.Sorted(maps.Keys(r.Limits)) {
			amount, table := r.Limits[kind], state.MemoryMap[kind]
			switch {
			case kind != v1.ResourceMemory:
				return nil, fmt.Errorf("reservedMemory: %s cannot be reserved, since kubeReserved and systemReserved cannot match it", kind)
			case table.SystemReserved > 0:
				return nil, fmt.Errorf("reservedMemory: NUMA node %d is listed twice", r.NumaNode)
			case amount.Sign() <= 0 || uint64(amount.Value()) > table.Allocatable:
				return nil, fmt.Errorf("reservedMemory: got %s for NUMA node %d, want more than 0 and at most its %d bytes", &amount, r.NumaNode, table.Allocatable)
			}
			table.SystemReserved = uint64(amount.Value())
			table.Allocatable -= table.SystemReserved
			total += table.SystemReserved
		}
	}
	if total != withheld {
		return nil, fmt.Errorf("reservedMemory: it adds up to %s, and must equal the %s of kubeReserved, systemReserved and evictionHard's memory.available",
			resource.NewQuantity(int64(total), resource.BinarySI), resource.NewQuantity(int64(withheld), resource.BinarySI))
	} else if total == 0 {
		return nil, errors.New("reservedMemory: memoryManagerPolicy Static needs some")
	}
	p.idle = p.idle.with(nil) // sets Free
	return p, nil
}

// with returns a copy in which all but the assignments is free. A block fills its NUMA nodes in order.
func (m numaNodeMap) with(assigned containerBlocks) numaNodeMap {
	now := numaNodeMap{}
	for id, idle := range m {
		now[id] = &numaNodeState{MemoryMap: map[v1.ResourceName]*memoryTable{}, Cells: idle.Cells}
		for kind, table := range idle.MemoryMap {
			now[id].MemoryMap[kind] = new(*table)
			now[id].MemoryMap[kind].Free = table.Allocatable
		}
	}
	for _, containers := range assigned {
		for _, block := range slices.Concat(slices.Collect(maps.Values(containers))...) {
			for _, id := range block.NUMAAffinity {
				state := now[id]
				state.NumberOfAssignments, state.Cells = state.NumberOfAssignments+1, block.NUMAAffinity
				if table := state.MemoryMap[block.Type]; table != nil {
					part := min(block.Size, table.Free)
					table.Free, table.Reserved, block.Size = table.Free-part, table.Reserved+part, block.Size-part
				}
			}
		}
	}
	return now
}

// hasFree reports whether the nodes together have these amounts free.
func (m numaNodeMap) hasFree(nodes topology.Mask, want amounts) bool {
	for kind, size := range want {
		for _, id := range nodes.Nodes() {
			if table := m[id].MemoryMap[kind]; table != nil {
				size -= min(size, table.Free)
			}
		}
		if size > 0 {
			return false
		}
	}
	return true
}

// mayGroup reports whether none of these NUMA nodes is already used in a different group. The kernel takes
// a container's pages from any node of its group, so memory can be accounted for only by whole groups.
func (m numaNodeMap) mayGroup(nodes topology.Mask) bool {
	return !slices.ContainsFunc(nodes.Nodes(), func(id int) bool {
		return m[id].NumberOfAssignments > 0 && topology.MaskOf(m[id].Cells...) != nodes
	})
}
