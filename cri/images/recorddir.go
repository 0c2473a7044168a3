package images

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/atomicfile"
	"keelson/internal/textfile"
)

// A recordDir is a directory of JSON files, each named for the hash of its key, as stock names them.
type recordDir string

func fileName(key string) string { return fmt.Sprintf("%s%x", filePrefix, sha256.Sum256([]byte(key))) }

// typeMeta uses v1alpha1, which every stock release reads. Those from 1.35 on write v1beta1, which has the same fields.
func typeMeta(kind string) metav1.TypeMeta {
	return metav1.TypeMeta{Kind: kind, APIVersion: "kubelet.config.k8s.io/v1alpha1"}
}

func (d recordDir) names() (names []string, _ error) {
	entries, err := os.ReadDir(string(d))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, filePrefix) && !strings.HasSuffix(name, ".tmp") {
			names = append(names, name)
		}
	}
	return names, nil
}

// readAll returns the files by name. One that cannot be read has the zero value.
func readAll[T any](d recordDir) (map[string]T, error) {
	names, err := d.names()
	all := map[string]T{}
	for _, name := range names {
		var value, zero T
		path := filepath.Join(string(d), name)
		text, err := textfile.Read(path, maxFileSize)
		if err == nil {
			err = json.Unmarshal(text, &value)
		}
		if err != nil {
			slog.Warn("A record of an image pull is unreadable", "file", path, "err", err)
			value = zero
		}
		all[name] = value
	}
	return all, err
}

// put writes a file, or removes it if text is nil.
func (d recordDir) put(name string, text []byte) error {
	path := filepath.Join(string(d), name)
	if text == nil {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	return atomicfile.Write(path, text, 0o600)
}
