package network

import (
	"context"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

// SetPodsInNodeCIDRs says whether this node's pods are known to have their addresses from
// the Node's pod CIDRs. Many network add-ons ignore those, so it is not assumed.
func (p *Proxy) SetPodsInNodeCIDRs(known bool) {
	if w := p.working.Load(); p.podsInNodeCIDRs.Swap(known) != known && w != nil {
		w.cluster.changed.Send()
	}
}

// usualPodCIDRs returns what tells pods from other clients on a node that has no configuration.
func (n nodeFacts) usualPodCIDRs(podsInNodeCIDRs bool) []netip.Prefix {
	if len(n.clusterCIDRs) == 0 && podsInNodeCIDRs {
		return n.podCIDRs
	}
	return n.clusterCIDRs
}

// learnClusterCIDRs reads the pod subnet that kubeadm would have given to kube-proxy as
// clusterCIDR. It calls tried after the first request, and returns once it has an answer.
func (c *cluster) learnClusterCIDRs(ctx context.Context, client *kube.Client, tried func()) {
	for pauses := slowRetries(); ; {
		request, cancel := context.WithTimeout(ctx, 5*time.Second)
		// kubeadm lets every node read this one.
		object, err := client.ConfigMaps(metav1.NamespaceSystem).Get(request, "kubeadm-config", metav1.GetOptions{})
		cancel()
		if err == nil {
			cidrs := podSubnets(object.Data["ClusterConfiguration"])
			slog.Info("Read clusterCIDR from kubeadm's configuration", "cidrs", cidrs)
			c.mu.Lock()
			c.node.clusterCIDRs = cidrs
			c.mu.Unlock()
			c.changed.Send()
		}
		tried()
		if err == nil || apierrors.IsNotFound(err) || apierrors.IsForbidden(err) || !wake.Sleep(ctx, pauses.Step(), nil) {
			return
		}
	}
}

// podSubnets returns those of a kubeadm ClusterConfiguration.
func podSubnets(text string) (cidrs []netip.Prefix) {
	var configuration struct {
		Networking struct {
			PodSubnet string `json:"podSubnet"`
		} `json:"networking"`
	}
	if yaml.Unmarshal([]byte(text), &configuration) != nil {
		return nil
	}
	for word := range strings.SplitSeq(configuration.Networking.PodSubnet, ",") {
		if cidr, err := netip.ParsePrefix(strings.TrimSpace(word)); err == nil {
			cidrs = append(cidrs, cidr.Masked())
		}
	}
	return cidrs
}
