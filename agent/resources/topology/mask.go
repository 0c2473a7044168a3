// Package topology discovers the machine's CPUs and NUMA nodes, and merges the hints of the CPU, memory
// and device providers into one NUMA affinity. Stock's counterparts are the topology manager's policies.
package topology

import (
	"iter"
	"math/bits"
)

// MaxNodes is the number of NUMA nodes that a Mask can tell apart.
const MaxNodes = 64

// A Mask is a set of NUMA nodes: bit n stands for node n.
type Mask uint64

// MaskOf returns the set of these nodes. It ignores a number that is negative or too large.
func MaskOf(nodes ...int) Mask {
	var m Mask
	for _, node := range nodes {
		if node >= 0 {
			m |= 1 << node
		}
	}
	return m
}

// Has reports whether a node is in the set.
func (m Mask) Has(node int) bool { return m&MaskOf(node) != 0 }

// Count returns the number of nodes.
func (m Mask) Count() int { return bits.OnesCount64(uint64(m)) }

// Nodes lists the nodes in rising order.
func (m Mask) Nodes() []int {
	nodes := make([]int, 0, m.Count())
	for ; m != 0; m &= m - 1 {
		nodes = append(nodes, bits.TrailingZeros64(uint64(m)))
	}
	return nodes
}

// Subsets yields every subset but the empty one, in rising order. There are 2^Count - 1.
func (m Mask) Subsets() iter.Seq[Mask] {
	return func(yield func(Mask) bool) {
		for subset := -m & m; subset != 0 && yield(subset); {
			subset = (subset - m) & m
		}
	}
}
