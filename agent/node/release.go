package node

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/gates"
	"keelson/internal/wake"
)

// declaredFeatures lists the features that the scheduler and the API server may rely on. Of those that Kubernetes
// defines, it has only the ones that Keelson implements, whatever other gates are set.
func declaredFeatures(g gates.Set) (names []string) {
	if !g.On("NodeDeclaredFeatures") {
		return nil
	}
	for name, on := range map[string]bool{
		"ExtendWebSocketsToKubelet":               g.On("ExtendWebSocketsToKubelet"),
		"InPlacePodLevelResourcesVerticalScaling": g.On("InPlacePodLevelResourcesVerticalScaling") && !g.TurnedOff("PodLevelResources"),
		"InPlacePodVerticalScalingInitContainers": g.On("InPlacePodVerticalScalingInitContainers"),
		"RestartAllContainersOnContainerExits":    g.On("RestartAllContainersOnContainerExits") && g.On("ContainerRestartRules"),
	} {
		if on {
			names = append(names, name)
		}
	}
	slices.Sort(names) // as the API server requires
	return names
}

func (s settings) readRelease(local *localState) {
	local.version, local.features = s.cfg.Release.String(), declaredFeatures(s.cfg.Gates)
}

// ensureRelease keeps the first write to the Node from reporting a release that the API server has not been asked for.
func (n *Node) ensureRelease(ctx context.Context) {
	n.options.Follower.Ensure(ctx)
	n.update(n.readRelease)
}

// followRelease updates the status at each change of release.
func (n *Node) followRelease(ctx context.Context) {
	for {
		changed := n.cfg.Release.Changed()
		if n.update(n.readRelease); !wake.Await(ctx, changed) {
			return
		}
	}
}

func (n *Node) recordReleaseChange(before, after *v1.Node) {
	if was, is := before.Status.NodeInfo.KubeletVersion, after.Status.NodeInfo.KubeletVersion; was != "" && was != is {
		n.Event(v1.EventTypeNormal, "VersionChanged", fmt.Sprintf("Node %s was at %s, and is now at %s", after.Name, was, is))
	}
}
