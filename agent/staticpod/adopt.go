package staticpod

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

// staticSandboxes picks the sandboxes of static pods, the newest first.
func staticSandboxes(all []*rt.PodSandbox) []*rt.PodSandbox {
	newestFirst := slices.SortedFunc(slices.Values(all), func(a, b *rt.PodSandbox) int { return cmp.Compare(b.CreatedAt, a.CreatedAt) })
	return slices.DeleteFunc(newestFirst, func(s *rt.PodSandbox) bool {
		return !podspec.IsStaticSource(s.Annotations) || s.GetMetadata().GetUid() == ""
	})
}

func podNameOf(s *rt.PodSandbox) types.NamespacedName {
	return types.NamespacedName{Namespace: s.Metadata.Namespace, Name: s.Metadata.Name}
}

// takeOver adopts each ready sandbox that the stock kubelet started for the manifest with the same pod name. It returns
// the ready sandboxes that have no manifest, but may belong to one that cannot be read.
func (c *checkpoint) takeOver(sandboxes []*rt.PodSandbox, entries []entry, results []readResult) (unmatched []*rt.PodSandbox) {
	var taken []types.NamespacedName
	for _, s := range sandboxes {
		name, uid, source := podNameOf(s), types.UID(s.Metadata.Uid), s.Annotations[podspec.SourceAnnotation]
		if s.State != rt.PodSandboxState_SANDBOX_READY || slices.Contains(taken, name) {
			continue
		}
		taken = append(taken, name)
		named := func(e entry) bool { return e.key() == name }
		unreadable := func(result readResult) bool {
			return result.source == source && !result.usable() && !slices.ContainsFunc(entries, func(e entry) bool { return e.Origin == result.origin })
		}
		broken := func(result readResult) bool { return unreadable(result) && result.err != nil }
		if i := slices.IndexFunc(entries, named); i >= 0 {
			older := func(result readResult) bool {
				return result.origin == entries[i].Origin && !result.changed.IsZero() && result.changed.Before(time.Unix(0, s.CreatedAt))
			}
			c.adopt(adoption{uid, entries[i].Digest, !slices.ContainsFunc(results, older)})
		} else if !slices.ContainsFunc(c.Entries, named) && slices.ContainsFunc(results, unreadable) {
			unmatched = append(unmatched, s)
			if slices.ContainsFunc(results, broken) && source == podspec.SourceFile && !c.isAssigned(uid) {
				// Fixing the file counts as an edit, so the sandbox is recorded without a digest and is then replaced.
				c.Adopted = append(c.Adopted, adoption{UID: uid})
			}
		}
	}
	return unmatched
}

// adopt records that a running sandbox belongs to a digest, unless its UID is already assigned to another.
func (c *checkpoint) adopt(found adoption) {
	own := found.UID == ownUID(found.Digest)
	if !own && c.isAssigned(found.UID) {
		return
	}
	c.Adopted = slices.DeleteFunc(c.Adopted, func(a adoption) bool { return a.Digest == found.Digest })
	if !own {
		c.Adopted = append(c.Adopted, found)
	}
}

// isAssigned reports whether it is already decided which manifest a UID belongs to.
func (c *checkpoint) isAssigned(uid types.UID) bool {
	return isOwnUID(uid) || slices.ContainsFunc(c.Adopted, func(a adoption) bool { return a.UID == uid })
}

// uid returns the pod UID for a digest: the adopted one if there is one, or else Keelson's own.
func (c *checkpoint) uid(digest string) types.UID {
	for _, a := range c.Adopted {
		if a.Digest == digest {
			return a.UID
		}
	}
	return ownUID(digest)
}

// forgetUnused drops the adoptions that have neither a sandbox nor a manifest.
func (c *checkpoint) forgetUnused(sandboxes []*rt.PodSandbox) {
	c.Adopted = slices.DeleteFunc(c.Adopted, func(a adoption) bool {
		return !slices.ContainsFunc(sandboxes, func(s *rt.PodSandbox) bool { return s.Metadata.Uid == string(a.UID) }) &&
			!slices.ContainsFunc(c.Entries, func(e entry) bool { return e.Digest == a.Digest })
	})
}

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
				slog.Debug("Cannot tell whether a static pod's manifest was edited", "pod", podspec.Name(manifest).String(), "err", err)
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
