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
func (a *Agent) nodeAndNetwork() *node.Node {
	var builtIn *bridge.Network
	explainer := &cni.Explainer{Runtime: a.runtime}
	options := node.Options{
		Config: a.cfg, Client: a.client, Runtime: a.runtime, Events: a.events,
		OnChange: func() {
			a.pool.NodeChanged()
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
	if a.proxy != nil {
		options.ProxySynced = a.proxy.Synced()
	}
	n, err := node.New(options)
	if a.check(err); err != nil {
		return nil
	}
	if a.cfg.PodNetwork == config.BridgeNetwork {
		builtIn = a.bridge(n)
	}
	// A worker gives RunPodSandbox twice the time of other calls.
	a.run(n.Run, cni.NewReclaimer(a.runtime, 2*a.cfg.RuntimeRequestTimeout.Duration).Run)
	if *a.cfg.MakeIPTablesUtilChains {
		a.run(hostrules.Run)
	}
	return n
}

func (a *Agent) bridge(n *node.Node) *bridge.Network {
	network := bridge.New(a.cfg.NodeName, n, a.runtime, a.client, func(other error) {
		note := ""
		if other != nil {
			note = "--pod-network=bridge: " + other.Error()
		}
		n.SetNetworkNote(note)
		a.setPodsInNodeCIDRs(bridge.IsInUse(other))
	})
	a.setPodsInNodeCIDRs(true)
	a.run(network.Run)
	return network
}
