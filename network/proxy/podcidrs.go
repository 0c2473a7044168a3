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

// keptSubnets names the one item on the shelf of kubeadm's pod subnets.
const keptSubnets = "podSubnet"

// learnClusterCIDRs reads the pod subnet that kubeadm would have given to kube-proxy as clusterCIDR,
// and returns once it has an answer. It calls ready when rules may be written. A request that fails
// is no answer: rules without the subnet would replace the last run's, and end their masquerade.
func (c *cluster) learnClusterCIDRs(ctx context.Context, read func(context.Context) (*v1.ConfigMap, error), shelf kube.OfflineStore, ready func()) {
	var kept map[string][]byte
	var isKept bool
	if shelf != nil {
		kept, isKept = shelf.Items()
		c.setClusterCIDRs(parseSubnets(string(kept[keptSubnets])))
	}
	for pauses, first := slowRetries(), true; ; first = false {
		// An offline boot has no better rules to spare, so it goes by what was kept, even if that is nothing.
		offline := shelf != nil && shelf.Offline()
		if offline {
			ready()
		}
		request, cancel := context.WithTimeout(ctx, 5*time.Second)
		object, err := read(request)
		cancel()
		// An API server that has just started refuses everyone, so a refusal counts only once it has listed something.
		if err == nil || apierrors.IsNotFound(err) || apierrors.IsForbidden(err) && !offline {
			var subnets string
			if err == nil {
				subnets = podSubnets(object.Data["ClusterConfiguration"])
				slog.Info("Read clusterCIDR from kubeadm's configuration", "cidrs", subnets)
			}
			if c.setClusterCIDRs(parseSubnets(subnets)); shelf != nil {
				shelf.Put(keptSubnets, []byte(subnets))
				shelf.Retain(map[string]bool{keptSubnets: true})
			}
			ready()
			return
		}
		if isKept {
			ready()
		} else if first && !offline && ctx.Err() == nil {
			slog.Warn("The proxy half waits for kubeadm's configuration; Service rules stay as they are", "err", err)
		}
		if !wake.Sleep(ctx, pauses.Step(), nil) {
			return
		}
	}
}

func (c *cluster) setClusterCIDRs(cidrs []netip.Prefix) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.node.clusterCIDRs = cidrs
	c.changed.Send()
}

// podSubnets returns those of a kubeadm ClusterConfiguration, with commas between them.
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
