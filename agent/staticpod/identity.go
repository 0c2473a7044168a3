package staticpod

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

const (
	// stemLength is how many of a UID's 32 digits come from the digest.
	stemLength = 24
	seenFormat = "2006-01-02T15:04:05.000000000Z07:00"
)

// digest identifies a manifest by its meaning, which includes the node's name.
// Changing what goes into it restarts every static pod on upgrade.
func digest(pod *v1.Pod) (string, error) {
	data, err := json.Marshal(pod)
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:]), err
}

// ownUID makes a UID that ends in a checksum of its start. That tells Keelson's
// UIDs from the kubelet's with no record at all.
func ownUID(digest string) types.UID {
	stem := digest[:stemLength]
	return types.UID(fmt.Sprintf("%s%08x", stem, crc32.ChecksumIEEE([]byte(stem))))
}

func isOwnUID(uid types.UID) bool { return len(uid) > stemLength && ownUID(string(uid)) == uid }

// identify returns the pod to run for a manifest.
func identify(m manifest, uid types.UID, now time.Time) *v1.Pod {
	pod := m.Pod.DeepCopy()
	pod.UID = uid
	pod.Annotations[podspec.HashAnnotation] = string(uid)
	pod.Annotations[podspec.SeenAnnotation] = now.Format(seenFormat)
	pod.Status.Phase = v1.PodPending
	return pod
}

// A sandbox is the runtime's trace of a static pod.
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

// takeOver gives each running sandbox that the kubelet started to the manifest
// of the same name. It returns the running sandboxes that may still belong to a
// manifest which cannot be read.
func (r *record) takeOver(sandboxes []sandbox, entries []entry, readings []reading) (unexplained []sandbox) {
	var taken []types.NamespacedName
	for _, s := range sandboxes {
		if !s.ready || slices.Contains(taken, s.pod) {
			continue
		}
		taken = append(taken, s.pod)
		named := func(e entry) bool { return e.key() == s.pod }
		blind := func(rd reading) bool {
			return rd.source == s.source && !rd.usable() && !slices.ContainsFunc(entries, func(e entry) bool { return e.Origin == rd.origin })
		}
		broken := func(rd reading) bool { return blind(rd) && rd.err != nil }
		if i := slices.IndexFunc(entries, named); i >= 0 {
			older := func(rd reading) bool {
				return rd.origin == entries[i].Origin && !rd.changed.IsZero() && rd.changed.Before(s.created)
			}
			r.adopt(adoption{s.uid, entries[i].Digest, !slices.ContainsFunc(readings, older)})
		} else if !slices.ContainsFunc(r.Entries, named) && slices.ContainsFunc(readings, blind) {
			unexplained = append(unexplained, s)
			if slices.ContainsFunc(readings, broken) && s.source == podspec.SourceFile && !r.knows(s.uid) {
				// Mending the file is an edit, so the sandbox stands for no digest.
				r.Adopted = append(r.Adopted, adoption{UID: s.uid})
			}
		}
	}
	return unexplained
}

// adopt notes that a running sandbox stands for a digest, unless it is known to stand for another.
func (r *record) adopt(found adoption) {
	own := found.UID == ownUID(found.Digest)
	if !own && r.knows(found.UID) {
		return
	}
	r.Adopted = slices.DeleteFunc(r.Adopted, func(a adoption) bool { return a.Digest == found.Digest })
	if !own {
		r.Adopted = append(r.Adopted, found)
	}
}

// knows reports whether it is settled which manifest a UID stands for.
func (r *record) knows(uid types.UID) bool {
	return isOwnUID(uid) || slices.ContainsFunc(r.Adopted, func(a adoption) bool { return a.UID == uid })
}

// uid returns the UID of the pod that a digest stands for.
func (r *record) uid(digest string) types.UID {
	for _, a := range r.Adopted {
		if a.Digest == digest {
			return a.UID
		}
	}
	return ownUID(digest)
}

// forgetUnused drops the adoptions that have neither a sandbox nor a manifest.
func (r *record) forgetUnused(sandboxes []sandbox) {
	r.Adopted = slices.DeleteFunc(r.Adopted, func(a adoption) bool {
		return !slices.ContainsFunc(sandboxes, func(s sandbox) bool { return s.uid == a.UID }) &&
			!slices.ContainsFunc(r.Entries, func(e entry) bool { return e.Digest == a.Digest })
	})
}
