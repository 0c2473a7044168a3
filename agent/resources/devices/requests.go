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

// A request is for some of an extended resource, which need not be a plugin's.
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

func running(pod *v1.Pod, container string) bool {
	return slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses),
		func(s v1.ContainerStatus) bool { return s.Name == container && s.State.Running != nil })
}

// underWay reports whether any of a pod's containers runs. Such a pod is left
// as it is, and each container that starts later is seen to by Apply.
func underWay(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if running(pod, c.Name) {
			return true
		}
	}
	return false
}

// Needs reports whether a pod asks for an extended resource.
func (d *Devices) Needs(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if len(requests(c.Resources.Limits)) > 0 {
			return true
		}
	}
	return false
}

// Ready says what a pod must wait for. The pod is refreshed when that may have changed.
func (d *Devices) Ready(pod *v1.Pod) error {
	if underWay(pod) {
		return nil
	}
	active, capacity := d.Options.Pods.Active(), d.Node.Current().Status.Capacity
	d.mu.Lock()
	defer d.mu.Unlock()
	for c := range podspec.Containers(pod) {
		for _, want := range requests(c.Resources.Limits) {
			d.dropVanished(holder{pod.UID, c.Name, want.resource})
			err := d.obstacle(pod, c, want, active)
			// The checkpoint forgets a plugin that stays away, and the Node does not.
			if amount, listed := capacity[v1.ResourceName(want.resource)]; listed && amount.IsZero() && d.resources[want.resource] == nil {
				err = fmt.Errorf("waiting for the node to have %s, of which its capacity is 0", want.resource)
			}
			if err != nil {
				d.waiting.Insert(pod.UID)
				return err
			}
		}
	}
	return nil
}

// dropVanished lets a pod that is not running choose again if the plugin no longer lists its
// devices and has others to spare. A reboot can change a card, or the IDs of a GPU's
// partitions. The caller holds the lock.
func (d *Devices) dropVanished(h holder) {
	r, s := d.resources[h.resource], d.held[h]
	if s == nil || s.confirmed || !r.ready() {
		return
	}
	gone := sets.New(s.ids()...).Difference(sets.KeySet(r.devices))
	if len(gone) > 0 && len(d.free(h.resource)) >= len(gone) {
		maps.DeleteFunc(d.held, func(other holder, _ *share) bool { return other.pod == h.pod && other.resource == h.resource })
		d.announce()
	}
}

// obstacle says why a request cannot be met or refused yet. The caller holds the lock.
func (d *Devices) obstacle(pod *v1.Pod, c *v1.Container, want request, active []*v1.Pod) error {
	r, s := d.resources[want.resource], d.held[holder{pod.UID, c.Name, want.resource}]
	switch {
	case d.freedEarly != nil:
		return errors.New("waiting for the runtime to say which devices are in use")
	case r == nil && time.Now().Before(d.doubt):
		return fmt.Errorf("waiting to see whether a device plugin registers for %s, since no checkpoint says", want.resource)
	case r == nil, s != nil && s.confirmed && (r.plugin != nil || !r.preStart):
		return nil
	case !r.ready():
		return fmt.Errorf("waiting for the device plugin for %s to register", want.resource)
	case s != nil:
		return fmt.Errorf("waiting for its devices %q of %s to be healthy", r.devices.unfit(s.ids()), want.resource)
	}
	if other := d.unaccounted(want.resource, pod.UID, active); other != nil {
		return fmt.Errorf("waiting for pod %s/%s to end: it runs with devices of %s, and no record says which", other.Namespace, other.Name, want.resource)
	}
	if len(d.free(want.resource))+len(d.reusable(pod, c, want.resource)) >= want.count {
		return nil
	}
	// The scheduler counts a pod's devices as free a moment before they are.
	for h := range d.held {
		if h.resource == want.resource && h.pod != pod.UID && !topology.Stays(active, h.pod) {
			return fmt.Errorf("waiting for the ending pod %s to give back its devices of %s", h.pod, want.resource)
		}
	}
	return nil
}

// unaccounted finds another pod that runs with unknown devices. That takes a lost
// checkpoint and a container that stock created. The caller holds the lock.
func (d *Devices) unaccounted(name string, self types.UID, active []*v1.Pod) *v1.Pod {
	for _, pod := range active {
		for c := range podspec.Containers(pod) {
			limit := c.Resources.Limits[v1.ResourceName(name)]
			if pod.UID != self && limit.Sign() > 0 && d.held[holder{pod.UID, c.Name, name}] == nil && running(pod, c.Name) {
				return pod
			}
		}
	}
	return nil
}

// free lists the healthy devices that nobody holds. The caller holds the lock.
func (d *Devices) free(name string) []string {
	free := sets.New(d.resources[name].healthy()...)
	for h, s := range d.held {
		if h.resource == name {
			free.Delete(s.ids()...)
		}
	}
	return sets.List(free)
}

// reusable lists the devices of the init containers before c, less those that a
// container which keeps running has taken. The caller holds the lock.
func (d *Devices) reusable(pod *v1.Pod, c *v1.Container, name string) []string {
	left, taken, before := sets.New[string](), sets.New[string](), true
	for other, role := range podspec.Containers(pod) {
		before = before && other.Name != c.Name
		s := d.held[holder{pod.UID, other.Name, name}]
		switch {
		case s == nil:
		case role != podspec.Init:
			taken.Insert(s.ids()...)
		case before:
			left.Insert(s.ids()...)
		}
	}
	return sets.List(left.Difference(taken))
}

// Hints lists where the devices of a container could come from, or those of the whole pod if c is nil.
func (d *Devices) Hints(pod *v1.Pod, c *v1.Container) map[string][]topology.Hint {
	limits := helpers.PodLimits(pod, helpers.PodResourcesOptions{ExcludeOverhead: true})
	if c != nil {
		limits = c.Resources.Limits
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	all := map[string][]topology.Hint{}
	for _, want := range requests(limits) {
		r := d.resources[want.resource]
		if r == nil {
			continue
		}
		held := sets.New[string]()
		for h, s := range d.held {
			if h.pod == pod.UID && h.resource == want.resource && (c == nil || h.container == c.Name) {
				held.Insert(s.ids()...)
			}
		}
		certain := sets.List(held)
		if c != nil && len(certain) == 0 {
			certain = d.reusable(pod, c, want.resource)
		}
		if hints, placed := r.devices.hints(d.Nodes, want.count, certain, d.free(want.resource)); placed {
			all[want.resource] = hints
		}
	}
	return all
}
