package bridge

import (
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

// A peer is one pod range of another node.
type peer struct {
	node string
	pods netip.Prefix
	// via is the node's address in that family, and invalid if it has none.
	via netip.Addr
}

func newNodeCache(source kube.Source[*v1.NodeList], changed wake.Signal) *kube.Cache[*v1.Node] {
	var forbidden sync.Once
	return kube.NewCache(source, kube.CacheOptions[*v1.Node]{
		Trim: trim,
		OnChange: func(before, after *v1.Node) {
			if before == nil || after == nil || !slices.Equal(before.Spec.PodCIDRs, after.Spec.PodCIDRs) ||
				!slices.Equal(before.Status.Addresses, after.Status.Addresses) {
				changed.Send()
			}
		},
		OnError: func(err error) {
			if apierrors.IsForbidden(err) {
				forbidden.Do(func() {
					slog.Warn("Routes to other nodes' pods need list and watch on Nodes: apply deploy/bridge-rbac.yaml. A cluster of one node can do without", "err", err)
				})
			}
		},
	})
}

func trim(node *v1.Node) {
	*node = v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: node.Name, UID: node.UID, ResourceVersion: node.ResourceVersion},
		Spec:       v1.NodeSpec{PodCIDRs: node.Spec.PodCIDRs},
		Status: v1.NodeStatus{Addresses: slices.DeleteFunc(node.Status.Addresses, func(a v1.NodeAddress) bool {
			return a.Type != v1.NodeInternalIP
		})},
	}
}

// peersOf returns the other nodes' ranges in the families of this node's own. It leaves out a range
// that would capture this node's pods or addresses. Of two nodes with one range, the first by name has it.
func peersOf(nodes []*v1.Node, self string, own []netip.Prefix, ips []netip.Addr) (peers []peer) {
	slices.SortFunc(nodes, func(a, b *v1.Node) int { return strings.Compare(a.Name, b.Name) })
	taken := map[netip.Prefix]bool{}
	for _, node := range nodes {
		for _, pods := range parseAll(node.Spec.PodCIDRs, parsePrefix) {
			is4 := pods.Addr().Is4()
			if node.Name == self || taken[pods] || slices.ContainsFunc(own, pods.Overlaps) || slices.ContainsFunc(ips, pods.Contains) ||
				!slices.ContainsFunc(own, func(p netip.Prefix) bool { return p.Addr().Is4() == is4 }) {
				continue
			}
			p := peer{node: node.Name, pods: pods}
			for _, address := range node.Status.Addresses {
				if ip, err := netip.ParseAddr(address.Address); err == nil && ip.Is4() == is4 && !p.via.IsValid() {
					p.via = ip
				}
			}
			taken[pods], peers = true, append(peers, p)
		}
	}
	return peers
}
