package proxy

import (
	"context"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/yaml"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

// SetPodsInNodeCIDRs says whether this node's pods are known to have their addresses from
// the Node's pod CIDRs. Many network add-ons ignore those, so it is not assumed.
func (p *Proxy) SetPodsInNodeCIDRs(known bool) {
	if state := p.state.Load(); p.podsInNodeCIDRs.Swap(known) != known && state != nil {
		state.cluster.changed.Send()
	}
}

// defaultPodCIDRs returns the ranges that tell pods from other clients when there is no configuration file.
func (n nodeInfo) defaultPodCIDRs(podsInNodeCIDRs bool) []netip.Prefix {
	if len(n.clusterCIDRs) == 0 && podsInNodeCIDRs {
		return n.podCIDRs
	}
	return n.clusterCIDRs
}

// podSubnetKey is the name of kubeadm's pod subnet in the offline store.
const podSubnetKey = "podSubnet"

// fetchClusterCIDRs reads the pod subnet that kubeadm would have given to kube-proxy as clusterCIDR. It calls ready
// when rules may be written. It retries a failed request, and does not take it for an empty subnet: rules without the
// subnet would replace those of the last run, and stop their masquerading.
func (c *clusterState) fetchClusterCIDRs(ctx context.Context, read func(context.Context) (*v1.ConfigMap, error), store kube.OfflineStore, ready func()) {
	var saved map[string][]byte
	var isSaved bool
	if store != nil {
		saved, isSaved = store.Items()
		c.setClusterCIDRs(parseSubnets(string(saved[podSubnetKey])))
	}
	for backoff, first := slowBackoff(), true; ; first = false {
		// After an offline boot there are no earlier rules to protect, so the saved subnet is used even if it is empty.
		offline := store != nil && store.Offline()
		if offline {
			ready()
		}
		request, cancel := context.WithTimeout(ctx, 5*time.Second)
		object, err := read(request)
		cancel()
		// An API server that has just started forbids everything, so Forbidden counts only after a list has succeeded.
		if err == nil || apierrors.IsNotFound(err) || apierrors.IsForbidden(err) && !offline {
			var subnets string
			if err == nil {
				subnets = podSubnets(object.Data["ClusterConfiguration"])
				slog.Info("Read clusterCIDR from kubeadm's configuration", "cidrs", subnets)
			}
			if c.setClusterCIDRs(parseSubnets(subnets)); store != nil {
				store.Put(podSubnetKey, []byte(subnets))
				store.Retain(map[string]bool{podSubnetKey: true})
			}
			ready()
			return
		}
		if isSaved {
			ready()
		} else if first && !offline && ctx.Err() == nil {
			slog.Warn("The proxy half waits for kubeadm's configuration; Service rules stay as they are", "err", err)
		}
		if !wake.Sleep(ctx, backoff.Step(), nil) {
			return
		}
	}
}

func (c *clusterState) setClusterCIDRs(cidrs []netip.Prefix) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.node.clusterCIDRs = cidrs
	c.changed.Send()
}

// podSubnets returns the comma-separated pod subnets of a kubeadm ClusterConfiguration.
func podSubnets(text string) string {
	var configuration struct {
		Networking struct {
			PodSubnet string `json:"podSubnet"`
		} `json:"networking"`
	}
	if yaml.Unmarshal([]byte(text), &configuration) != nil {
		return ""
	}
	return configuration.Networking.PodSubnet
}

func parseSubnets(text string) (cidrs []netip.Prefix) {
	for word := range strings.SplitSeq(text, ",") {
		if cidr, err := netip.ParsePrefix(strings.TrimSpace(word)); err == nil {
			cidrs = append(cidrs, cidr.Masked())
		}
	}
	return cidrs
}
