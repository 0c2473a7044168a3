package devices

import (
	"maps"
	"slices"

	"keelson/agent/resources/topology"
)

type device struct {
	healthy bool
	// nodes is empty if the plugin reports no NUMA topology for the device.
	nodes topology.Mask
}

// An inventory is a resource's devices, by ID.
type inventory map[string]device

func (all inventory) filter(ids []string, test func(device) bool) []string {
	return slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return !test(all[id]) })
}

// unhealthy returns those of ids that are unhealthy or missing.
func (all inventory) unhealthy(ids []string) []string {
	return all.filter(ids, func(d device) bool { return !d.healthy })
}

// onNodes returns those of ids that are attached to one of the NUMA nodes.
func (all inventory) onNodes(nodes topology.Mask, ids []string) []string {
	return all.filter(ids, func(d device) bool { return d.nodes&nodes != 0 })
}

// candidates returns the devices that a container must get, and those from which the rest may be chosen. Devices reused
// from init containers go first, then those on the affinity's NUMA nodes. The caller has checked that there are enough.
func (all inventory) candidates(count int, reusable, free []string, affinity topology.Mask) (required, candidates []string) {
	if len(reusable) >= count {
		return reusable[:count], nil
	}
	near := all.onNodes(affinity, free)
	if len(reusable)+len(near) > count {
		return reusable, near
	}
	far := all.filter(free, func(d device) bool { return d.nodes != 0 && d.nodes&affinity == 0 })
	anywhere := all.filter(free, func(d device) bool { return d.nodes == 0 })
	return slices.Concat(reusable, near), slices.Concat(far, anywhere)
}

// choose extends required to count devices from candidates, taking the preferred ones first.
func choose(count int, required, candidates, preferred []string) []string {
	chosen := slices.Clone(required)
	for _, id := range slices.Concat(preferred, candidates) {
		if len(chosen) < count && slices.Contains(candidates, id) && !slices.Contains(chosen, id) {
			chosen = append(chosen, id)
		}
	}
	return chosen
}

// hints lists the sets of NUMA nodes that have count devices, including all of required. It
// returns false if the plugin reports no topology.
func (all inventory) hints(machine topology.Mask, count int, required, free []string) ([]topology.Hint, bool) {
	every := slices.Collect(maps.Keys(all))
	// A machine may have dozens of NUMA nodes with no device, and each would double the sets to try.
	var attached topology.Mask
	for _, d := range all {
		attached |= d.nodes
	}
	if machine &= attached; machine == 0 {
		return nil, false
	}
	required = all.onNodes(machine, required)
	hints, _ := topology.Hints(machine, func(nodes topology.Mask) bool { return len(all.onNodes(nodes, every)) >= count }, func(nodes topology.Mask) bool {
		return len(all.onNodes(nodes, required)) == len(required) && len(required)+len(all.onNodes(nodes, free)) >= count
	})
	return hints, true
}

// byNode lists each device under every NUMA node that it is attached to.
func (all inventory) byNode(ids []string) devicesPerNUMA {
	byNode := devicesPerNUMA{}
	for _, id := range ids {
		if all[id].nodes == 0 {
			byNode[noNode] = append(byNode[noNode], id)
		}
		for _, node := range all[id].nodes.Nodes() {
			byNode[int64(node)] = append(byNode[int64(node)], id)
		}
	}
	return byNode
}
