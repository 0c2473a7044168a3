package takeover

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/admission"
	"keelson/cri/spec"
	"keelson/internal/podspec"
	"keelson/volumes"
)

// checkPods finds the pods that Keelson could not start again.
func (s *survey) checkPods(ctx context.Context, features *rt.RuntimeFeatures) {
	policy := admission.Policy{
		AllowedUnsafeSysctls: s.cfg.AllowedUnsafeSysctls, AppArmor: spec.ReadHost().AppArmor,
		// A runtime that did not answer is reported by another check.
		SupplementalGroupsPolicy: features == nil || features.GetSupplementalGroupsPolicy(),
	}
	if err := policy.Validate(); err != nil {
		s.add(fail, "config", err.Error(), "correct or remove it; Keelson would not start")
	}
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
