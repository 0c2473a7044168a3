package volumes

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/safepath"
	"keelson/volumes/internal/disk"
)

// Each version of a volume's files has a folder of its own. The names that a pod
// reads are links through dataLink, so one rename changes them all. Programs that
// reload their configuration watch for that rename.
const (
	dataLink      = "..data"
	nextDataLink  = "..data_tmp"
	versionPrefix = "..2006_01_02_15_04_05."
)

// publish makes files the contents of dir, and repairs whatever an interrupted call
// left. finish is given the path of a new version before any reader can see it.
func publish(ctx context.Context, dir string, files payload, finish func(version string) error) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	version, err := root.Readlink(dataLink)
	if err != nil || !holds(root, version, files) {
		if version, err = writeVersion(ctx, root, files, finish); err != nil {
			return err
		}
	}
	return relink(ctx, root, version, files)
}

// holds reports whether a version has exactly these files.
func holds(root *os.Root, version string, files payload) bool {
	found := 0
	err := fs.WalkDir(root.FS(), version, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		want, ok := files[strings.TrimPrefix(path, version+"/")]
		if !ok || !entry.Type().IsRegular() {
			return fs.ErrInvalid
		}
		data := want.bytes()
		if info, err := root.Lstat(path); err != nil || info.Size() != int64(len(data)) {
			return fs.ErrInvalid
		}
		if got, err := root.ReadFile(path); err != nil || !bytes.Equal(got, data) {
			return fs.ErrInvalid
		}
		found++
		return nil
	})
	return err == nil && found == len(files)
}

func writeVersion(ctx context.Context, root *os.Root, files payload, finish func(string) error) (version string, err error) {
	path, err := os.MkdirTemp(root.Name(), time.Now().UTC().Format(versionPrefix))
	if err != nil {
		return "", err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, safepath.RemoveAll(ctx, path))
		}
	}()
	version = filepath.Base(path)
	for name, f := range files {
		if err := writeFile(root, filepath.Join(version, name), f); err != nil {
			return "", fmt.Errorf("write %q: %w", name, err)
		}
	}
	if err := root.Chmod(version, 0o755); err != nil {
		return "", err
	}
	if err := finish(path); err != nil {
		return "", err
	}
	if err := root.Remove(nextDataLink); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	if err := root.Symlink(version, nextDataLink); err != nil {
		return "", err
	}
	return version, root.Rename(nextDataLink, dataLink)
}

// writeFile sets each mode after creating, since the umask must not narrow it.
func writeFile(root *os.Root, path string, f file) error {
	if err := root.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	for dir := filepath.Dir(path); strings.Contains(dir, "/"); dir = filepath.Dir(dir) {
		if err := root.Chmod(dir, 0o755); err != nil {
			return err
		}
	}
	out, err := root.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, f.mode)
	if err != nil {
		return err
	}
	_, err = out.Write(f.bytes())
	if f.owner != nil {
		err = errors.Join(err, out.Chown(int(*f.owner), -1))
	}
	return errors.Join(err, out.Chmod(f.mode), out.Close())
}

// relink gives each top-level name a link, and removes other links and versions.
// Plain folders stay: they are mount points, or were made for a subPath.
func relink(ctx context.Context, root *os.Root, version string, files payload) error {
	visible := sets.New[string]()
	for path := range files {
		top, _, _ := strings.Cut(path, "/")
		visible.Insert(top)
	}
	for name := range visible {
		if err := root.Symlink(dataLink+"/"+name, name); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	entries, err := disk.List(root.Name())
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		if name == dataLink || name == version || visible.Has(name) {
			continue
		}
		if strings.HasPrefix(name, "..") || entry.Type() == fs.ModeSymlink {
			if err := safepath.RemoveAll(ctx, filepath.Join(root.Name(), name)); err != nil {
				return err
			}
		}
	}
	return nil
}
