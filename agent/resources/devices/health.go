package devices

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"
)

// Health returns the health of a container's devices, for its status. pod has the last published status.
func (d *Devices) Health(pod *v1.Pod, c *v1.Container) (all []v1.ResourceStatus) {
	if !d.Gates.On("ResourceHealthStatus") {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, want := range requests(c.Resources.Limits) {
		a, r := d.allocated[allocationKey{pod.UID, c.Name, want.resource}], d.resources[want.resource]
		if a == nil {
			continue
		}
		status := v1.ResourceStatus{Name: v1.ResourceName(want.resource)}
		last := lastHealth(pod, c.Name, status.Name)
		for _, id := range a.ids() {
			status.Resources = append(status.Resources, v1.ResourceHealth{ResourceID: v1.ResourceID(id), Health: r.health(id, last[id])})
		}
		all = append(all, status)
	}
	return all
}

// health returns last for the grace period of a stale list, so that a restart of the plugin or the agent changes no status.
func (r *resource) health(id string, last v1.ResourceHealthStatus) v1.ResourceHealthStatus {
	switch device, listed := r.devices[id]; {
	case !r.current() && !r.expired():
		return cmp.Or(last, v1.ResourceHealthStatusUnknown)
	case !r.current() || !listed:
		return v1.ResourceHealthStatusUnknown
	case device.healthy:
		return v1.ResourceHealthStatusHealthy
	}
	return v1.ResourceHealthStatusUnhealthy
}

// lastHealth returns what a pod's status says of a container's devices of one resource, by ID.
func lastHealth(pod *v1.Pod, container string, name v1.ResourceName) map[string]v1.ResourceHealthStatus {
	i := slices.IndexFunc(pod.Status.ContainerStatuses, func(c v1.ContainerStatus) bool { return c.Name == container })
	if i < 0 {
		return nil
	}
	last := map[string]v1.ResourceHealthStatus{}
	for _, status := range pod.Status.ContainerStatuses[i].AllocatedResourcesStatus {
		if status.Name == name {
			for _, device := range status.Resources {
				last[string(device.ResourceID)] = device.Health
			}
		}
	}
	return last
}
