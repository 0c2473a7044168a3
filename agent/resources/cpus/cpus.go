// Package cpus owns the static CPU policy: which containers have CPUs to
// themselves, and keeping all other containers off those.
package cpus

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/topology"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// Settings configure the policy.
type Settings struct {
	Options
	// Reserved is reservedSystemCPUs. If it is empty, ReservedCount CPUs are chosen.
	Reserved      cpuset.CPUSet
	ReservedCount int
}

// holdings are the exclusive CPUs by pod and container. An init container's may also be its successor's.
type holdings map[types.UID]map[string]cpuset.CPUSet

func (h holdings) set(uid types.UID, container string, cpus cpuset.CPUSet) {
	if h[uid] == nil {
		h[uid] = map[string]cpuset.CPUSet{}
	}
	h[uid][container] = cpus
}

func (h holdings) of(uid types.UID) cpuset.CPUSet {
	return cpuset.New().Union(slices.Collect(maps.Values(h[uid]))...)
}

// A Policy is the topology.Provider of CPUs. It does no I/O.
type Policy struct {
	layout
	reserved cpuset.CPUSet

	mu   sync.Mutex
	held holdings
	// unheld is all CPUs but the held ones.
	unheld cpuset.CPUSet
}

// New checks the settings against the machine.
func New(m *topology.Machine, s Settings) (*Policy, error) {
	p := &Policy{layout: newLayout(m, s.Options), reserved: s.Reserved, held: holdings{}}
	if p.unheld = p.all; p.reserved.IsEmpty() {
		p.reserved = p.reserve(s.ReservedCount)
	}
	switch {
	case p.reserved.IsEmpty():
		return nil, errors.New("cpuManagerPolicy: static needs a CPU that no container can take: set reservedSystemCPUs, or cpu in kubeReserved or systemReserved")
	case s.BySocket && len(p.sockets) > len(p.nodes):
		return nil, fmt.Errorf("cpuManagerPolicyOptions: align-by-socket needs a NUMA node for each socket, and the machine has %d for %d", len(p.nodes), len(p.sockets))
	}
	return p, nil
}

// Needs reports whether any of a pod's containers gets exclusive CPUs.
func (p *Policy) Needs(pod *v1.Pod) bool { return spec.HasExclusiveCPUs(pod) }

// Hints lists the NUMA nodes that have the CPUs for a container, or for the pod if c is nil.
func (p *Policy) Hints(pod *v1.Pod, c *v1.Container) map[string][]topology.Hint {
	p.mu.Lock()
	defer p.mu.Unlock()
	n, own := topology.Peak(pod, func(c *v1.Container) int { return spec.ExclusiveCPUs(pod, c) }), p.held.of(pod.UID)
	if c != nil {
		if n, own = spec.ExclusiveCPUs(pod, c), p.held[pod.UID][c.Name]; own.IsEmpty() {
			own = p.reusable(pod, c)
		}
	}
	if n == 0 {
		return nil
	}
	return map[string][]topology.Hint{string(v1.ResourceCPU): p.hints(p.free(), own, n)}
}

// Allocate gives a container its exclusive CPUs, if it is to have any.
func (p *Policy) Allocate(_ context.Context, pod *v1.Pod, c *v1.Container, affinity topology.Hint) error {
	n := spec.ExclusiveCPUs(pod, c)
	p.mu.Lock()
	defer p.mu.Unlock()
	if n == 0 || !p.held[pod.UID][c.Name].IsEmpty() {
		return nil
	}
	own := p.reusable(pod, c)
	usable := p.free().Union(own)
	switch {
	case p.FullCores && n%p.threads != 0:
		return topology.Refuse(topology.ReasonSMT, "SMT Alignment Error: container %s requested %d CPUs, which is not a multiple of the %d in a core", c.Name, n, p.threads)
	case p.FullCores && n > usable.Size():
		return topology.Refuse(topology.ReasonSMT, "SMT Alignment Error: not enough free physical CPUs: container %s requested %d, and whole free cores have %d", c.Name, n, usable.Size())
	case n > usable.Size():
		return topology.Refuse(topology.ReasonUnexpected, "not enough cpus available to satisfy request: container %s requested %d, and %d are free", c.Name, n, usable.Size())
	}
	near := usable
	if affinity.Nodes != 0 {
		near = p.on(affinity.Nodes, p.all)
	} else if !own.IsEmpty() && !p.AcrossNUMA {
		near = p.on(p.nodesOf(own), p.all)
	}
	if p.BySocket {
		near, _ = p.sockets.touching(near)
	}
	taken := cpuset.New()
	for _, source := range []cpuset.CPUSet{own.Intersection(near), usable.Intersection(near), own, usable} {
		taken = taken.Union(p.pick(source.Difference(taken), n-taken.Size()))
	}
	p.held.set(pod.UID, c.Name, taken)
	p.unheld = p.unheld.Difference(taken)
	return nil
}

// free returns the CPUs that can be given out.
func (p *Policy) free() cpuset.CPUSet {
	free := p.unheld.Difference(p.reserved)
	if p.FullCores {
		return p.cores.whole(free)
	}
	return free
}

// reusable returns the CPUs that a pod holds only for containers that never run beside c.
func (p *Policy) reusable(pod *v1.Pod, c *v1.Container) cpuset.CPUSet {
	_, mine := podspec.Container(pod, c.Name)
	cpus, earlier := p.held.of(pod.UID), true
	for other, role := range podspec.Containers(pod) {
		earlier = earlier && other.Name != c.Name
		// Of any two containers, the earlier one is in the way unless it runs to its end.
		if earlier && role != podspec.Init || !earlier && mine != podspec.Init {
			cpus = cpus.Difference(p.held[pod.UID][other.Name])
		}
	}
	return cpus
}

// Apply pins a container to its own CPUs or to the shared ones.
func (p *Policy) Apply(_ context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error {
	p.Pin(pod.UID, c.Name, config.Linux.Resources)
	return nil
}

// Pin sets the CPUs that a container may use now, and reports whether they are its own.
// Then it has no quota either: that could only throttle it.
func (p *Policy) Pin(uid types.UID, container string, r *rt.LinuxContainerResources) (exclusive bool) {
	if own := p.Held(uid, container); !own.IsEmpty() {
		r.CpusetCpus, r.CpuQuota = own.String(), -1
		return true
	}
	r.CpusetCpus = p.Shared().String()
	return false
}

// Held returns a container's exclusive CPUs.
func (p *Policy) Held(uid types.UID, container string) cpuset.CPUSet {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.held[uid][container]
}

// Shared returns the CPUs of every container that has none of its own.
func (p *Policy) Shared() cpuset.CPUSet {
	p.mu.Lock()
	defer p.mu.Unlock()
	if pool := p.pool(); !pool.IsEmpty() {
		return pool
	}
	// To a runtime no CPUs means all of them, the exclusive ones too.
	return p.reserved
}

func (p *Policy) pool() cpuset.CPUSet {
	if p.StrictReservation {
		return p.unheld.Difference(p.reserved)
	}
	return p.unheld
}

// Allocatable returns the CPUs that a container could have to itself on an idle node.
func (p *Policy) Allocatable() cpuset.CPUSet { return p.all.Difference(p.reserved) }

// Free returns a pod's CPUs to the shared pool.
func (p *Policy) Free(uid types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unheld = p.unheld.Union(p.held.of(uid))
	delete(p.held, uid)
}

// Pods lists the pods that have exclusive CPUs.
func (p *Policy) Pods() []types.UID {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.held))
}
