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

// usualMaxNodes bounds the work of alignment, which doubles with each NUMA node.
const usualMaxNodes = 8

// Options are topologyManagerPolicyOptions.
type Options struct {
	Closest  bool
	MaxNodes int
}

// ParseOptions reads topologyManagerPolicyOptions.
func ParseOptions(settings map[string]string) (Options, error) {
	o := Options{MaxNodes: usualMaxNodes}
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		var err error
		switch value := settings[name]; name {
		case "prefer-closest-numa-nodes":
			if o.Closest, err = strconv.ParseBool(value); err != nil {
				return o, fmt.Errorf("%s: got %q, want true or false", name, value)
			}
		case "max-allowable-numa-nodes":
			if o.MaxNodes, err = strconv.Atoi(value); err != nil || o.MaxNodes < usualMaxNodes {
				return o, fmt.Errorf("%s: got %q, want a number of at least %d", name, value, usualMaxNodes)
			}
		default:
			return o, fmt.Errorf("unknown option %q, want max-allowable-numa-nodes or prefer-closest-numa-nodes", name)
		}
	}
	return o, nil
}

// A Policy chooses the NUMA nodes that suit all of a container's resources.
type Policy struct {
	name    string
	closest bool
	machine *Machine
}

// NewPolicy returns one of the policies other than None.
func NewPolicy(name string, o Options, m *Machine) (*Policy, error) {
	if len(m.Nodes) > o.MaxNodes {
		return nil, fmt.Errorf("topologyManagerPolicy: the machine has %d NUMA nodes, more than %d; raise max-allowable-numa-nodes in topologyManagerPolicyOptions", len(m.Nodes), o.MaxNodes)
	}
	for _, node := range m.Nodes {
		if o.Closest && len(node.Distances) != len(m.Nodes) {
			return nil, fmt.Errorf("topologyManagerPolicyOptions: prefer-closest-numa-nodes: the kernel gives NUMA node %d %d distances for %d nodes", node.ID, len(node.Distances), len(m.Nodes))
		}
	}
	return &Policy{name: name, closest: o.Closest, machine: m}, nil
}

// Merge returns the best nodes for all resources together, and whether the policy accepts them.
func (p *Policy) Merge(hints map[string][]Hint) (best Hint, admit bool) {
	if len(hints) == 0 {
		return Hint{Preferred: true}, true
	}
	if ideal := p.preferredByAll(hints); len(ideal) > 0 {
		return Hint{Nodes: slices.MinFunc(ideal, p.compare), Preferred: true}, true
	}
	return Hint{Nodes: p.compromise(hints)}, p.name == BestEffort
}

func (p *Policy) preferredByAll(hints map[string][]Hint) []Mask {
	var ideal []Mask
	for nodes := range p.machine.Mask().Subsets() {
		ok := p.name != SingleNUMANode || nodes.Count() == 1
		for _, list := range hints {
			ok = ok && (slices.Contains(list, Hint{nodes, true}) || slices.Contains(list, Hint{Preferred: true}))
		}
		if ok {
			ideal = append(ideal, nodes)
		}
	}
	return ideal
}

// compromise looks among the nodes that one hint of each resource has in common. The best has as
// many nodes as the most demanding resource needs, or else is nearest to that from below, or from above.
func (p *Policy) compromise(hints map[string][]Hint) Mask {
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
	miss := func(m Mask) int {
		if m.Count() > needed {
			return m.Count()
		}
		return needed - m.Count()
	}
	return slices.MinFunc(slices.Collect(maps.Keys(common)), func(a, b Mask) int {
		return cmp.Or(cmp.Compare(miss(a), miss(b)), p.compare(a, b))
	})
}

// compare puts fewer nodes first, then closer ones, then lower ones.
func (p *Policy) compare(a, b Mask) int {
	return cmp.Or(cmp.Compare(a.Count(), b.Count()), cmp.Compare(p.distance(a), p.distance(b)), cmp.Compare(a, b))
}

func (p *Policy) distance(m Mask) (total int) {
	if !p.closest || p.name == SingleNUMANode {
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
