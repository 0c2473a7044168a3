package offline

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"keelson/internal/atomicfile"
)

// Folder is the name of the offline copy's folder, under the root folder.
const Folder = "keelson_offline"

const (
	// A file consists of this header, the SHA-256 of the body, a newline, and the body: the items as a JSON object.
	header        = "keelson-offline v1 "
	corruptSuffix = ".corrupt"
)

// fileName returns a bucket's file name. All but the kind is hashed, since an object's name may be too long for a file.
func fileName(name string) string {
	kind, rest, named := strings.Cut(name, "/")
	if !named {
		return kind
	}
	sum := sha256.Sum256([]byte(rest))
	return fmt.Sprintf("%s-%x", kind, sum[:16])
}

func withChecksum(body []byte) []byte {
	return fmt.Appendf(nil, "%s%x\n%s", header, sha256.Sum256(body), body)
}

func read(path string) (map[string][]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	_, body, _ := bytes.Cut(data, []byte("\n"))
	if !bytes.Equal(data, withChecksum(body)) {
		return nil, errors.New("it is damaged, or of another version")
	}
	items := map[string][]byte{}
	return items, json.Unmarshal(body, &items)
}

func (s *Store) load() error {
	if err := errors.Join(os.MkdirAll(s.dir, 0o700), os.Chmod(s.dir, 0o700)); err != nil {
		return err
	}
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		file, path := entry.Name(), filepath.Join(s.dir, entry.Name())
		// Corrupt and temporary files from an earlier run may hold a Secret, so the next flush removes them.
		if strings.Contains(file, ".") {
			s.markDirty(file)
		} else if items, err := read(path); err == nil {
			s.buckets[file] = &bucket{Store: s, file: file, items: items, complete: true}
		} else {
			slog.Warn("Setting aside a file that was kept for an offline restart", "file", path, "err", errors.Join(err, os.Rename(path, path+corruptSuffix)))
		}
	}
	return err
}

// write replaces a file, or removes it if items is nil.
func (s *Store) write(file string, items map[string][]byte) error {
	path := filepath.Join(s.dir, file)
	if items == nil {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	body, err := json.Marshal(items)
	if err != nil {
		return err
	}
	return atomicfile.Write(path, withChecksum(body), 0o600)
}
