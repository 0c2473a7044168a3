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

// A folder holds JSON files, each named for the hash of its key, as the stock kubelet names them.
type folder string

const filePrefix = "sha256-"

func fileName(key string) string { return fmt.Sprintf("%s%x", filePrefix, sha256.Sum256([]byte(key))) }

// header gives a file the version that every stock release reads. The later one has the same fields.
func header(kind string) metav1.TypeMeta {
	return metav1.TypeMeta{Kind: kind, APIVersion: "kubelet.config.k8s.io/v1alpha1"}
}

func (f folder) names() (names []string, _ error) {
	entries, err := os.ReadDir(string(f))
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
func readAll[T any](f folder) (map[string]T, error) {
	names, err := f.names()
	all := map[string]T{}
	for _, name := range names {
		var value, zero T
		path := filepath.Join(string(f), name)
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

// put writes a file, or removes it if there is no text.
func (f folder) put(name string, text []byte) error {
	path := filepath.Join(string(f), name)
	if text == nil {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	if err := os.MkdirAll(string(f), 0o700); err != nil {
		return err
	}
	return atomicfile.Write(path, text, 0o600)
}
