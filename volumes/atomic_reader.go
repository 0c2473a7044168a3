package volumes

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"unique"

	"k8s.io/utils/ptr"

	"keelson/volumes/internal/disk"
)

// A watchFunc is called with each directory before it is examined, so that no later change is missed.
type watchFunc func(dir string)

func noWatch(string) {}

// matches reports whether dir already holds the tree, so that writeTree would change nothing.
func (t fileTree) matches(dir string, watch watchFunc) bool {
	watch(dir)
	root, err := os.OpenRoot(dir)
	if err != nil {
		return false
	}
	defer func() { _ = root.Close() }()
	if info, err := root.Stat("."); err != nil || !isWorldReadable(info) {
		return false
	}
	version, err := root.Readlink(dataLink)
	if err != nil || !t.matchesVersion(root, version, watch) {
		return false
	}
	visible := t.links()
	for name := range visible {
		if !t.isLinked(root, name) {
			return false
		}
	}
	for _, path := range t.mountPoints {
		if _, err := root.Lstat(path); err != nil {
			return false
		}
	}
	entries, err := disk.List(dir)
	return err == nil && !slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return t.isStale(root, entry, version, visible) })
}

func (t fileTree) isLinked(root *os.Root, name string) bool {
	target, _ := root.Readlink(name) // "" unless it is a symlink
	return target == dataLink+"/"+name || t.isNestedMountDir(root, name)
}

func isWorldReadable(dir fs.FileInfo) bool { return dir.Mode()&0o555 == 0o555 }

// matchesVersion reports whether a version directory has exactly the tree's files, with their modes and owners.
func (t fileTree) matchesVersion(root *os.Root, version string, watch watchFunc) bool {
	found, buffer := 0, make([]byte, 8<<10)
	err := fs.WalkDir(root.FS(), version, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() {
			watch(filepath.Join(root.Name(), path))
			if info, err := root.Lstat(path); err != nil || !isWorldReadable(info) {
				return fs.ErrInvalid
			}
			return nil
		}
		want, ok := t.files[strings.TrimPrefix(path, version+"/")]
		if !ok || !entry.Type().IsRegular() || !want.matches(root, path, t.group, buffer) {
			return fs.ErrInvalid
		}
		found++
		return nil
	})
	return err == nil && found == len(t.files)
}

func (f file) matches(root *os.Root, path string, group *int64, buffer []byte) bool {
	in, err := root.Open(path)
	if err != nil {
		return false
	}
	defer discard(in)
	mode := f.mode
	if group != nil {
		mode |= readOnly
	}
	info, err := in.Stat()
	if err != nil || info.Size() != int64(f.size()) || info.Mode() != mode ||
		ownerOf(info) != ptr.Deref(f.owner, int64(os.Geteuid())) || group != nil && groupOf(info) != *group {
		return false
	}
	for at := 0; at < f.size(); {
		got := buffer[:min(len(buffer), f.size()-at)]
		if _, err := io.ReadFull(in, got); err != nil {
			return false
		}
		if f.binary != nil && !bytes.HasPrefix(f.binary[at:], got) || f.binary == nil && f.text[at:at+len(got)] != string(got) {
			return false
		}
		at += len(got)
	}
	return true
}

func ownerOf(info fs.FileInfo) int64 { return int64(info.Sys().(*syscall.Stat_t).Uid) }

// readExistingFiles reads the files that an earlier run left in a projection, for use while its sources cannot
// be read. It fails if a file is missing that a top-level symlink or the volume's spec names.
func readExistingFiles(dir string, p projection) (func() (payload, error), error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	files := payload{}
	err = fs.WalkDir(root.FS(), dataLink, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		info, err := root.Lstat(path)
		if err != nil {
			return err
		}
		data, err := root.ReadFile(path)
		text := unique.Make(string(data))
		files[strings.TrimPrefix(path, dataLink+"/")] = file{text: text.Value(), interned: text, mode: info.Mode().Perm(), owner: new(ownerOf(info))}
		return err
	})
	if err != nil {
		return nil, err
	}
	for i := range p.sources {
		for _, path := range sourceOf(&p.sources[i]).requiredPaths {
			if _, ok := files[filepath.Clean(path)]; !ok {
				return nil, fmt.Errorf("%q is missing", path)
			}
		}
	}
	entries, err := disk.List(dir)
	visible := fileTree{files: files}.links()
	for _, entry := range entries {
		if name := entry.Name(); entry.Type() == fs.ModeSymlink && !strings.HasPrefix(name, "..") && !visible.Has(name) {
			return nil, fmt.Errorf("%q is missing", name)
		}
	}
	return func() (payload, error) { return files, nil }, err
}
