// Package memory owns the Static memory policy: the NUMA nodes that the memory
// and huge pages of each Guaranteed container come from.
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
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/topology"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// A Block is an amount of one kind of memory, in bytes, on some NUMA nodes. That of
// an init container shrinks by what its successors take over, so that blocks add up.
type Block struct {
	NUMAAffinity []int           `json:"numaAffinity"`
	Type         v1.ResourceName `json:"type"`
	Size         uint64          `json:"size"`
}

func (b Block) nodes() topology.Mask { return topology.MaskOf(b.NUMAAffinity...) }

// holdings are the blocks by pod UID and container. A container's are all on the same nodes.
type holdings map[string]map[string][]Block

func (h holdings) set(uid, container string, blocks []Block) {
	if h[uid] == nil {
		h[uid] = map[string][]Block{}
	}
	h[uid][container] = blocks
}

type amounts map[v1.ResourceName]uint64

func (a amounts) blocks(nodes topology.Mask) []Block {
	var blocks []Block
	for _, kind := range slices.Sorted(maps.Keys(a)) {
		blocks = append(blocks, Block{NUMAAffinity: nodes.Nodes(), Type: kind, Size: a[kind]})
	}
	return blocks
}

func isMemory(name v1.ResourceName) bool {
	return name == v1.ResourceMemory || strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
}

// requested returns what a container asks for, or the whole pod if c is nil.
func requested(pod *v1.Pod, c *v1.Container) amounts {
	want := amounts{}
	for each := range podspec.Containers(pod) {
		for name := range each.Resources.Requests {
			size := func(c *v1.Container) uint64 { return uint64(new(c.Resources.Requests[name]).Value()) }
			switch {
			case !isMemory(name):
			case c == nil:
				want[name] = topology.Peak(pod, size)
			case c.Name == each.Name:
				want[name] = size(c)
			}
		}
	}
	return want
}

// A Policy is the topology.Provider of memory. It does no I/O.
type Policy struct {
	all topology.Mask
	// idle is the machine with nothing given out.
	idle books

	mu   sync.Mutex
	held holdings
}

// Needs reports whether a pod's memory is pinned.
func (p *Policy) Needs(pod *v1.Pod) bool { return spec.IsPinnable(pod) }

// Hints lists the NUMA nodes that have the memory for a container, or for the pod if c is nil.
func (p *Policy) Hints(pod *v1.Pod, c *v1.Container) map[string][]topology.Hint {
	p.mu.Lock()
	defer p.mu.Unlock()
	for each := range podspec.Containers(pod) {
		if blocks := p.held[string(pod.UID)][each.Name]; len(blocks) > 0 && (c == nil || c.Name == each.Name) {
			return map[string][]topology.Hint{string(v1.ResourceMemory): {{Nodes: blocks[0].nodes(), Preferred: true}}}
		}
	}
	return map[string][]topology.Hint{string(v1.ResourceMemory): p.hints(pod, c)}
}

func (p *Policy) hints(pod *v1.Pod, c *v1.Container) []topology.Hint {
	want, now := requested(pod, c), p.idle.with(p.held)
	return topology.Hints(p.all, func(nodes topology.Mask) bool { return p.idle.covers(nodes, want) }, func(nodes topology.Mask) bool {
		fresh := maps.Clone(want)
		for _, block := range p.spare(pod, c, nodes) {
			fresh[block.Type] -= min(block.Size, fresh[block.Type])
		}
		return now.mayGroup(nodes) && now.covers(nodes, fresh)
	})
}

// spare returns the blocks on these nodes of the init containers that have ended when c starts.
func (p *Policy) spare(pod *v1.Pod, c *v1.Container, nodes topology.Mask) (spare []*Block) {
	for earlier, role := range podspec.Containers(pod) {
		if c == nil || earlier.Name == c.Name {
			break
		}
		blocks := p.held[string(pod.UID)][earlier.Name]
		for i := range blocks {
			if role == podspec.Init && blocks[i].nodes() == nodes {
				spare = append(spare, &blocks[i])
			}
		}
	}
	return spare
}

// Allocate gives a container its blocks.
func (p *Policy) Allocate(_ context.Context, pod *v1.Pod, c *v1.Container, affinity topology.Hint) error {
	uid, want := string(pod.UID), requested(pod, c)
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(want) == 0 || len(p.held[uid][c.Name]) > 0 {
		return nil
	}
	if _, role := podspec.Container(pod, c.Name); role == podspec.Init {
		// After a rebuild the app containers come first, and have already taken over.
		for _, app := range pod.Spec.Containers {
			if blocks := p.held[uid][app.Name]; len(blocks) > 0 {
				p.held.set(uid, c.Name, amounts{v1.ResourceMemory: 0}.blocks(blocks[0].nodes()))
				return nil
			}
		}
	}
	hints := p.hints(pod, c)
	if len(hints) == 0 {
		return topology.Refuse(topology.ReasonUnexpected, "no NUMA nodes with enough memory are available for container %s", c.Name)
	}
	left := func(h topology.Hint) int { return (affinity.Nodes &^ h.Nodes).Count() }
	best := slices.MinFunc(hints, func(a, b topology.Hint) int {
		return cmp.Or(cmp.Compare(left(a), left(b)), cmp.Compare(a.Nodes.Count(), b.Nodes.Count()))
	})
	if affinity.Preferred && best.Nodes != affinity.Nodes && (left(best) > 0 || !best.Preferred) {
		return topology.Refuse(topology.ReasonUnexpected, "NUMA nodes %v lack the memory for container %s", affinity.Nodes.Nodes(), c.Name)
	}
	p.held.set(uid, c.Name, want.blocks(best.Nodes))
	for _, block := range p.spare(pod, c, best.Nodes) {
		reused := min(block.Size, want[block.Type])
		block.Size, want[block.Type] = block.Size-reused, want[block.Type]-reused
	}
	return nil
}

// Apply confines a container to the NUMA nodes of its blocks.
func (p *Policy) Apply(_ context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error {
	if blocks := p.Held(pod.UID, c.Name); len(blocks) > 0 {
		config.Linux.Resources.CpusetMems = cpuset.New(blocks[0].NUMAAffinity...).String()
	}
	return nil
}

// Held returns a container's blocks.
func (p *Policy) Held(uid types.UID, container string) []Block {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.held[string(uid)][container])
}

// Allocatable returns what each NUMA node has for containers when it is idle.
func (p *Policy) Allocatable() (blocks []Block) {
	for _, id := range p.all.Nodes() {
		has := amounts{}
		for kind, account := range p.idle[id].MemoryMap {
			if account.Allocatable > 0 {
				has[kind] = account.Allocatable
			}
		}
		blocks = append(blocks, has.blocks(topology.MaskOf(id))...)
	}
	return blocks
}

// Free takes back a pod's blocks.
func (p *Policy) Free(uid types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.held, string(uid))
}

// Pods lists the pods that have blocks.
func (p *Policy) Pods() (uids []types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for uid := range p.held {
		uids = append(uids, types.UID(uid))
	}
	return uids
}
