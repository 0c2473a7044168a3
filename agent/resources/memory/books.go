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

// books say how much each NUMA node has left. They follow from the machine and
// the holdings, and are laid out as the checkpoint has them.
type books map[int]*page

type page struct {
	NumberOfAssignments int                          `json:"numberOfAssignments"`
	MemoryMap           map[v1.ResourceName]*account `json:"memoryMap"`
	// Cells are the nodes that this one is used together with, itself included.
	Cells []int `json:"cells"`
}

type account struct {
	TotalMemSize   uint64 `json:"total"`
	SystemReserved uint64 `json:"systemReserved"`
	Allocatable    uint64 `json:"allocatable"`
	Reserved       uint64 `json:"reserved"`
	Free           uint64 `json:"free"`
}

func hugePagesName(size uint64) v1.ResourceName {
	return v1.ResourceName(v1.ResourceHugePagesPrefix + resource.NewQuantity(int64(size), resource.BinarySI).String())
}

// New checks reservedMemory against the machine, and against withheld: the bytes
// that the node's reservations and its hard eviction threshold keep from pods.
func New(m *topology.Machine, reserved []kubeletv1beta1.MemoryReservation, withheld uint64) (*Policy, error) {
	p := &Policy{all: m.Mask(), idle: books{}, held: holdings{}}
	for _, node := range m.Nodes {
		ordinary := &account{TotalMemSize: node.Memory, Allocatable: node.Memory}
		accounts := map[v1.ResourceName]*account{v1.ResourceMemory: ordinary}
		for size, count := range node.HugePages {
			accounts[hugePagesName(size)] = &account{TotalMemSize: size * count, Allocatable: size * count}
			ordinary.Allocatable -= min(size*count, ordinary.Allocatable)
		}
		p.idle[node.ID] = &page{MemoryMap: accounts, Cells: []int{node.ID}}
	}
	var total uint64
	for _, r := range reserved {
		page := p.idle[int(r.NumaNode)]
		if page == nil {
			return nil, fmt.Errorf("reservedMemory: the machine has no NUMA node %d, only %v", r.NumaNode, p.all.Nodes())
		}
		for _, kind := range slices.Sorted(maps.Keys(r.Limits)) {
			amount, a := r.Limits[kind], page.MemoryMap[kind]
			switch {
			case kind != v1.ResourceMemory:
				return nil, fmt.Errorf("reservedMemory: %s cannot be reserved, since kubeReserved and systemReserved cannot match it", kind)
			case a.SystemReserved > 0:
				return nil, fmt.Errorf("reservedMemory: NUMA node %d is listed twice", r.NumaNode)
			case amount.Sign() <= 0 || uint64(amount.Value()) > a.Allocatable:
				return nil, fmt.Errorf("reservedMemory: got %s for NUMA node %d, want more than 0 and at most its %d bytes", &amount, r.NumaNode, a.Allocatable)
			}
			a.SystemReserved = uint64(amount.Value())
			a.Allocatable -= a.SystemReserved
			total += a.SystemReserved
		}
	}
	if total != withheld {
		return nil, fmt.Errorf("reservedMemory: it adds up to %s, and must equal the %s of kubeReserved, systemReserved and evictionHard's memory.available",
			resource.NewQuantity(int64(total), resource.BinarySI), resource.NewQuantity(int64(withheld), resource.BinarySI))
	} else if total == 0 {
		return nil, errors.New("reservedMemory: memoryManagerPolicy Static needs some")
	}
	for _, page := range p.idle {
		for _, a := range page.MemoryMap {
			a.Free = a.Allocatable
		}
	}
	return p, nil
}

// with returns a copy in which the holdings are entered. A block fills its nodes in order.
func (b books) with(held holdings) books {
	now := books{}
	for id, idle := range b {
		now[id] = &page{MemoryMap: map[v1.ResourceName]*account{}, Cells: idle.Cells}
		for kind, a := range idle.MemoryMap {
			now[id].MemoryMap[kind] = new(*a)
		}
	}
	for _, containers := range held {
		for _, block := range slices.Concat(slices.Collect(maps.Values(containers))...) {
			for _, id := range block.NUMAAffinity {
				page := now[id]
				page.NumberOfAssignments, page.Cells = page.NumberOfAssignments+1, block.NUMAAffinity
				if a := page.MemoryMap[block.Type]; a != nil {
					part := min(block.Size, a.Free)
					a.Free, a.Reserved, block.Size = a.Free-part, a.Reserved+part, block.Size-part
				}
			}
		}
	}
	return now
}

// covers reports whether the nodes together have these amounts free.
func (b books) covers(nodes topology.Mask, want amounts) bool {
	for kind, size := range want {
		for _, id := range nodes.Nodes() {
			if a := b[id].MemoryMap[kind]; a != nil {
				size -= min(size, a.Free)
			}
		}
		if size > 0 {
			return false
		}
	}
	return true
}

// mayGroup reports whether no node is in use with other nodes than these. The kernel takes a
// container's pages from any node of its group, so only a group as a whole can be accounted for.
func (b books) mayGroup(nodes topology.Mask) bool {
	return !slices.ContainsFunc(nodes.Nodes(), func(id int) bool {
		return b[id].NumberOfAssignments > 0 && topology.MaskOf(b[id].Cells...) != nodes
	})
}
