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
	"k8s.io/client-go/tools/cache"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

// offlineGrace is how long the control plane gets to learn the pods' new addresses, once the API server is back.
const offlineGrace = time.Minute

// UseOfflineStores makes the proxy save its API objects for an offline restart. It must be called before Run.
//
// pods returns this node's pods with their current status. This is the proxy's only use of pods: a reboot gives
// them new addresses, and without an API server nothing else corrects the saved EndpointSlices.
func (p *Proxy) UseOfflineStores(openStore func(name string) kube.OfflineStore, pods func() []*v1.Pod) {
	p.openStore, p.pods = openStore, pods
}

// A localPod is what an endpoint needs to know of a pod on this node.
type localPod struct {
	ips   []v1.PodIP
	ready bool
}

// offlineSlices holds the EndpointSlices that came from the offline store and have endpoints on this node, until the
// API server replaces them. clusterState.mu guards it.
type offlineSlices struct {
	store  kube.OfflineStore
	slices map[cache.ObjectName]*discoveryv1.EndpointSlice
	pods   map[types.UID]localPod
}

// update records a change of a slice, and returns the slice to give to the model. After a deletion, that is nil.
func (o *offlineSlices) update(before, after *discoveryv1.EndpointSlice, node string) *discoveryv1.EndpointSlice {
	if before != nil {
		delete(o.slices, cache.MetaObjectToName(before))
	}
	if after == nil || o.store == nil || !o.store.Offline() || !slices.ContainsFunc(after.Endpoints, func(e discoveryv1.Endpoint) bool { return isPodOn(e, node) }) {
		return after
	}
	if o.slices == nil {
		o.slices = map[cache.ObjectName]*discoveryv1.EndpointSlice{}
	}
	o.slices[cache.MetaObjectToName(after)] = after
	return readdress(after, node, o.pods)
}

func isPodOn(e discoveryv1.Endpoint, node string) bool {
	return e.NodeName != nil && *e.NodeName == node && e.TargetRef != nil && e.TargetRef.Kind == "Pod"
}

// readdress returns a copy of a slice in which this node's pods have their current address and readiness. A pod without
// an address is left out, since another pod may have its old one by now.
func readdress(saved *discoveryv1.EndpointSlice, node string, pods map[types.UID]localPod) *discoveryv1.EndpointSlice {
	slice := *saved
	slice.Endpoints = nil
	for _, e := range saved.Endpoints {
		if isPodOn(e, node) {
			pod := pods[e.TargetRef.UID]
			i := slices.IndexFunc(pod.ips, func(ip v1.PodIP) bool {
				address, err := netip.ParseAddr(ip.IP)
				return err == nil && address.Is6() == (saved.AddressType == discoveryv1.AddressTypeIPv6)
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

// syncLocalPods does the EndpointSlice controller's work for this node's pods, during an offline boot.
func (c *clusterState) syncLocalPods(ctx context.Context, pods func() []*v1.Pod) error {
	store := c.offline.store
	if store == nil || !store.AwaitOffline(ctx) {
		return nil
	}
	for lastOffline := time.Now(); time.Since(lastOffline) < offlineGrace; {
		c.setLocalPods(localPods(pods()))
		if store.Offline() {
			lastOffline = time.Now()
		}
		if !wake.Sleep(ctx, time.Second, nil) {
			return ctx.Err()
		}
	}
	// A saved slice that the API server has not replaced by now was correct, so restore it unchanged.
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, slice := range c.offline.slices {
		c.model.SetSlice(slice)
	}
	c.offline.slices, c.offline.pods = nil, nil
	c.changed.Send()
	return nil
}

func (c *clusterState) setLocalPods(pods map[types.UID]localPod) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if reflect.DeepEqual(pods, c.offline.pods) {
		return
	}
	c.offline.pods = pods
	for _, slice := range c.offline.slices {
		c.model.SetSlice(readdress(slice, c.nodeName, pods))
	}
	c.changed.Send()
}
