package devices

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	helpers "k8s.io/component-helpers/resource"

	"keelson/agent/resources/topology"
	"keelson/internal/podspec"
)

// A request is an amount of an extended resource, which need not belong to a plugin.
type request struct {
	resource string
	count    int
}

func requests(limits v1.ResourceList) []request {
	var all []request
	for name, limit := range limits {
		if podspec.IsExtended(name) && limit.Sign() > 0 {
			all = append(all, request{string(name), int(limit.Value())})
		}
	}
	slices.SortFunc(all, func(a, b request) int { return cmp.Compare(a.resource, b.resource) })
	return all
}

// requestsOf lists what a container needs of extended resources, other than those that come from a ResourceClaim.
func requestsOf(pod *v1.Pod, c *v1.Container) []request {
	if pod.Status.ExtendedResourceClaimStatus != nil {
		c, _ = podspec.Container(podspec.WithoutClaimed(pod), c.Name)
	}
	return requests(c.Resources.Limits)
}

// running lists a pod's running containers. Ready and Allocate skip a pod that has any, and Apply
// allocates for each container that starts later.
func running(pod *v1.Pod) (names []string) {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if status.State.Running != nil {
			names = append(names, status.Name)
		}
	}
	return names
}

// Needs reports whether a pod asks for an extended resource that no ResourceClaim provides.
func (d *Devices) Needs(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if len(requestsOf(pod, c)) > 0 {
			return true
		}
	}
	return false
}

// Ready returns why a pod must wait, or nil; past PluginTimeout, a *topology.AdmissionError.
// A waiting pod is refreshed when that may have changed.
func (d *Devices) Ready(pod *v1.Pod) error {
	if len(running(pod)) > 0 {
		return nil
	}
	active, capacity := d.Options.Pods.Active(), d.Node.Current().Status.Capacity
	d.mu.Lock()
	defer d.mu.Unlock()
	for c := range podspec.Containers(pod) {
		for _, want := range requestsOf(pod, c) {
			d.dropVanished(allocationKey{pod.UID, c.Name, want.resource})
			err := d.waitReason(pod, c, want, active)
			// After the grace period a resource leaves the checkpoint, but stays on the Node with a capacity of 0.
			if amount, listed := capacity[v1.ResourceName(want.resource)]; listed && amount.IsZero() && d.resources[want.resource] == nil {
				err = fmt.Errorf("waiting for the node to have %s, of which its capacity is 0", want.resource)
				if d.timedOut(pod, d.started) {
					err = noHealthyDevices(want.resource)
				}
			}
			if err != nil {
				d.waiting.Insert(pod.UID)
				return err
			}
		}
	}
	return nil
}

// PluginAbsent returns stock's reason and message for a pod that needs a plugin which has not registered, or nothing.
func (d *Devices) PluginAbsent(pod *v1.Pod) (reason, message string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for c := range podspec.Containers(pod) {
		for _, want := range requestsOf(pod, c) {
			if r := d.resources[want.resource]; r != nil && !r.ready() {
				return topology.ReasonUnexpected, noHealthyDevices(want.resource).Error()
			}
		}
	}
	return "", ""
}

// timedOut reports whether a pod has waited long enough for a plugin. Nothing would replace a static pod.
func (d *Devices) timedOut(pod *v1.Pod, since time.Time) bool {
	return d.PluginTimeout > 0 && time.Since(since) >= d.PluginTimeout && !podspec.IsStatic(pod)
}

// dropVanished discards the allocations of a pod that is not running, if the plugin no longer lists its devices and
// has enough free ones. A reboot can change a card, or the IDs of a GPU's partitions. The caller holds the lock.
func (d *Devices) dropVanished(key allocationKey) {
	r, a := d.resources[key.resource], d.allocated[key]
	if a == nil || a.confirmed || !r.ready() {
		return
	}
	gone := sets.New(a.ids()...).Difference(sets.KeySet(r.devices))
	if len(gone) > 0 && len(d.free(key.resource)) >= len(gone) {
		maps.DeleteFunc(d.allocated, func(other allocationKey, _ *allocation) bool {
			return other.pod == key.pod && other.resource == key.resource
		})
		d.notify()
	}
}

// waitReason returns why a request can be neither met nor rejected yet, or nil. The caller holds the lock.
func (d *Devices) waitReason(pod *v1.Pod, c *v1.Container, want request, active []*v1.Pod) error {
	r, a := d.resources[want.resource], d.allocated[allocationKey{pod.UID, c.Name, want.resource}]
	switch {
	case d.freedDuringRebuild != nil:
		return errors.New("waiting for the runtime to say which devices are in use")
	case r == nil && time.Now().Before(d.waitUnknownUntil):
		return fmt.Errorf("waiting to see whether a device plugin registers for %s, since no checkpoint says", want.resource)
	case r == nil, a != nil && a.confirmed && (r.plugin != nil || !r.preStart):
		return nil
	case !r.ready() && !r.current() && d.timedOut(pod, r.staleSince):
		return noHealthyDevices(want.resource)
	case !r.ready():
		return fmt.Errorf("waiting for the device plugin for %s to register", want.resource)
	case a != nil:
		return fmt.Errorf("waiting for its devices %q of %s to be healthy", r.devices.unhealthy(a.ids()), want.resource)
	}
	if other := d.podWithUnknownDevices(want.resource, pod.UID, active); other != nil {
		return fmt.Errorf("waiting for pod %s/%s to end: it runs with devices of %s, and no record says which", other.Namespace, other.Name, want.resource)
	}
	if len(d.free(want.resource))+len(d.reusable(pod, c, want.resource)) >= want.count {
		return nil
	}
	// The scheduler counts a pod's devices as free a moment before they are.
	for key := range d.allocated {
		if key.resource == want.resource && key.pod != pod.UID && topology.IsTerminating(active, key.pod) {
			return fmt.Errorf("waiting for the ending pod %s to give back its devices of %s", key.pod, want.resource)
		}
	}
	return nil
}

// podWithUnknownDevices finds another pod that runs with devices for which there is no allocation. That
// happens only if the checkpoint was lost and stock created the container. The caller holds the lock.
func (d *Devices) podWithUnknownDevices(name string, self types.UID, active []*v1.Pod) *v1.Pod {
	for _, pod := range active {
		for c := range podspec.Containers(podspec.WithoutClaimed(pod)) {
			limit := c.Resources.Limits[v1.ResourceName(name)]
			if pod.UID != self && limit.Sign() > 0 && d.allocated[allocationKey{pod.UID, c.Name, name}] == nil && slices.Contains(running(pod), c.Name) {
				return pod
			}
		}
	}
	return nil
}

// free lists the healthy devices that nobody holds. The caller holds the lock.
func (d *Devices) free(name string) []string {
	free := sets.New(d.resources[name].healthy()...)
	for key, a := range d.allocated {
		if key.resource == name {
			free.Delete(a.ids()...)
		}
	}
	return sets.List(free)
}

// reusable lists the devices of the init containers before c, except those that a sidecar or an
// app container has taken. The caller holds the lock.
func (d *Devices) reusable(pod *v1.Pod, c *v1.Container, name string) []string {
	left, taken, before := sets.New[string](), sets.New[string](), true
	for other, role := range podspec.Containers(pod) {
		before = before && other.Name != c.Name
		a := d.allocated[allocationKey{pod.UID, other.Name, name}]
		switch {
		case a == nil:
		case role != podspec.Init:
			taken.Insert(a.ids()...)
		case before:
			left.Insert(a.ids()...)
		}
	}
	return sets.List(left.Difference(taken))
}

// Hints lists where the devices of a container could come from, or those of the whole pod if c is nil.
func (d *Devices) Hints(pod *v1.Pod, c *v1.Container) map[string][]topology.Hint {
	wanted := requests(helpers.PodLimits(podspec.WithoutClaimed(pod), helpers.PodResourcesOptions{ExcludeOverhead: true}))
	if c != nil {
		wanted = requestsOf(pod, c)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	all := map[string][]topology.Hint{}
	for _, want := range wanted {
		r := d.resources[want.resource]
		if r == nil {
			continue
		}
		allocated := sets.New[string]()
		for key, a := range d.allocated {
			if key.pod == pod.UID && key.resource == want.resource && (c == nil || key.container == c.Name) {
				allocated.Insert(a.ids()...)
			}
		}
		required := sets.List(allocated)
		if c != nil && len(required) == 0 {
			required = d.reusable(pod, c, want.resource)
		}
		if hints, hasTopology := r.devices.hints(d.Nodes, want.count, required, d.free(want.resource)); hasTopology {
			all[want.resource] = hints
		}
	}
	return all
}
