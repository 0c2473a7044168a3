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

const recordFile = "keelson_static_pods"

// A record is what cannot be read back after a restart: the last good version of
// each manifest, and which manifests the kubelet's UIDs stand for.
type record struct {
	Entries []entry    `json:"entries,omitempty"`
	Adopted []adoption `json:"adopted,omitempty"`

	path  string
	saved []byte
}

// An adoption outlives an edit, so that the old sandbox is not adopted again after a crash.
type adoption struct {
	UID    types.UID `json:"uid"`
	Digest string    `json:"digest"`
	// Unchecked is true of a manifest that was written after the sandbox was made, and
	// has yet to be compared with the kubelet's mirror pod.
	Unchecked bool `json:"unchecked,omitempty"`
}

// loadRecord reads the record. One that is damaged is set aside.
func loadRecord(rootDir string) record {
	empty := record{path: filepath.Join(rootDir, recordFile), saved: []byte("{}")}
	data, err := os.ReadFile(empty.path)
	if errors.Is(err, fs.ErrNotExist) {
		return empty
	}
	r := record{path: empty.path, saved: data}
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	for _, e := range r.Entries {
		if e.Pod == nil || e.Pod.Annotations == nil || len(e.Digest) < stemLength {
			err = errors.New("an entry is incomplete")
		}
	}
	if err != nil {
		err = errors.Join(err, os.Rename(r.path, r.path+".damaged"))
		slog.Warn("Setting aside the record of static pods, and rebuilding it", "path", r.path, "err", err)
		return empty
	}
	return r
}

// save writes the record if it has changed.
func (r *record) save() error {
	data, err := json.Marshal(r)
	if err != nil || bytes.Equal(data, r.saved) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(r.path), 0o750); err != nil {
		return err
	}
	if err := atomicfile.Write(r.path, data, 0o600); err != nil {
		return err
	}
	r.saved = data
	return nil
}
