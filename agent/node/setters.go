package node

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
)

// SetPressure sets the pressure conditions. One that is omitted has not been measured yet, and keeps its status.
func (n *Node) SetPressure(pressure map[v1.NodeConditionType]bool) {
	merged := map[v1.NodeConditionType]bool{}
	for _, c := range n.Current().Status.Conditions {
		if c.Type == v1.NodeMemoryPressure || c.Type == v1.NodeDiskPressure || c.Type == v1.NodePIDPressure {
			merged[c.Type] = c.Status == v1.ConditionTrue
		}
	}
	maps.Copy(merged, pressure)
	n.update(func(local *localState) { local.pressure = merged })
}

// SetDevices sets the device plugins' resources. A resource that is no longer listed stays on the Node with a capacity
// of zero, so that the scheduler sends no pod that needs it.
func (n *Node) SetDevices(capacity, allocatable v1.ResourceList) {
	n.update(func(local *localState) {
		all := v1.ResourceList{}
		for name := range local.deviceCapacity {
			all[name] = count(0)
		}
		maps.Copy(all, capacity)
		local.deviceCapacity, local.deviceAllocatable = all, maps.Clone(allocatable)
	})
}

// SetVolumesInUse sets status.volumesInUse: the attached volumes that must not be detached.
func (n *Node) SetVolumesInUse(names []v1.UniqueVolumeName) {
	sorted := append([]v1.UniqueVolumeName{}, names...)
	slices.Sort(sorted)
	n.update(func(local *localState) { local.volumesInUse = sorted })
}

// SetShuttingDown makes the node NotReady while the machine shuts down.
func (n *Node) SetShuttingDown(down bool) {
	n.update(func(local *localState) { local.shuttingDown = down })
}

// SetNetworkNote adds text to the message of the Ready condition, and leaves its status as it is.
func (n *Node) SetNetworkNote(text string) {
	n.update(func(local *localState) { local.networkNote = text })
}
