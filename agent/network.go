package agent

import (
	"context"

	"keelson/agent/config"
	"keelson/agent/diagnose"
	"keelson/cri"
	"keelson/network/pod/bridge"
	"keelson/network/pod/cni"
)

func (a *Agent) wireNetwork() error {
	var builtIn *bridge.Network
	if a.cfg.PodNetwork == config.BridgeNetwork {
		builtIn = bridge.New(a.cfg.NodeName, a.node, a.runtime, a.client, func(other error) {
			note := ""
			if other != nil {
				note = "--pod-network=bridge: " + other.Error()
			}
			a.node.SetNetworkNote(note)
			a.setPodsInNodeCIDRs(bridge.IsInUse(other))
		})
		a.setPodsInNodeCIDRs(true)
		a.node.AlsoOnChange(builtIn.NodeChanged)
		a.parts = append(a.parts, builtIn.Run)
	}
	explainer := &cni.Explainer{Runtime: a.runtime}
	a.node.ExplainNetwork(func(ctx context.Context, message string) []string {
		if builtIn != nil {
			if err := builtIn.Obstacle(); err != nil {
				return []string{"--pod-network=bridge: " + err.Error()}
			}
		}
		return explainer.Explain(ctx, message)
	})
	// A worker gives RunPodSandbox twice the time of other calls.
	a.parts = append(a.parts, cni.NewReclaimer(a.runtime, 2*a.pods.machine.CallTimeout).Run)
	return nil
}

// setPodsInNodeCIDRs tells the proxy half, if there is one, what only this half can know.
func (a *Agent) setPodsInNodeCIDRs(known bool) {
	if a.proxy != nil {
		a.proxy.SetPodsInNodeCIDRs(known)
	}
}

func (a *Agent) podNetwork() diagnose.PodNetwork {
	return diagnose.PodNetwork{
		Namespace: func(ctx context.Context, sandbox string) (string, error) {
			return cri.NetworkNamespace(ctx, a.runtime, sandbox)
		},
	}
}
