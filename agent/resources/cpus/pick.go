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

// within returns the free part of each group that has one, the smallest first.
func (l level) within(free cpuset.CPUSet) level {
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

// touching returns the CPUs of the groups that have any of these, and the number of those groups.
func (l level) touching(cpus cpuset.CPUSet) (cpuset.CPUSet, int) {
	groups := slices.DeleteFunc(slices.Clone(l), func(group cpuset.CPUSet) bool { return group.Intersection(cpus).IsEmpty() })
	return cpuset.New().Union(groups...), len(groups)
}

// A layout chooses CPUs. It holds no state.
type layout struct {
	Options
	machine               *topology.Machine
	all                   cpuset.CPUSet
	sockets, nodes, cores level
	// levels run from the largest groups down to the cores.
	levels  []level
	threads int // per core
}

func newLayout(m *topology.Machine, o Options) layout {
	l := layout{
		Options: o, machine: m,
		sockets: levelOf(m, func(c topology.CPU) int { return c.Socket }),
		nodes:   levelOf(m, func(c topology.CPU) int { return c.Node }),
		cores:   levelOf(m, func(c topology.CPU) int { return c.Core }),
	}
	l.all, l.threads = cpuset.New().Union(l.cores...), len(m.CPUs)/len(l.cores)
	l.levels = []level{l.nodes, l.sockets}
	if o.ByCache {
		l.levels = append(l.levels, levelOf(m, func(c topology.CPU) int { return c.Cache }))
	}
	slices.SortStableFunc(l.levels, func(a, b level) int { return cmp.Compare(len(a), len(b)) })
	l.levels = append(l.levels, l.cores)
	return l
}

// on returns those of the CPUs that are on these NUMA nodes.
func (l layout) on(nodes topology.Mask, cpus cpuset.CPUSet) cpuset.CPUSet {
	var ids []int
	for _, cpu := range l.machine.CPUs {
		if nodes.Has(cpu.Node) && cpus.Contains(cpu.ID) {
			ids = append(ids, cpu.ID)
		}
	}
	return cpuset.New(ids...)
}

func (l layout) nodesOf(cpus cpuset.CPUSet) (nodes topology.Mask) {
	for _, cpu := range l.machine.CPUs {
		if cpus.Contains(cpu.ID) {
			nodes |= topology.MaskOf(cpu.Node)
		}
	}
	return nodes
}

// pick returns n of the free CPUs, or all of them if there are no more.
func (l layout) pick(free cpuset.CPUSet, n int) cpuset.CPUSet {
	if l.AcrossNUMA && n > 0 {
		if taken, ok := l.distribute(free, n); ok {
			return taken
		}
	}
	return l.pack(l.levels, free, n)
}

// pack takes the groups that it can use up, and the rest from the fullest group
// that has room, so that the emptier ones stay whole for larger requests.
func (l layout) pack(levels []level, free cpuset.CPUSet, n int) cpuset.CPUSet {
	switch {
	case n >= free.Size():
		return free
	case n == 0 || len(levels) == 0:
		return cpuset.New(free.List()[:n]...)
	case len(levels) == 1 && l.AcrossCores:
		return l.spread(free, n)
	}
	taken := cpuset.New()
	for _, group := range levels[0].within(levels[0].whole(free)) {
		if taken.Size()+group.Size() <= n {
			taken = taken.Union(group)
		}
	}
	for taken.Size() < n {
		rest, parts := n-taken.Size(), levels[0].within(free.Difference(taken))
		i := slices.IndexFunc(parts, func(part cpuset.CPUSet) bool {
			return part.Size() >= rest && l.cores.whole(part).Size() >= rest-rest%l.threads
		})
		if i < 0 {
			i = slices.IndexFunc(parts, func(part cpuset.CPUSet) bool { return part.Size() >= min(rest, parts[len(parts)-1].Size()) })
		}
		taken = taken.Union(l.pack(levels[1:], parts[i], rest))
	}
	return taken
}

// spread takes each CPU from the core that has the most left.
func (l layout) spread(free cpuset.CPUSet, n int) cpuset.CPUSet {
	taken := cpuset.New()
	for range n {
		core := slices.MaxFunc(l.cores.within(free.Difference(taken)), func(a, b cpuset.CPUSet) int { return cmp.Compare(a.Size(), b.Size()) })
		taken = taken.Union(cpuset.New(core.List()[0]))
	}
	return taken
}

// distribute takes equal parts from the fewest NUMA nodes that allow it, the emptiest first.
func (l layout) distribute(free cpuset.CPUSet, n int) (cpuset.CPUSet, bool) {
	unit := 1
	if l.FullCores && n%l.threads == 0 {
		unit = l.threads
	}
	nodes := l.nodes.within(free)
	slices.SortStableFunc(nodes, func(a, b cpuset.CPUSet) int { return cmp.Compare(b.Size(), a.Size()) })
	for k := 1; k <= len(nodes); k++ {
		taken := cpuset.New()
		for i, node := range nodes[:k] {
			// The first nodes take one unit more where k does not divide the request.
			taken = taken.Union(l.pack(l.levels, node, (n/unit+k-1-i)/k*unit))
		}
		if taken.Size() == n {
			return taken, true
		}
	}
	return cpuset.New(), false
}

// reserve chooses the CPUs that are kept for the system. Stock checks its own choice
// against the checkpoint, and where it spreads over cores it takes the lowest numbers.
func (l layout) reserve(n int) cpuset.CPUSet {
	if l.AcrossCores {
		return l.pack(l.levels[:len(l.levels)-1], l.all, n)
	}
	return l.pick(l.all, n)
}

// hints lists the sets of NUMA nodes that have all of the pod's own CPUs, and n with the free ones.
func (l layout) hints(free, own cpuset.CPUSet, n int) []topology.Hint {
	all, must := l.nodesOf(l.all), l.nodesOf(own)
	fewest, hints := all.Count(), []topology.Hint{}
	for nodes := range all.Subsets() {
		total, usable := 0, 0
		for _, cpu := range l.machine.CPUs {
			if nodes.Has(cpu.Node) {
				if total++; free.Contains(cpu.ID) || own.Contains(cpu.ID) {
					usable++
				}
			}
		}
		if total >= n {
			fewest = min(fewest, nodes.Count())
		}
		if usable >= n && must&^nodes == 0 {
			hints = append(hints, topology.Hint{Nodes: nodes})
		}
	}
	for i, hint := range hints {
		hints[i].Preferred = hint.Nodes.Count() == fewest
		if l.BySocket && !hints[i].Preferred {
			perSocket := len(l.nodes) / len(l.sockets)
			_, sockets := l.sockets.touching(l.on(hint.Nodes, l.all))
			hints[i].Preferred = sockets == (fewest+perSocket-1)/perSocket
		}
	}
	return hints
}
