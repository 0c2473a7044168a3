package takeover

import (
	"context"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/admission"
	"keelson/cri/spec"
	"keelson/internal/podspec"
	"keelson/internal/version"
	networkpolicy "keelson/network/pod/policy"
	"keelson/volumes"
)

// sameHashSince is the first release whose kubelet computes a container's hash as Keelson does.
const sameHashSince version.Release = 31

func (s *survey) checkVersions(ctx context.Context) {
	server, err := s.asNode.Version(ctx, false)
	if err == nil {
		s.cfg.Release.Follow(server) // for the checks that read a gate
		err = s.compareVersions(s.node.Status.NodeInfo.KubeletVersion, server, s.cfg.Release.Release())
	}
	if err != nil {
		s.add(warn, "version", "not checked: "+err.Error(),
			fmt.Sprintf(`see that "kubectl version" and "kubelet --version" are from %s to %s`, version.Oldest, version.Newest))
	}
}

// compareVersions compares the node's current agent and its API server with the release that Keelson would behave as.
func (r *report) compareVersions(agent string, server version.Kubernetes, own version.Release) error {
	parsed, err := version.Parse(agent)
	if err != nil {
		return err
	}
	before := len(r.Findings)
	switch was := parsed.Release; {
	case was < sameHashSince:
		r.add(fail, "version", fmt.Sprintf("the kubelet is %s, so the switch would restart every container, and so would the way back", agent),
			fmt.Sprintf("upgrade the kubelet to %s first", version.Oldest))
	case was != own:
		remedy := "try a node that you can drain first"
		if version.Oldest <= was && was < own {
			remedy = fmt.Sprintf("to keep the release, add --kubernetes-release=%s to Keelson's flags", was)
		}
		r.add(warn, "version", fmt.Sprintf("the kubelet is %s and Keelson would behave as %s, so the switch also changes the node's release", agent, own), remedy)
	}
	if server.Release < own || server.Release > own+version.MaxSkew {
		r.add(fail, "version", fmt.Sprintf("the API server is %s, and a node of %s needs %[2]s to %s", server, own, own+version.MaxSkew),
			"stay on stock while the control plane is outside that range")
	}
	if len(r.Findings) == before {
		r.pass("version", "the node is at %s, and the API server at %s", agent, server)
	}
	return nil
}

func (s *survey) checkNetworkPolicy(ctx context.Context) {
	if s.cfg.EnforcesNetworkPolicy() && s.require("policy", s.asNode.canWatchPolicies(ctx), networkpolicy.ErrNoRights.Error()) {
		s.pass("policy", "the node may read network policies, and what they select")
	}
}

// checkPods finds the pods that Keelson could not start again.
func (s *survey) checkPods(ctx context.Context, features *rt.RuntimeFeatures) {
	policy := admission.Policy{
		AllowedUnsafeSysctls: s.cfg.AllowedUnsafeSysctls, AppArmor: spec.ReadHost().AppArmor,
		// A runtime that did not answer is reported by another check.
		SupplementalGroupsPolicy: features == nil || features.GetSupplementalGroupsPolicy(),
	}
	s.require("config", policy.Validate(), configRemedy)
	// Ignore pressure conditions and taints, which are transient and apply under either agent.
	node := s.node.DeepCopy()
	node.Status.Conditions, node.Spec.Taints = nil, nil
	before, checked := len(s.Findings), 0
	for i := range s.pods {
		pod := &s.pods[i]
		if podspec.IsTerminal(pod.Status.Phase) {
			continue
		}
		checked++
		name := pod.Namespace + "/" + pod.Name
		if result := admission.Check(pod, nil, node, policy); result.Reason != "" && !result.Shortage && !result.Affinity {
			s.add(fail, "pods", fmt.Sprintf("%s would be refused: %s: %s", name, result.Reason, result.Message), "change the pod, or move it to another node")
		}
		if readsUnquotedEnvFile(pod, s.node.Status.NodeInfo.KubeletVersion) {
			s.add(fail, "pods", name+" has a fileKeyRef, whose file this kubelet reads as KEY=value and Keelson as KEY='value'",
				"move the pod to another node, and quote the values before it runs on Keelson")
		}
		for _, volume := range pod.Spec.Volumes {
			kind, err := s.unsupportedKind(ctx, pod, &volume)
			if err != nil {
				s.add(warn, "pods", fmt.Sprintf("%s: volume %s was not checked: %v", name, volume.Name, err), "compare its kind with docs/volumes.md")
			} else if kind != "" {
				s.add(fail, "pods", fmt.Sprintf("%s: volume %s is of kind %s, which Keelson lacks", name, volume.Name, kind),
					"use a CSI driver or another kind of volume, or move the pod to another node")
			}
		}
	}
	if len(s.Findings) == before {
		s.pass("pods", "Keelson can run all %d", checked)
	}
}

// readsUnquotedEnvFile reports whether a pod has a fileKeyRef under stock 1.34, whose alpha syntax later releases refuse.
func readsUnquotedEnvFile(pod *v1.Pod, agentVersion string) bool {
	if !strings.HasPrefix(agentVersion, "v1.34.") || strings.Contains(agentVersion, "keelson") {
		return false
	}
	for c := range podspec.Containers(pod) {
		if slices.ContainsFunc(c.Env, func(e v1.EnvVar) bool { return e.ValueFrom != nil && e.ValueFrom.FileKeyRef != nil }) {
			return true
		}
	}
	return false
}

// unsupportedKind returns the kind of a volume, or of its PersistentVolume, if Keelson cannot mount it.
func (s *survey) unsupportedKind(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (string, error) {
	claimName, isClaim := volumes.ClaimName(pod, volume)
	if !isClaim {
		return volumes.UnsupportedKind(volume, pod.Namespace)
	}
	claim, err := s.asNode.PersistentVolumeClaims(pod.Namespace).Get(ctx, claimName, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	pv, err := s.asNode.PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	return volumes.UnsupportedPVKind(pv)
}
