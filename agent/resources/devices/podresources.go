package devices

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
)

// Held lists a container's devices for the pod-resources API.
func (d *Devices) Held(uid types.UID, c *v1.Container) []*api.ContainerDevices {
	d.mu.Lock()
	defer d.mu.Unlock()
	var all []*api.ContainerDevices
	for _, want := range requests(c.Resources.Limits) {
		if a := d.allocated[allocationKey{uid, c.Name, want.resource}]; a != nil {
			all = append(all, containerDevices(want.resource, a.devices)...)
		}
	}
	return all
}

// Allocatable lists the healthy devices, whether held or not, for the pod-resources API.
func (d *Devices) Allocatable() []*api.ContainerDevices {
	d.mu.Lock()
	defer d.mu.Unlock()
	var all []*api.ContainerDevices
	for _, name := range slices.Sorted(maps.Keys(d.resources)) {
		r := d.resources[name]
		all = append(all, containerDevices(name, r.devices.byNode(r.healthy()))...)
	}
	return all
}

// containerDevices returns one item for each device and NUMA node, as clients expect from stock.
func containerDevices(name string, devices devicesPerNUMA) []*api.ContainerDevices {
	var all []*api.ContainerDevices
	for _, node := range slices.Sorted(maps.Keys(devices)) {
		for _, id := range devices[node] {
			item := &api.ContainerDevices{ResourceName: name, DeviceIds: []string{id}}
			if node != noNode {
				item.Topology = &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: node}}}
			}
			all = append(all, item)
		}
	}
	return all
}
