package proxy

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"keelson/internal/ipfamily"
	"keelson/internal/wake"
	"keelson/network/proxy/config"
	"keelson/network/proxy/health"
	"keelson/network/proxy/service"
)

// taintToBeDeleted is the cluster autoscaler's notice that a node is going.
const taintToBeDeleted = "ToBeDeletedByClusterAutoscaler"

// A cluster is what the API has said so far. The watches write it, and the sync
// loop takes the changes from it.
type cluster struct {
	nodeName string
	givenIPs []netip.Addr
	status   *health.Status
	metrics  *metrics
	started  time.Time
	synced   chan struct{} // closed once all kinds have been listed
	changed  wake.Signal
	// servesNodePorts tells which addresses do, on a node with these facts.
	servesNodePorts func(nodeFacts, netip.Addr) bool

	mu       sync.Mutex
	model    *service.Model
	node     nodeFacts
	triggers []trigger
	recalled recalled
}

type nodeFacts struct {
	ips      []netip.Addr
	podCIDRs []netip.Prefix
	// clusterCIDRs are kubeadm's, if it was asked and has them.
	clusterCIDRs []netip.Prefix
}

// A trigger is when the pod or Service changed that led to a slice's change.
type trigger struct {
	family ipfamily.Family
	at     time.Time
}

func newCluster(options Options, cfg *config.Config, mode string, status *health.Status, metrics *metrics) *cluster {
	c := &cluster{
		nodeName: options.NodeName, givenIPs: append([]netip.Addr{cfg.BindAddress}, options.NodeIPs...),
		status: status, metrics: metrics, started: time.Now(),
		synced: make(chan struct{}), changed: wake.New(), model: service.NewModel(options.NodeName),
		servesNodePorts: func(node nodeFacts, ip netip.Addr) bool {
			settings, _ := cfg.Settings(mode, node.ips, node.podCIDRs) // after an error, no rule is written
			return slices.ContainsFunc(settings.NodePortPrefixes(ipfamily.Of(ip)), func(p netip.Prefix) bool { return p.Contains(ip) })
		},
	}
	c.setNode(&v1.Node{})
	return c
}

// take returns what has changed since it was last called.
func (c *cluster) take() (service.Change, nodeFacts, []trigger) {
	c.mu.Lock()
	defer c.mu.Unlock()
	triggers := c.triggers
	c.triggers = nil
	c.metrics.servicesPending.Set(0)
	c.metrics.endpointsPending.Set(0)
	return c.model.Advance(), c.node, triggers
}

// all returns every frontend as of the last take.
func (c *cluster) all() []service.Frontend {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.model.All()
}

// recall gives contested addresses to the Services that the kernel serves on them, and returns what that changed.
func (c *cluster) recall(kernel []service.Listing) service.Change {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.model.Recall(kernel)
	return c.model.Advance()
}

func (c *cluster) order() []service.Claimant {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.model.Order()
}

func (c *cluster) resume(order []service.Claimant) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.model.Resume(order)
}

func (c *cluster) conflictLasts(conflict service.Conflict) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.model.Lasts(conflict)
}

func (c *cluster) onService(before, after *v1.Service) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if after == nil {
		c.model.RemoveService(before.Namespace, before.Name)
	} else {
		c.model.SetService(after)
	}
	c.metrics.serviceChanges.Inc()
	c.metrics.servicesPending.Inc()
	c.changed.Send()
}

func (c *cluster) onSlice(before, after *discoveryv1.EndpointSlice) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if current := c.recalled.current(before, after, c.nodeName); current == nil {
		c.model.RemoveSlice(before.Namespace, before.Name)
	} else {
		c.model.SetSlice(current)
		if at, err := time.Parse(time.RFC3339Nano, after.Annotations[v1.EndpointsLastChangeTriggerTime]); err == nil && at.After(c.started) {
			family := ipfamily.IPv4
			if after.AddressType == discoveryv1.AddressTypeIPv6 {
				family = ipfamily.IPv6
			}
			c.triggers = append(c.triggers, trigger{family, at})
		}
	}
	c.metrics.endpointChanges.Inc()
	c.metrics.endpointsPending.Inc()
	c.changed.Send()
}

func (c *cluster) onNode(_, node *v1.Node) {
	c.status.SetEligible(node != nil && node.DeletionTimestamp == nil &&
		!slices.ContainsFunc(node.Spec.Taints, func(t v1.Taint) bool { return t.Key == taintToBeDeleted }))
	if node == nil {
		c.changed.Send()
		return // its pods may still run, so the rules stay as they are
	}
	c.setNode(node)
}

func (c *cluster) setNode(node *v1.Node) {
	facts := nodeFacts{ips: primaryIPs(c.givenIPs, node.Status.Addresses)}
	for _, text := range node.Spec.PodCIDRs {
		if cidr, err := netip.ParsePrefix(text); err == nil {
			facts.podCIDRs = append(facts.podCIDRs, cidr)
		}
	}
	nodePortIPs := slices.Clone(facts.ips)
	for _, address := range node.Status.Addresses {
		if ip, err := netip.ParseAddr(address.Address); err == nil && !slices.Contains(nodePortIPs, ip) {
			nodePortIPs = append(nodePortIPs, ip)
		}
	}
	nodePortIPs = slices.DeleteFunc(nodePortIPs, func(ip netip.Addr) bool { return !c.servesNodePorts(facts, ip) })
	c.mu.Lock()
	defer c.mu.Unlock()
	c.node.ips, c.node.podCIDRs = facts.ips, facts.podCIDRs
	c.model.SetNode(service.Node{Zone: node.Labels[v1.LabelTopologyZone], IPs: facts.ips, NodePortIPs: nodePortIPs})
	c.changed.Send()
}

// primaryIPs returns the node's first address in each family: one that was
// given, or else an internal one, or else an external one.
func primaryIPs(given []netip.Addr, reported []v1.NodeAddress) []netip.Addr {
	candidates := slices.Clone(given)
	for _, kind := range []v1.NodeAddressType{v1.NodeInternalIP, v1.NodeExternalIP} {
		for _, address := range reported {
			if ip, err := netip.ParseAddr(address.Address); err == nil && address.Type == kind {
				candidates = append(candidates, ip)
			}
		}
	}
	var primary []netip.Addr
	for _, ip := range candidates {
		if ip.IsValid() && !ip.IsUnspecified() && !slices.ContainsFunc(primary, func(p netip.Addr) bool { return p.Is4() == ip.Is4() }) {
			primary = append(primary, ip)
		}
	}
	return primary
}
