package cpus

import (
	"cmp"
	"slices"

	"k8s.io/utils/cpuset"

	"keelson/agent/resources/topology"
)

// A level divides the machine's CPUs into groups: its sockets, NUMA nodes, caches or cores.
// The groups are in the order of their numbers.
type level []cpuset.CPUSet

func levelOf(m *topology.Machine, key func(topology.CPU) int) level {
	sorted := slices.Clone(m.CPUs)
	slices.SortStableFunc(sorted, func(a, b topology.CPU) int { return cmp.Compare(key(a), key(b)) })
	var groups level
	var ids []int
	for i, cpu := range sorted {
		if ids = append(ids, cpu.ID); i+1 == len(sorted) || key(sorted[i+1]) != key(cpu) {
			groups, ids = append(groups, cpuset.New(ids...)), nil
		}
	}
	return groups
}

// freeParts returns the free CPUs of each group that has any, the smallest set first.
func (l level) freeParts(free cpuset.CPUSet) level {
	var parts level
	for _, group := range l {
		if part := group.Intersection(free); !part.IsEmpty() {
			parts = append(parts, part)
		}
	}
	slices.SortStableFunc(parts, func(a, b cpuset.CPUSet) int { return cmp.Compare(a.Size(), b.Size()) })
	return parts
}

// whole returns the CPUs of the groups that are entirely free.
func (l level) whole(free cpuset.CPUSet) cpuset.CPUSet {
	return cpuset.New().Union(slices.DeleteFunc(slices.Clone(l), func(group cpuset.CPUSet) bool { return !group.IsSubsetOf(free) })...)
}

// intersecting returns all CPUs of the groups that contain any of cpus, and the number of those groups.
func (l level) intersecting(cpus cpuset.CPUSet) (cpuset.CPUSet, int) {
	groups := slices.DeleteFunc(slices.Clone(l), func(group cpuset.CPUSet) bool { return group.Intersection(cpus).IsEmpty() })
	return cpuset.New().Union(groups...), len(groups)
}

// A picker chooses CPUs by the machine's topology and the policy's options. It holds no allocations.
type picker struct {
	Options
	machine               *topology.Machine
	all                   cpuset.CPUSet
	sockets, nodes, cores level
	// levels run from the largest groups down to the cores.
	levels  []level
	threads int // per core
}

func newPicker(m *topology.Machine, o Options) picker {
	p := picker{
		Options: o, machine: m,
		sockets: levelOf(m, func(c topology.CPU) int { return c.Socket }),
		nodes:   levelOf(m, func(c topology.CPU) int { return c.Node }),
		cores:   levelOf(m, func(c topology.CPU) int { return c.Core }),
	}
	p.all, p.threads = cpuset.New().Union(p.cores...), len(m.CPUs)/len(p.cores)
	p.levels = []level{p.nodes, p.sockets}
	if o.AlignByUncoreCache {
		p.levels = append(p.levels, levelOf(m, func(c topology.CPU) int { return c.Cache }))
	}
	slices.SortStableFunc(p.levels, func(a, b level) int { return cmp.Compare(len(a), len(b)) })
	p.levels = append(p.levels, p.cores)
	return p
}

func (p picker) onNodes(nodes topology.Mask) cpuset.CPUSet {
	var ids []int
	for _, cpu := range p.machine.CPUs {
		if nodes.Has(cpu.Node) {
			ids = append(ids, cpu.ID)
		}
	}
	return cpuset.New(ids...)
}

func (p picker) nodesOf(cpus cpuset.CPUSet) (nodes topology.Mask) {
	for _, cpu := range p.machine.CPUs {
		if cpus.Contains(cpu.ID) {
			nodes |= topology.MaskOf(cpu.Node)
		}
	}
	return nodes
}

// pick returns n of the free CPUs, or all of them if there are no more.
func (p picker) pick(free cpuset.CPUSet, n int) cpuset.CPUSet {
	if p.DistributeAcrossNUMA && n > 0 {
		if taken, ok := p.distribute(free, n); ok {
			return taken
		}
	}
	return p.pack(p.levels, free, n)
}

// pack first takes whole free groups that fit in the request. It takes the rest from the fullest
// group that has enough, so that emptier groups stay whole for larger requests.
func (p picker) pack(levels []level, free cpuset.CPUSet, n int) cpuset.CPUSet {
	switch {
	case n >= free.Size():
		return free
	case n == 0 || len(levels) == 0:
		return cpuset.New(free.List()[:n]...)
	case len(levels) == 1 && p.DistributeAcrossCores:
		return p.spread(free, n)
	}
	taken := cpuset.New()
	for _, group := range levels[0].freeParts(levels[0].whole(free)) {
		if taken.Size()+group.Size() <= n {
			taken = taken.Union(group)
		}
	}
	for taken.Size() < n {
		rest, parts := n-taken.Size(), levels[0].freeParts(free.Difference(taken))
		i := slices.IndexFunc(parts, func(part cpuset.CPUSet) bool {
			return part.Size() >= rest && p.cores.whole(part).Size() >= rest-rest%p.threads
		})
		if i < 0 {
			i = slices.IndexFunc(parts, func(part cpuset.CPUSet) bool { return part.Size() >= min(rest, parts[len(parts)-1].Size()) })
		}
		taken = taken.Union(p.pack(levels[1:], parts[i], rest))
	}
	return taken
}

// spread takes each CPU from the core that has the most left.
func (p picker) spread(free cpuset.CPUSet, n int) cpuset.CPUSet {
	taken := cpuset.New()
	for range n {
		core := slices.MaxFunc(p.cores.freeParts(free.Difference(taken)), func(a, b cpuset.CPUSet) int { return cmp.Compare(a.Size(), b.Size()) })
		taken = taken.Union(cpuset.New(core.List()[0]))
	}
	return taken
}

// distribute takes equal parts from the fewest NUMA nodes that allow it, the emptiest first.
func (p picker) distribute(free cpuset.CPUSet, n int) (cpuset.CPUSet, bool) {
	unit := 1
	if p.FullPCPUsOnly && n%p.threads == 0 {
		unit = p.threads
	}
	nodes := p.nodes.freeParts(free)
	slices.SortStableFunc(nodes, func(a, b cpuset.CPUSet) int { return cmp.Compare(b.Size(), a.Size()) })
	for k := 1; k <= len(nodes); k++ {
		taken := cpuset.New()
		for i, node := range nodes[:k] {
			// The first nodes take one unit more where k does not divide the request.
			taken = taken.Union(p.pack(p.levels, node, (n/unit+k-1-i)/k*unit))
		}
		if taken.Size() == n {
			return taken, true
		}
	}
	return cpuset.New(), false
}

// reserve chooses the CPUs that are reserved for the system. The choice must equal stock's, which
// stock checks against the checkpoint: with distribute-cpus-across-cores, it takes the lowest numbers.
func (p picker) reserve(n int) cpuset.CPUSet {
	if p.DistributeAcrossCores {
		return p.pack(p.levels[:len(p.levels)-1], p.all, n)
	}
	return p.pick(p.all, n)
}

// hints lists the sets of NUMA nodes that contain all of own, and n CPUs in free and own together.
func (p picker) hints(free, own cpuset.CPUSet, n int) []topology.Hint {
	all, required := p.nodesOf(p.all), p.nodesOf(own)
	count := func(nodes topology.Mask, cpus cpuset.CPUSet) (total int) {
		for _, cpu := range p.machine.CPUs {
			if nodes.Has(cpu.Node) && cpus.Contains(cpu.ID) {
				total++
			}
		}
		return total
	}
	usable := free.Union(own)
	hints, fewest := topology.Hints(all,
		func(nodes topology.Mask) bool { return count(nodes, p.all) >= n },
		func(nodes topology.Mask) bool { return required&^nodes == 0 && count(nodes, usable) >= n })
	for i, hint := range hints {
		if p.AlignBySocket && !hint.Preferred {
			perSocket := len(p.nodes) / len(p.sockets)
			_, sockets := p.sockets.intersecting(p.onNodes(hint.Nodes))
			hints[i].Preferred = sockets == (fewest+perSocket-1)/perSocket
		}
	}
	return hints
}
