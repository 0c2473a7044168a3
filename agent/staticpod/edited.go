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

// checkRetry is the pause after the API server could not say what it makes of a manifest.
const checkRetry = time.Minute

// checkAdoptions ends each adoption whose manifest is not the one that the kubelet's mirror pod
// shows: it was edited after the kubelet had stopped. While in doubt, the pod keeps running.
func (s *Static) checkAdoptions(ctx context.Context, entries []entry) {
	s.unchecked.Store(slices.ContainsFunc(s.record.Adopted, func(a adoption) bool { return a.Unchecked }))
	mirrors := s.mirrors.Load()
	if mirrors == nil || time.Now().Before(s.checkAt) {
		return
	}
	for i, a := range s.record.Adopted {
		e := slices.IndexFunc(entries, func(e entry) bool { return e.Digest == a.Digest })
		m := slices.IndexFunc(*mirrors, func(m *v1.Pod) bool { return m.Annotations[podspec.MirrorAnnotation] == string(a.UID) })
		if !a.Unchecked || e < 0 || m < 0 {
			continue
		}
		mirror, manifest := (*mirrors)[m], entries[e].Pod
		if !mirrorShows(mirror, manifest, manifest) {
			// The difference may be the work of admission, such as a LimitRange or a webhook.
			admitted, err := s.options.Admit(ctx, identify(entries[e].manifest, a.UID, time.Now()))
			if err != nil {
				slog.Debug("Cannot tell whether a static pod's manifest was edited", "pod", keyOf(manifest).String(), "err", err)
				s.checkAt = time.Now().Add(checkRetry)
				time.AfterFunc(checkRetry, s.mirrored.Send)
				return
			}
			if !mirrorShows(mirror, admitted, manifest) {
				s.record.Adopted[i].Digest = ""
			}
		}
		s.record.Adopted[i].Unchecked = false
	}
}

// mirrorShows compares a mirror with a pod: its spec, but for what depends on the cluster's
// defaults and classes, and the labels and annotations that the manifest names.
func mirrorShows(mirror, pod, manifest *v1.Pod) bool {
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
