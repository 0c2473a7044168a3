package staticpod

import (
	"context"
	"log/slog"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"keelson/internal/podspec"
)

// dryRunRetryDelay is the delay after a dry run has failed.
const dryRunRetryDelay = time.Minute

// checkAdoptions ends each adoption whose manifest differs from the mirror pod that the stock kubelet created. Such a
// manifest was edited after that kubelet had stopped, so its pod must be replaced. Until the comparison can be made,
// the pod keeps running.
func (s *Manifests) checkAdoptions(ctx context.Context, entries []entry) {
	s.unchecked.Store(slices.ContainsFunc(s.checkpoint.Adopted, func(a adoption) bool { return a.Unchecked }))
	mirrors := s.mirrors.Load()
	if mirrors == nil || time.Now().Before(s.nextDryRun) {
		return
	}
	for i, a := range s.checkpoint.Adopted {
		e := slices.IndexFunc(entries, func(e entry) bool { return e.Digest == a.Digest })
		m := slices.IndexFunc(*mirrors, func(m *v1.Pod) bool { return m.Annotations[podspec.MirrorAnnotation] == string(a.UID) })
		if !a.Unchecked || e < 0 || m < 0 {
			continue
		}
		mirror, manifest := (*mirrors)[m], entries[e].Pod
		if !mirrorMatches(mirror, manifest, manifest) {
			// Admission, such as a LimitRange or a webhook, may have caused the difference.
			admitted, err := s.options.DryRunMirror(ctx, newPod(entries[e].manifest, a.UID, time.Now()))
			if err != nil {
				slog.Debug("Cannot tell whether a static pod's manifest was edited", "pod", keyOf(manifest).String(), "err", err)
				s.nextDryRun = time.Now().Add(dryRunRetryDelay)
				time.AfterFunc(dryRunRetryDelay, s.mirrorsChanged.Send)
				return
			}
			if !mirrorMatches(mirror, admitted, manifest) {
				s.checkpoint.Adopted[i].Digest = ""
			}
		}
		s.checkpoint.Adopted[i].Unchecked = false
	}
}

// mirrorMatches reports whether a mirror pod has the pod's spec, and its values for the labels and annotations that the
// manifest sets. It ignores the fields that depend on the cluster's defaults, PriorityClasses and RuntimeClasses.
func mirrorMatches(mirror, pod, manifest *v1.Pod) bool {
	spec := mirror.Spec
	spec.Priority, spec.PreemptionPolicy = pod.Spec.Priority, pod.Spec.PreemptionPolicy
	spec.Tolerations, spec.NodeSelector, spec.Overhead = pod.Spec.Tolerations, pod.Spec.NodeSelector, pod.Spec.Overhead
	agree := func(named, a, b map[string]string) bool {
		for key := range named {
			if a[key] != b[key] {
				return false
			}
		}
		return true
	}
	return equality.Semantic.DeepEqual(spec, pod.Spec) &&
		agree(manifest.Labels, pod.Labels, mirror.Labels) && agree(manifest.Annotations, pod.Annotations, mirror.Annotations)
}
