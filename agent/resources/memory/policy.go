// Package memory is the Static memory policy: it chooses the NUMA nodes for the memory and huge
// pages of each Guaranteed container. Stock's counterpart is the memory manager.
package memory

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	helpers "k8s.io/component-helpers/resource"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/checkpoint"
	"keelson/agent/resources/topology"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// A Block is an amount of one type of memory, in bytes, on some NUMA nodes. An init container's
// block shrinks by what later containers reuse, so that no byte is counted twice.
type Block struct {
	NUMAAffinity []int           `json:"numaAffinity"`
	Type         v1.ResourceName `json:"type"`
	Size         uint64          `json:"size"`
}

func (b Block) nodes() topology.Mask { return topology.MaskOf(b.NUMAAffinity...) }

// containerBlocks are the blocks by pod UID and container name. One container's blocks share their NUMA nodes.
type containerBlocks map[string]map[string][]Block

type amounts map[v1.ResourceName]uint64

func (a amounts) blocks(nodes topology.Mask) []Block {
	var blocks []Block
	for _, kind := range slices.Sorted(maps.Keys(a)) {
		blocks = append(blocks, Block{NUMAAffinity: nodes.Nodes(), Type: kind, Size: a[kind]})
	}
	return blocks
}

// requested returns what a container asks for, or the whole pod if c is nil.
func requested(pod *v1.Pod, c *v1.Container) amounts {
	var requests v1.ResourceList
	if c != nil {
		requests = c.Resources.Requests
	} else {
		requests = helpers.PodRequests(pod, helpers.PodResourcesOptions{ExcludeOverhead: true, SkipPodLevelResources: true})
	}
	want := amounts{}
	for name, amount := range requests {
		if name == v1.ResourceMemory || strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix) {
			want[name] = uint64(amount.Value())
		}
	}
	return want
}

// A Policy is the topology.Provider of memory. Only Load and Save do I/O.
type Policy struct {
	all topology.Mask
	// idle is the accounting with nothing allocated.
	idle numaNodeMap

	mu       sync.Mutex
	assigned containerBlocks
}

// Needs reports whether a pod's memory is pinned.
func (p *Policy) Needs(pod *v1.Pod) bool { return spec.IsPinnable(pod) }

// Hints lists the NUMA nodes that have the memory for a container, or for the pod if c is nil.
func (p *Policy) Hints(pod *v1.Pod, c *v1.Container) map[string][]topology.Hint {
	p.mu.Lock()
	defer p.mu.Unlock()
	for each := range podspec.Containers(pod) {
		if blocks := p.assigned[string(pod.UID)][each.Name]; len(blocks) > 0 && (c == nil || c.Name == each.Name) {
			return map[string][]topology.Hint{string(v1.ResourceMemory): {{Nodes: blocks[0].nodes(), Preferred: true}}}
		}
	}
	return map[string][]topology.Hint{string(v1.ResourceMemory): p.hints(pod, c)}
}

func (p *Policy) hints(pod *v1.Pod, c *v1.Container) []topology.Hint {
	want, now := requested(pod, c), p.idle.with(p.assigned)
	hints, _ := topology.Hints(p.all, func(nodes topology.Mask) bool { return p.idle.hasFree(nodes, want) }, func(nodes topology.Mask) bool {
		fresh := maps.Clone(want)
		for _, block := range p.reusable(pod, c, nodes) {
			fresh[block.Type] -= min(block.Size, fresh[block.Type])
		}
		return now.mayGroup(nodes) && now.hasFree(nodes, fresh)
	})
	return hints
}

// reusable returns the blocks on these NUMA nodes of the init containers that end before c starts.
func (p *Policy) reusable(pod *v1.Pod, c *v1.Container, nodes topology.Mask) (reusable []*Block) {
	for earlier, role := range podspec.Containers(pod) {
		if c == nil || earlier.Name == c.Name {
			break
		}
		blocks := p.assigned[string(pod.UID)][earlier.Name]
		for i := range blocks {
			if role == podspec.Init && blocks[i].nodes() == nodes {
				reusable = append(reusable, &blocks[i])
			}
		}
	}
	return reusable
}

// Allocate gives a container its blocks.
func (p *Policy) Allocate(_ context.Context, pod *v1.Pod, c *v1.Container, affinity topology.Hint) error {
	uid, want := string(pod.UID), requested(pod, c)
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(want) == 0 || len(p.assigned[uid][c.Name]) > 0 {
		return nil
	}
	if _, role := podspec.Container(pod, c.Name); role == podspec.Init {
		// After a rebuild the app containers already have their blocks, which include what they reused.
		for _, app := range pod.Spec.Containers {
			if blocks := p.assigned[uid][app.Name]; len(blocks) > 0 {
				checkpoint.Put(p.assigned, uid, c.Name, amounts{v1.ResourceMemory: 0}.blocks(blocks[0].nodes()))
				return nil
			}
		}
	}
	hints := p.hints(pod, c)
	if len(hints) == 0 {
		return topology.Reject(topology.ReasonUnexpected, "no NUMA nodes with enough memory are available for container %s", c.Name)
	}
	missing := func(b topology.Hint) int { return (affinity.Nodes &^ b.Nodes).Count() }
	best := slices.MinFunc(hints, func(a, b topology.Hint) int {
		return cmp.Or(cmp.Compare(missing(a), missing(b)), cmp.Compare(a.Nodes.Count(), b.Nodes.Count()))
	})
	if affinity.Preferred && best.Nodes != affinity.Nodes && (missing(best) > 0 || !best.Preferred) {
		return topology.Reject(topology.ReasonUnexpected, "NUMA nodes %v lack the memory for container %s", affinity.Nodes.Nodes(), c.Name)
	}
	checkpoint.Put(p.assigned, uid, c.Name, want.blocks(best.Nodes))
	for _, block := range p.reusable(pod, c, best.Nodes) {
		reused := min(block.Size, want[block.Type])
		block.Size, want[block.Type] = block.Size-reused, want[block.Type]-reused
	}
	return nil
}

// Apply confines a container to the NUMA nodes of its blocks.
func (p *Policy) Apply(_ context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error {
	if blocks := p.Assigned(pod.UID, c.Name); len(blocks) > 0 {
		config.Linux.Resources.CpusetMems = cpuset.New(blocks[0].NUMAAffinity...).String()
	}
	return nil
}

// Assigned returns a container's blocks.
func (p *Policy) Assigned(uid types.UID, container string) []Block {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.assigned[string(uid)][container])
}

// Allocatable returns what each NUMA node has for containers when it is idle.
func (p *Policy) Allocatable() (blocks []Block) {
	for _, id := range p.all.Nodes() {
		sizes := amounts{}
		for kind, table := range p.idle[id].MemoryMap {
			if table.Allocatable > 0 {
				sizes[kind] = table.Allocatable
			}
		}
		blocks = append(blocks, sizes.blocks(topology.MaskOf(id))...)
	}
	return blocks
}

// Free releases a pod's blocks.
func (p *Policy) Free(uid types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.assigned, string(uid))
}

// Pods lists the pods that have blocks.
func (p *Policy) Pods() (uids []types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for uid := range p.assigned {
		uids = append(uids, types.UID(uid))
	}
	return uids
}
