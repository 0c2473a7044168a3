// Package cpus is the static CPU policy: it allocates exclusive CPUs to containers, and keeps all
// other containers in the shared pool. Stock's counterpart is the CPU manager.
package cpus

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/checkpoint"
	"keelson/agent/resources/topology"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// Settings are the options of the policy and the CPUs that it reserves.
type Settings struct {
	Options
	// Reserved is reservedSystemCPUs. If it is empty, ReservedCount CPUs are chosen.
	Reserved      cpuset.CPUSet
	ReservedCount int
}

// assignments are the exclusive CPUs by pod and container. A later container may reuse an init container's.
type assignments map[types.UID]map[string]cpuset.CPUSet

func (a assignments) of(uid types.UID) cpuset.CPUSet {
	return cpuset.New().Union(slices.Collect(maps.Values(a[uid]))...)
}

// A Policy is the topology.Provider of CPUs. Only Load and Save do I/O.
type Policy struct {
	picker
	reserved cpuset.CPUSet

	mu       sync.Mutex
	assigned assignments
	// unassigned is every CPU that is not exclusive to a container, reserved ones included.
	unassigned cpuset.CPUSet
}

// New checks the settings against the machine.
func New(m *topology.Machine, s Settings) (*Policy, error) {
	p := &Policy{picker: newPicker(m, s.Options), reserved: s.Reserved, assigned: assignments{}}
	if p.unassigned = p.all; p.reserved.IsEmpty() {
		p.reserved = p.reserve(s.ReservedCount)
	}
	switch {
	case p.reserved.IsEmpty():
		return nil, errors.New("cpuManagerPolicy: static needs a CPU that no container can take: set reservedSystemCPUs, or cpu in kubeReserved or systemReserved")
	case s.AlignBySocket && len(p.sockets) > len(p.nodes):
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
	n, own := podCPUs(pod), p.assigned.of(pod.UID)
	if c != nil {
		if n, own = spec.ExclusiveCPUs(pod, c), p.assigned[pod.UID][c.Name]; own.IsEmpty() {
			own = p.reusable(pod, c)
		}
	}
	if n == 0 {
		return nil
	}
	return map[string][]topology.Hint{string(v1.ResourceCPU): p.hints(p.available(), own, n)}
}

// podCPUs returns the most exclusive CPUs that a pod's containers have at one time. An init
// container runs together with the sidecars before it, and with nothing else.
func podCPUs(pod *v1.Pod) int {
	var longRunning, peak int
	for c, role := range podspec.Containers(pod) {
		switch role {
		case podspec.Init:
			peak = max(peak, longRunning+spec.ExclusiveCPUs(pod, c))
		case podspec.Sidecar, podspec.App:
			longRunning += spec.ExclusiveCPUs(pod, c)
		}
	}
	return max(peak, longRunning)
}

// Allocate gives a container its exclusive CPUs, if it is to have any.
func (p *Policy) Allocate(_ context.Context, pod *v1.Pod, c *v1.Container, affinity topology.Hint) error {
	n := spec.ExclusiveCPUs(pod, c)
	p.mu.Lock()
	defer p.mu.Unlock()
	if n == 0 || !p.assigned[pod.UID][c.Name].IsEmpty() {
		return nil
	}
	own := p.reusable(pod, c)
	usable := p.available().Union(own)
	switch {
	case p.FullPCPUsOnly && n%p.threads != 0:
		return topology.Reject(topology.ReasonSMT, "SMT Alignment Error: container %s requested %d CPUs, which is not a multiple of the %d in a core", c.Name, n, p.threads)
	case p.FullPCPUsOnly && n > usable.Size():
		return topology.Reject(topology.ReasonSMT, "SMT Alignment Error: not enough free physical CPUs: container %s requested %d, and whole free cores have %d", c.Name, n, usable.Size())
	case n > usable.Size():
		return topology.Reject(topology.ReasonUnexpected, "not enough cpus available to satisfy request: container %s requested %d, and %d are free", c.Name, n, usable.Size())
	}
	aligned := usable
	if affinity.Nodes != 0 {
		aligned = p.onNodes(affinity.Nodes)
	} else if !own.IsEmpty() && !p.DistributeAcrossNUMA {
		aligned = p.onNodes(p.nodesOf(own))
	}
	if p.AlignBySocket {
		aligned, _ = p.sockets.intersecting(aligned)
	}
	taken := cpuset.New()
	for _, source := range []cpuset.CPUSet{own.Intersection(aligned), usable.Intersection(aligned), own, usable} {
		taken = taken.Union(p.pick(source.Difference(taken), n-taken.Size()))
	}
	checkpoint.Put(p.assigned, pod.UID, c.Name, taken)
	p.unassigned = p.unassigned.Difference(taken)
	return nil
}

// available returns the CPUs that can be allocated now.
func (p *Policy) available() cpuset.CPUSet {
	free := p.unassigned.Difference(p.reserved)
	if p.FullPCPUsOnly {
		return p.cores.whole(free)
	}
	return free
}

// reusable returns the pod's CPUs that are assigned only to containers that never run at the same time as c.
func (p *Policy) reusable(pod *v1.Pod, c *v1.Container) cpuset.CPUSet {
	_, ownRole := podspec.Container(pod, c.Name)
	cpus, earlier := p.assigned.of(pod.UID), true
	for other, role := range podspec.Containers(pod) {
		earlier = earlier && other.Name != c.Name
		// Two containers overlap unless the earlier one is a regular init container.
		if earlier && role != podspec.Init || !earlier && ownRole != podspec.Init {
			cpus = cpus.Difference(p.assigned[pod.UID][other.Name])
		}
	}
	return cpus
}

// Apply pins a container to its own CPUs or to the shared ones.
func (p *Policy) Apply(_ context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error {
	p.Pin(pod.UID, c.Name, config.Linux.Resources)
	return nil
}

// Pin sets a container's current cpuset in r, and reports whether it is exclusive. An exclusive
// container gets no CFS quota, which could only throttle it.
func (p *Policy) Pin(uid types.UID, container string, r *rt.LinuxContainerResources) (exclusive bool) {
	if own := p.Assigned(uid, container); !own.IsEmpty() {
		r.CpusetCpus, r.CpuQuota = own.String(), -1
		return true
	}
	r.CpusetCpus = p.Shared().String()
	return false
}

// Assigned returns a container's exclusive CPUs.
func (p *Policy) Assigned(uid types.UID, container string) cpuset.CPUSet {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.assigned[uid][container]
}

// Shared returns the cpuset of the containers that have no exclusive CPUs.
func (p *Policy) Shared() cpuset.CPUSet {
	p.mu.Lock()
	defer p.mu.Unlock()
	if pool := p.pool(); !pool.IsEmpty() {
		return pool
	}
	// A runtime takes an empty cpuset to mean all CPUs, the exclusive ones too.
	return p.reserved
}

func (p *Policy) pool() cpuset.CPUSet {
	if p.StrictReservation {
		return p.unassigned.Difference(p.reserved)
	}
	return p.unassigned
}

// Allocatable returns the CPUs that can be exclusive, whether or not they are.
func (p *Policy) Allocatable() cpuset.CPUSet { return p.all.Difference(p.reserved) }

// Free returns a pod's CPUs to the shared pool.
func (p *Policy) Free(uid types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unassigned = p.unassigned.Union(p.assigned.of(uid))
	delete(p.assigned, uid)
}

// Pods lists the pods that have exclusive CPUs.
func (p *Policy) Pods() []types.UID {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.assigned))
}

// Options are cpuManagerPolicyOptions.
type Options struct {
	FullPCPUsOnly, DistributeAcrossNUMA, AlignBySocket, DistributeAcrossCores, StrictReservation, AlignByUncoreCache bool
}

// ParseOptions reads cpuManagerPolicyOptions.
func ParseOptions(settings map[string]string) (Options, error) {
	const (
		fullCores   = "full-pcpus-only"
		acrossNUMA  = "distribute-cpus-across-numa"
		acrossCores = "distribute-cpus-across-cores"
		byCache     = "prefer-align-cpus-by-uncorecache"
	)
	var o Options
	known := map[string]*bool{
		fullCores: &o.FullPCPUsOnly, acrossNUMA: &o.DistributeAcrossNUMA, acrossCores: &o.DistributeAcrossCores, byCache: &o.AlignByUncoreCache,
		"align-by-socket": &o.AlignBySocket, "strict-cpu-reservation": &o.StrictReservation,
	}
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		if known[name] == nil {
			return o, fmt.Errorf("unknown option %q, want one of %s", name, strings.Join(slices.Sorted(maps.Keys(known)), ", "))
		}
		var err error
		if *known[name], err = strconv.ParseBool(settings[name]); err != nil {
			return o, fmt.Errorf("%s: got %q, want true or false", name, settings[name])
		}
	}
	for _, pair := range [][2]string{{fullCores, acrossCores}, {acrossNUMA, acrossCores}, {byCache, acrossCores}, {byCache, acrossNUMA}} {
		if *known[pair[0]] && *known[pair[1]] {
			return o, fmt.Errorf("%s and %s cannot both be true", pair[0], pair[1])
		}
	}
	return o, nil
}
