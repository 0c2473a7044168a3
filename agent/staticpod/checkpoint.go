package staticpod

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/atomicfile"
	"keelson/internal/podspec"
)

const checkpointFile = "keelson_static_pods"

// A checkpoint holds what cannot be read back after a restart: the last good version of each manifest, and the manifest
// that each of the stock kubelet's UIDs belongs to.
type checkpoint struct {
	Entries []entry    `json:"entries,omitempty"`
	Adopted []adoption `json:"adopted,omitempty"`

	path  string
	saved []byte
}

// An adoption assigns a UID of the stock kubelet to a manifest's digest. It is kept after the manifest is edited, so
// that the old sandbox is not adopted again after a crash.
type adoption struct {
	UID    types.UID `json:"uid"`
	Digest string    `json:"digest"`
	// Unchecked is true if the manifest was written after the sandbox was created, and has not been compared with the
	// stock kubelet's mirror pod yet.
	Unchecked bool `json:"unchecked,omitempty"`
}

// loadCheckpoint reads the checkpoint. A damaged file is renamed, and an empty checkpoint is returned.
func loadCheckpoint(rootDir string) checkpoint {
	empty := checkpoint{path: filepath.Join(rootDir, checkpointFile), saved: []byte("{}")}
	data, err := os.ReadFile(empty.path)
	if errors.Is(err, fs.ErrNotExist) {
		return empty
	}
	c := checkpoint{path: empty.path, saved: data}
	if err == nil {
		err = json.Unmarshal(data, &c)
	}
	for _, e := range c.Entries {
		if e.Pod == nil || e.Pod.Annotations == nil || len(e.Digest) < digestDigits {
			err = errors.New("an entry is incomplete")
		}
	}
	if err != nil {
		err = errors.Join(err, os.Rename(c.path, c.path+".damaged"))
		slog.Warn("Setting aside the record of static pods, and rebuilding it", "path", c.path, "err", err)
		return empty
	}
	return c
}

// save writes the checkpoint if it has changed.
func (c *checkpoint) save() error {
	data, err := json.Marshal(c)
	if err != nil || bytes.Equal(data, c.saved) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(c.path), 0o750); err != nil {
		return err
	}
	if err := atomicfile.Write(c.path, data, 0o600); err != nil {
		return err
	}
	c.saved = data
	return nil
}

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
