package devices

import (
	"maps"
	"slices"

	"keelson/agent/resources/topology"
)

type device struct {
	healthy bool
	// nodes is empty if the plugin does not say where the device is.
	nodes topology.Mask
}

// An inventory is a resource's devices, by ID.
type inventory map[string]device

func (all inventory) where(ids []string, test func(device) bool) []string {
	return slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return !test(all[id]) })
}

// unfit returns those of ids that are unhealthy or missing.
func (all inventory) unfit(ids []string) []string {
	return all.where(ids, func(d device) bool { return !d.healthy })
}

// on returns those of ids that are attached to one of the nodes.
func (all inventory) on(nodes topology.Mask, ids []string) []string {
	return all.where(ids, func(d device) bool { return d.nodes&nodes != 0 })
}

// narrow says which devices a container must get, and from which others the rest may come.
// What init containers have left goes first, then what is on the affinity's nodes.
// There must be enough in all.
func (all inventory) narrow(count int, reusable, free []string, affinity topology.Mask) (certain, open []string) {
	if len(reusable) >= count {
		return reusable[:count], nil
	}
	near := all.on(affinity, free)
	if len(reusable)+len(near) > count {
		return reusable, near
	}
	far := all.where(free, func(d device) bool { return d.nodes != 0 && d.nodes&affinity == 0 })
	anywhere := all.where(free, func(d device) bool { return d.nodes == 0 })
	return slices.Concat(reusable, near), slices.Concat(far, anywhere)
}

// fill adds to certain from open until there are count, taking the preferred ones first.
func fill(count int, certain, open, preferred []string) []string {
	chosen := slices.Clone(certain)
	for _, id := range slices.Concat(preferred, open) {
		if len(chosen) < count && slices.Contains(open, id) && !slices.Contains(chosen, id) {
			chosen = append(chosen, id)
		}
	}
	return chosen
}

// hints lists the sets of nodes that have count devices, among them all of certain.
// It returns false if the plugin does not say where its devices are.
func (all inventory) hints(machine topology.Mask, count int, certain, free []string) ([]topology.Hint, bool) {
	every := slices.Collect(maps.Keys(all))
	if len(all.on(machine, every)) == 0 {
		return nil, false
	}
	certain = all.on(machine, certain)
	return topology.Hints(machine, func(nodes topology.Mask) bool { return len(all.on(nodes, every)) >= count }, func(nodes topology.Mask) bool {
		return len(all.on(nodes, certain)) == len(certain) && len(certain)+len(all.on(nodes, free)) >= count
	}), true
}

// byNode files each device under every node that it is attached to.
func (all inventory) byNode(ids []string) idsByNode {
	filed := idsByNode{}
	for _, id := range ids {
		if all[id].nodes == 0 {
			filed[noNode] = append(filed[noNode], id)
		}
		for _, node := range all[id].nodes.Nodes() {
			filed[int64(node)] = append(filed[int64(node)], id)
		}
	}
	return filed
}
