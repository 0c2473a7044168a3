package proxy

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/gates"
	"keelson/internal/ipfamily"
	"keelson/internal/wake"
	"keelson/network/proxy/config"
	"keelson/network/proxy/health"
	"keelson/network/proxy/service"
)

// A clusterState holds the Services, EndpointSlices and Node as last seen in the API. The watches write it, and the
// sync loop takes the changes from it. It does the job of kube-proxy's change trackers.
type clusterState struct {
	nodeName string
	config   *config.Config
	gates    gates.Set
	mode     string
	givenIPs []netip.Addr
	status   *health.Status
	metrics  *metrics
	started  time.Time
	synced   *wake.Latch // opens once all kinds have been listed
	changed  wake.Signal
	local    localEndpoints

	mu       sync.Mutex
	model    *service.Model
	node     nodeInfo
	topology service.Node // as last given to the model
	triggers []trigger
	offline  offlineSlices
}

// A trigger is the time in an EndpointSlice's last-change-trigger-time annotation: when the pod or Service changed. It
// feeds the metric network_programming_duration_seconds.
type trigger struct {
	family ipfamily.Family
	at     time.Time
}

func newClusterState(options Options, cfg *config.Config, mode string, status *health.Status, metrics *metrics) *clusterState {
	c := &clusterState{
		nodeName: options.NodeName, givenIPs: append([]netip.Addr{cfg.BindAddress}, options.NodeIPs...),
		config: cfg, gates: cfg.Gates(options.Release), mode: mode, status: status, metrics: metrics, started: time.Now(),
		synced: wake.NewLatch(), changed: wake.New(), model: service.NewModel(options.NodeName),
	}
	c.local.bySlice = map[types.NamespacedName][]localEndpoint{}
	c.setNode(&v1.Node{})
	return c
}

// takeChanges returns what has changed since it was last called.
func (c *clusterState) takeChanges() (service.Change, nodeInfo, []trigger) {
	c.mu.Lock()
	defer c.mu.Unlock()
	triggers := c.triggers
	c.triggers = nil
	c.metrics.servicesPending.Set(0)
	c.metrics.endpointsPending.Set(0)
	return c.model.Advance(), c.node, triggers
}

// queryModel calls a function of the model under the lock.
func queryModel[T any](c *clusterState, query func(*service.Model) T) T {
	c.mu.Lock()
	defer c.mu.Unlock()
	return query(c.model)
}

// frontends returns every frontend as of the last takeChanges.
func (c *clusterState) frontends() []service.Frontend { return queryModel(c, (*service.Model).All) }

// restoreHolders gives each contested address to the Service that the kernel serves on it, and returns what that
// changed.
func (c *clusterState) restoreHolders(kernel []service.Listing) service.Change {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.model.RestoreHolders(kernel)
	return c.model.Advance()
}

func (c *clusterState) restoreOrder(order []service.Claimant) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.model.RestoreOrder(order)
}

func (c *clusterState) hasConflict(conflict service.Conflict) bool {
	return queryModel(c, func(m *service.Model) bool { return m.HasConflict(conflict) })
}

func (c *clusterState) onService(before, after *v1.Service) {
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

func (c *clusterState) onSlice(before, after *discoveryv1.EndpointSlice) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if current := c.offline.update(before, after, c.nodeName); current == nil {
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
	named := cmp.Or(after, before)
	c.local.set(types.NamespacedName{Namespace: named.Namespace, Name: named.Name}, localEndpointsOf(after, c.nodeName))
	c.metrics.endpointChanges.Inc()
	c.metrics.endpointsPending.Inc()
	c.changed.Send()
}

// taintToBeDeleted is set by the cluster autoscaler on a node that it is about to delete.
const taintToBeDeleted = "ToBeDeletedByClusterAutoscaler"

// nodeInfo is what a back end's settings depend on, besides the configuration.
type nodeInfo struct {
	ips      []netip.Addr
	podCIDRs []netip.Prefix
	// clusterCIDRs are the podSubnet of kubeadm's configuration, if that was read.
	clusterCIDRs []netip.Prefix
}

func (c *clusterState) onNode(_, node *v1.Node) {
	c.status.SetEligible(node != nil && node.DeletionTimestamp == nil &&
		!slices.ContainsFunc(node.Spec.Taints, func(t v1.Taint) bool { return t.Key == taintToBeDeleted }))
	if node == nil {
		c.changed.Send()
		return // its pods may still run, so the rules stay as they are
	}
	c.setNode(node)
}

func (c *clusterState) setNode(node *v1.Node) {
	ips, podCIDRs := primaryIPs(c.givenIPs, node.Status.Addresses), parseSubnets(strings.Join(node.Spec.PodCIDRs, ","))
	nodePortIPs := slices.Clone(ips)
	for _, address := range node.Status.Addresses {
		if ip, err := netip.ParseAddr(address.Address); err == nil && !slices.Contains(nodePortIPs, ip) {
			nodePortIPs = append(nodePortIPs, ip)
		}
	}
	settings, _ := c.config.Settings(c.mode, ips, podCIDRs) // after an error, no rule is written
	nodePortIPs = slices.DeleteFunc(nodePortIPs, func(ip netip.Addr) bool { return !settings.ServesNodePorts(ip) })
	c.mu.Lock()
	defer c.mu.Unlock()
	c.node.ips, c.node.podCIDRs = ips, podCIDRs
	c.topology = service.Node{Zone: node.Labels[v1.LabelTopologyZone], IPs: ips, NodePortIPs: nodePortIPs}
	c.applyGates()
}

// followGates applies the gates again at each change of release, until ctx ends.
func (c *clusterState) followGates(ctx context.Context) error {
	for {
		changed := c.gates.Changed()
		c.mu.Lock()
		c.applyGates()
		c.mu.Unlock()
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		}
	}
}

// applyGates gives the model the node, with what the gates now leave out. The caller holds the lock.
func (c *clusterState) applyGates() {
	c.topology.Omit = service.Omissions{
		ExternalIPs:      !c.gates.On("AllowServiceExternalIPs"),
		NodeHints:        !c.gates.On("PreferSameTrafficDistribution"),
		LabelledHeadless: !c.gates.On("ServeServicesLabelledHeadless"),
	}
	c.model.SetNode(c.topology)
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
