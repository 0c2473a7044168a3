package agent

import (
	"context"

	"keelson/agent/config"
	"keelson/agent/node"
	"keelson/network/pod/bridge"
	"keelson/network/pod/cni"
	"keelson/network/pod/hostrules"
)

// nodeAndNetwork builds the node and the built-in pod network together, since each refers to the other:
// the network takes its ranges from the node, whose Ready condition says what is wrong with the network.
func (b *builder) nodeAndNetwork() (*node.Node, error) {
	var builtIn *bridge.Network
	explainer := &cni.Explainer{Runtime: b.runtime}
	options := node.Options{
		Config: b.cfg, Client: b.client, Follower: b.follower, Runtime: b.runtime, Events: b.events, Metrics: b.metrics,
		OnChange: func() {
			b.pool.NodeChanged()
			if builtIn != nil {
				builtIn.NodeChanged()
			}
		},
		ExplainNetwork: func(ctx context.Context, message string) []string {
			if builtIn != nil {
				if err := builtIn.ConfigError(); err != nil {
					return []string{"--pod-network=bridge: " + err.Error()}
				}
			}
			return explainer.Explain(ctx, message)
		},
	}
	if b.proxy != nil {
		options.ProxySynced = b.proxy.Synced()
	}
	n, err := node.New(options)
	if err != nil {
		return nil, err
	}
	if b.cfg.PodNetwork == config.BridgeNetwork {
		builtIn = b.bridge(n)
	}
	// A worker gives RunPodSandbox twice the time of other calls.
	b.run(n.Run, cni.NewReclaimer(b.runtime, 2*b.cfg.RuntimeRequestTimeout.Duration).Run)
	if *b.cfg.MakeIPTablesUtilChains {
		b.run(hostrules.Run)
	}
	return n, nil
}

func (b *builder) bridge(n *node.Node) *bridge.Network {
	network := bridge.New(b.cfg.NodeName, n, b.runtime, b.client, func(other error) {
		note := ""
		if other != nil {
			note = "--pod-network=bridge: " + other.Error()
		}
		n.SetNetworkNote(note)
		b.setPodsInNodeCIDRs(bridge.IsInUse(other))
	})
	b.setPodsInNodeCIDRs(true)
	b.run(network.Run)
	return network
}
