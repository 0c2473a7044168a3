package proxy

import (
	"context"
	"net/netip"
	"reflect"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

// catchUp is how long the control plane gets, after an offline boot, to learn the pods' new addresses.
const catchUp = time.Minute

// A keeping is what the proxy half needs for a boot with no API server. The zero value keeps nothing.
type keeping struct {
	shelves func(name string) kube.OfflineStore
	pods    func() []*v1.Pod
}

// UseOfflineStores has Services kept on shelves. pods returns this node's, with their present
// status, since a reboot gives them new addresses. It must be called before Run.
func (p *Proxy) UseOfflineStores(shelves func(name string) kube.OfflineStore, pods func() []*v1.Pod) {
	p.keeping = keeping{shelves, pods}
}

// A localPod is a pod of this node, as far as its endpoints go.
type localPod struct {
	ips   []v1.PodIP
	ready bool
}

// recalled holds the kept slices that have endpoints on this node, until the API server replaces them.
// The cluster's lock guards it.
type recalled struct {
	shelf  kube.OfflineStore
	slices map[types.NamespacedName]*discoveryv1.EndpointSlice
	pods   map[types.UID]localPod
}

// current returns the slice that the model should have in place of after, which is nil for one that is gone.
func (r *recalled) current(before, after *discoveryv1.EndpointSlice, node string) *discoveryv1.EndpointSlice {
	if before != nil {
		delete(r.slices, types.NamespacedName{Namespace: before.Namespace, Name: before.Name})
	}
	if after == nil || r.shelf == nil || !r.shelf.Offline() || !slices.ContainsFunc(after.Endpoints, func(e discoveryv1.Endpoint) bool { return isPodOn(e, node) }) {
		return after
	}
	if r.slices == nil {
		r.slices = map[types.NamespacedName]*discoveryv1.EndpointSlice{}
	}
	r.slices[types.NamespacedName{Namespace: after.Namespace, Name: after.Name}] = after
	return readdress(after, node, r.pods)
}

func isPodOn(e discoveryv1.Endpoint, node string) bool {
	return e.NodeName != nil && *e.NodeName == node && e.TargetRef != nil && e.TargetRef.Kind == "Pod"
}

// readdress returns a slice in which this node's pods have their present address and readiness.
// One without an address is left out, since its old one may be another pod's by now.
func readdress(kept *discoveryv1.EndpointSlice, node string, pods map[types.UID]localPod) *discoveryv1.EndpointSlice {
	slice := *kept
	slice.Endpoints = nil
	for _, e := range kept.Endpoints {
		if isPodOn(e, node) {
			pod := pods[e.TargetRef.UID]
			i := slices.IndexFunc(pod.ips, func(ip v1.PodIP) bool {
				address, err := netip.ParseAddr(ip.IP)
				return err == nil && address.Is6() == (kept.AddressType == discoveryv1.AddressTypeIPv6)
			})
			if i < 0 {
				continue
			}
			e.Addresses, e.Conditions = []string{pod.ips[i].IP}, discoveryv1.EndpointConditions{Ready: &pod.ready, Serving: &pod.ready}
		}
		slice.Endpoints = append(slice.Endpoints, e)
	}
	return &slice
}

func localPods(pods []*v1.Pod) map[types.UID]localPod {
	local := make(map[types.UID]localPod, len(pods))
	for _, pod := range pods {
		local[pod.UID] = localPod{pod.Status.PodIPs, slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool {
			return c.Type == v1.PodReady && c.Status == v1.ConditionTrue
		})}
	}
	return local
}

// followLocalPods does the EndpointSlice controller's work for this node's pods, during an offline boot.
func (c *cluster) followLocalPods(ctx context.Context, pods func() []*v1.Pod) error {
	shelf := c.recalled.shelf
	if shelf == nil || !shelf.AwaitOffline(ctx) {
		return nil
	}
	for lastOffline := time.Now(); time.Since(lastOffline) < catchUp; {
		c.setLocalPods(localPods(pods()))
		if shelf.Offline() {
			lastOffline = time.Now()
		}
		if !wake.Sleep(ctx, time.Second, nil) {
			return ctx.Err()
		}
	}
	// A slice that the API server has not replaced by now is true as it was.
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, slice := range c.recalled.slices {
		c.model.SetSlice(slice)
	}
	c.recalled.slices, c.recalled.pods = nil, nil
	c.changed.Send()
	return nil
}

func (c *cluster) setLocalPods(pods map[types.UID]localPod) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if reflect.DeepEqual(pods, c.recalled.pods) {
		return
	}
	c.recalled.pods = pods
	for _, slice := range c.recalled.slices {
		c.model.SetSlice(readdress(slice, c.nodeName, pods))
	}
	c.changed.Send()
}
