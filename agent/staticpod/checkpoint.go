package staticpod

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/atomicfile"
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
