package topology

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
)

// The values of topologyManagerPolicy.
const (
	None           = "none"
	BestEffort     = "best-effort"
	Restricted     = "restricted"
	SingleNUMANode = "single-numa-node"
)

// defaultMaxNodes limits the work of merging hints, which doubles with each NUMA node.
const defaultMaxNodes = 8

// Options are topologyManagerPolicyOptions.
type Options struct {
	PreferClosest bool
	MaxNodes      int
}

// ParseOptions reads topologyManagerPolicyOptions.
func ParseOptions(settings map[string]string) (Options, error) {
	o := Options{MaxNodes: defaultMaxNodes}
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		var err error
		switch value := settings[name]; name {
		case "prefer-closest-numa-nodes":
			if o.PreferClosest, err = strconv.ParseBool(value); err != nil {
				return o, fmt.Errorf("%s: got %q, want true or false", name, value)
			}
		case "max-allowable-numa-nodes":
			if o.MaxNodes, err = strconv.Atoi(value); err != nil || o.MaxNodes < defaultMaxNodes {
				return o, fmt.Errorf("%s: got %q, want a number of at least %d", name, value, defaultMaxNodes)
			}
		default:
			return o, fmt.Errorf("unknown option %q, want max-allowable-numa-nodes or prefer-closest-numa-nodes", name)
		}
	}
	return o, nil
}

// A Policy chooses the NUMA nodes that suit all of a container's resources.
type Policy struct {
	name          string
	preferClosest bool
	machine       *Machine
}

// NewPolicy returns one of the policies other than None.
func NewPolicy(name string, o Options, m *Machine) (*Policy, error) {
	if len(m.Nodes) > o.MaxNodes {
		return nil, fmt.Errorf("topologyManagerPolicy: the machine has %d NUMA nodes, more than %d; raise max-allowable-numa-nodes in topologyManagerPolicyOptions", len(m.Nodes), o.MaxNodes)
	}
	for _, node := range m.Nodes {
		if o.PreferClosest && len(node.Distances) != len(m.Nodes) {
			return nil, fmt.Errorf("topologyManagerPolicyOptions: prefer-closest-numa-nodes: the kernel gives NUMA node %d %d distances for %d nodes", node.ID, len(node.Distances), len(m.Nodes))
		}
	}
	return &Policy{name: name, preferClosest: o.PreferClosest, machine: m}, nil
}

// Merge returns the best NUMA nodes for all resources together, and whether the policy admits the pod with them.
func (p *Policy) Merge(hints map[string][]Hint) (best Hint, admit bool) {
	if len(hints) == 0 {
		return Hint{Preferred: true}, true
	}
	if preferred := p.preferredByAll(hints); len(preferred) > 0 {
		return Hint{Nodes: slices.MinFunc(preferred, p.compare), Preferred: true}, true
	}
	return Hint{Nodes: p.bestNonPreferred(hints)}, p.name == BestEffort
}

func (p *Policy) preferredByAll(hints map[string][]Hint) []Mask {
	var preferred []Mask
	for nodes := range p.machine.Mask().Subsets() {
		ok := p.name != SingleNUMANode || nodes.Count() == 1
		for _, list := range hints {
			ok = ok && (slices.Contains(list, Hint{nodes, true}) || slices.Contains(list, Hint{Preferred: true}))
		}
		if ok {
			preferred = append(preferred, nodes)
		}
	}
	return preferred
}

// bestNonPreferred chooses among the intersections of one hint from each resource. The best has as many NUMA
// nodes as the most demanding resource needs; failing that, the nearest count below, and then the nearest above.
func (p *Policy) bestNonPreferred(hints map[string][]Hint) Mask {
	all := p.machine.Mask()
	common, needed := map[Mask]bool{all: true}, 0
	for _, list := range hints {
		if len(list) == 0 {
			continue
		}
		next, fewest := map[Mask]bool{}, MaxNodes
		for _, hint := range list {
			fewest = min(fewest, hint.Nodes.Count())
			for nodes := range common {
				if both := nodes & cmp.Or(hint.Nodes, all); both != 0 {
					next[both] = true
				}
			}
		}
		common, needed = next, max(needed, fewest)
	}
	if len(common) == 0 {
		return all
	}
	penalty := func(m Mask) int {
		if m.Count() > needed {
			return m.Count()
		}
		return needed - m.Count()
	}
	return slices.MinFunc(slices.Collect(maps.Keys(common)), func(a, b Mask) int {
		return cmp.Or(cmp.Compare(penalty(a), penalty(b)), p.compare(a, b))
	})
}

// compare orders masks by fewer NUMA nodes, then by shorter distance, then by lower IDs.
func (p *Policy) compare(a, b Mask) int {
	return cmp.Or(cmp.Compare(a.Count(), b.Count()), cmp.Compare(p.distance(a), p.distance(b)), cmp.Compare(a, b))
}

func (p *Policy) distance(m Mask) (total int) {
	if !p.preferClosest || p.name == SingleNUMANode {
		return 0
	}
	for _, from := range p.machine.Nodes {
		for i, to := range p.machine.Nodes {
			if m.Has(from.ID) && m.Has(to.ID) {
				total += from.Distances[i]
			}
		}
	}
	return total
}
