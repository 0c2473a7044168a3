package takeover

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/admission"
	"keelson/internal/podspec"
	"keelson/volumes/csi"
)

// checkPods finds the pods that Keelson could not start again.
func (s *survey) checkPods(ctx context.Context, features *rt.RuntimeFeatures) {
	policy := admission.Policy{
		AllowedUnsafeSysctls: s.cfg.AllowedUnsafeSysctls, AppArmor: admission.HostAppArmor(),
		// A runtime that did not answer is a finding of its own.
		SupplementalGroupsPolicy: features == nil || features.GetSupplementalGroupsPolicy(),
	}
	if err := policy.Validate(); err != nil {
		s.add(fail, "config", err.Error(), "correct or remove it; Keelson would not start")
	}
	// Pressure and taints come and go, under either agent.
	calm := s.node.DeepCopy()
	calm.Status.Conditions, calm.Spec.Taints = nil, nil
	before, checked := len(s.Findings), 0
	for i := range s.pods {
		pod := &s.pods[i]
		if podspec.IsTerminal(pod.Status.Phase) {
			continue
		}
		checked++
		name := pod.Namespace + "/" + pod.Name
		if verdict := admission.Check(pod, nil, calm, policy); verdict.Reason != "" && !verdict.Shortage && !verdict.Affinity {
			s.add(fail, "pods", fmt.Sprintf("%s would be refused: %s: %s", name, verdict.Reason, verdict.Message), "change the pod, or move it to another node")
		}
		for _, volume := range pod.Spec.Volumes {
			kind, err := s.lackingKind(ctx, pod, &volume)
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

// lackingKind returns the kind of a volume, or of what it claims, if Keelson cannot mount it.
func (s *survey) lackingKind(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (string, error) {
	claimName := pod.Name + "-" + volume.Name
	switch {
	case volume.PersistentVolumeClaim != nil:
		claimName = volume.PersistentVolumeClaim.ClaimName
	case volume.Ephemeral == nil:
		return lackingInline(volume, pod.Namespace)
	}
	claim, err := s.asNode.PersistentVolumeClaims(pod.Namespace).Get(ctx, claimName, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	pv, err := s.asNode.PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	if migrated, err := csi.Migrate(pv); migrated != nil || err != nil {
		return "", err
	}
	return kindBeyond(pv.Spec.PersistentVolumeSource, "csi", "local", "nfs", "hostPath"), nil
}

// lackingInline leaves the sources of a projected volume to admission, which refuses those that Keelson lacks.
func lackingInline(volume *v1.Volume, namespace string) (string, error) {
	kind := kindBeyond(volume.VolumeSource, "configMap", "secret", "downwardAPI", "projected", "emptyDir", "hostPath", "image", "nfs", "csi")
	if kind == "" {
		return "", nil
	}
	if migrated, err := csi.MigrateInline(volume, namespace); migrated != nil || err != nil {
		return "", err
	}
	return kind, nil
}

// kindBeyond names a source's kind as a manifest spells it, unless it is one of those known.
func kindBeyond[T v1.VolumeSource | v1.PersistentVolumeSource](source T, known ...string) string {
	var fields map[string]json.RawMessage
	text, _ := json.Marshal(source) // what was decoded encodes, and decodes again
	_ = json.Unmarshal(text, &fields)
	return strings.Join(slices.DeleteFunc(slices.Sorted(maps.Keys(fields)), func(kind string) bool { return slices.Contains(known, kind) }), ", ")
}
