package staticpod

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

// A sandbox is a static pod's sandbox in the runtime.
type sandbox struct {
	pod     types.NamespacedName
	uid     types.UID
	source  string
	ready   bool
	created time.Time
}

// staticSandboxes picks the sandboxes of static pods, the newest first.
func staticSandboxes(all []*rt.PodSandbox) []sandbox {
	var found []sandbox
	newestFirst := func(a, b *rt.PodSandbox) int { return cmp.Compare(b.CreatedAt, a.CreatedAt) }
	for _, s := range slices.SortedFunc(slices.Values(all), newestFirst) {
		source, meta := s.Annotations[podspec.SourceAnnotation], s.GetMetadata()
		if podspec.IsStaticSource(s.Annotations) && meta.GetUid() != "" {
			found = append(found, sandbox{
				pod: types.NamespacedName{Namespace: meta.GetNamespace(), Name: meta.GetName()},
				uid: types.UID(meta.GetUid()), source: source, ready: s.State == rt.PodSandboxState_SANDBOX_READY, created: time.Unix(0, s.CreatedAt),
			})
		}
	}
	return found
}

// takeOver adopts each ready sandbox that the stock kubelet started for the manifest with the same pod name. It returns
// the ready sandboxes that have no manifest, but may belong to one that cannot be read.
func (c *checkpoint) takeOver(sandboxes []sandbox, entries []entry, results []readResult) (unmatched []sandbox) {
	var taken []types.NamespacedName
	for _, s := range sandboxes {
		if !s.ready || slices.Contains(taken, s.pod) {
			continue
		}
		taken = append(taken, s.pod)
		named := func(e entry) bool { return e.key() == s.pod }
		unreadable := func(result readResult) bool {
			return result.source == s.source && !result.usable() && !slices.ContainsFunc(entries, func(e entry) bool { return e.Origin == result.origin })
		}
		broken := func(result readResult) bool { return unreadable(result) && result.err != nil }
		if i := slices.IndexFunc(entries, named); i >= 0 {
			older := func(result readResult) bool {
				return result.origin == entries[i].Origin && !result.changed.IsZero() && result.changed.Before(s.created)
			}
			c.adopt(adoption{s.uid, entries[i].Digest, !slices.ContainsFunc(results, older)})
		} else if !slices.ContainsFunc(c.Entries, named) && slices.ContainsFunc(results, unreadable) {
			unmatched = append(unmatched, s)
			if slices.ContainsFunc(results, broken) && s.source == podspec.SourceFile && !c.isAssigned(s.uid) {
				// Fixing the file counts as an edit, so the sandbox is recorded without a digest and is then replaced.
				c.Adopted = append(c.Adopted, adoption{UID: s.uid})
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
func (c *checkpoint) forgetUnused(sandboxes []sandbox) {
	c.Adopted = slices.DeleteFunc(c.Adopted, func(a adoption) bool {
		return !slices.ContainsFunc(sandboxes, func(s sandbox) bool { return s.uid == a.UID }) &&
			!slices.ContainsFunc(c.Entries, func(e entry) bool { return e.Digest == a.Digest })
	})
}
