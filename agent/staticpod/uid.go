package staticpod

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/podspec"
)

const (
	// digestDigits is how many of a UID's 32 hex digits come from the digest.
	digestDigits = 24
	seenFormat   = "2006-01-02T15:04:05.000000000Z07:00"
)

// digest hashes a parsed and defaulted pod, so formatting does not affect it but the node's name does. Changing what is
// hashed would restart every static pod on upgrade.
func digest(pod *v1.Pod) (string, error) {
	data, err := json.Marshal(pod)
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:]), err
}

// ownUID returns a UID that ends in a checksum of its first digits. That distinguishes Keelson's UIDs from the stock
// kubelet's without any stored state.
func ownUID(digest string) types.UID {
	stem := digest[:digestDigits]
	return types.UID(fmt.Sprintf("%s%08x", stem, crc32.ChecksumIEEE([]byte(stem))))
}

func isOwnUID(uid types.UID) bool { return len(uid) > digestDigits && ownUID(string(uid)) == uid }

// newPod returns the pod to run for a manifest.
func newPod(m manifest, uid types.UID, now time.Time) *v1.Pod {
	pod := m.Pod.DeepCopy()
	pod.UID = uid
	pod.Annotations[podspec.HashAnnotation] = string(uid)
	pod.Annotations[podspec.SeenAnnotation] = now.Format(seenFormat)
	pod.Status.Phase = v1.PodPending
	return pod
}
