package proxy

import (
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/network/proxy/service"
)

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
	info := nodeInfo{ips: primaryIPs(c.givenIPs, node.Status.Addresses)}
	for _, text := range node.Spec.PodCIDRs {
		if cidr, err := netip.ParsePrefix(text); err == nil {
			info.podCIDRs = append(info.podCIDRs, cidr)
		}
	}
	nodePortIPs := slices.Clone(info.ips)
	for _, address := range node.Status.Addresses {
		if ip, err := netip.ParseAddr(address.Address); err == nil && !slices.Contains(nodePortIPs, ip) {
			nodePortIPs = append(nodePortIPs, ip)
		}
	}
	settings, _ := c.config.Settings(c.mode, info.ips, info.podCIDRs) // after an error, no rule is written
	nodePortIPs = slices.DeleteFunc(nodePortIPs, func(ip netip.Addr) bool { return !settings.ServesNodePorts(ip) })
	c.mu.Lock()
	defer c.mu.Unlock()
	c.node.ips, c.node.podCIDRs = info.ips, info.podCIDRs
	c.model.SetNode(service.Node{Zone: node.Labels[v1.LabelTopologyZone], IPs: info.ips, NodePortIPs: nodePortIPs})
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
