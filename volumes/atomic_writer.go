package volumes

import (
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

// Each version of a projection's files is in a directory of its own. The names that a pod reads
// are symlinks through dataLink, so one rename updates them all atomically. Programs that reload
// their configuration watch for that rename. This is the layout of stock's AtomicWriter.
const (
	dataLink      = "..data"
	nextDataLink  = "..data_tmp"
	versionPrefix = "..2006_01_02_15_04_05."
)

// A fileTree is what the directory of a projection should hold.
type fileTree struct {
	files payload
	// mountPoints are directories at which containers mount other volumes.
	mountPoints []string
	// group is the pod's fsGroup, or nil.
	group *int64
}

// links returns the top-level names, each of which is a symlink through dataLink.
func (t fileTree) links() sets.Set[string] {
	names := sets.New[string]()
	for path := range t.files {
		names.Insert(firstElement(path))
	}
	return names
}

// isNestedMountDir reports whether a name is a directory that holds one of mountPoints. Removing
// it would detach a container's mount.
func (t fileTree) isNestedMountDir(root *os.Root, name string) bool {
	for _, path := range t.mountPoints {
		if firstElement(path) == name {
			info, err := root.Lstat(name)
			return err == nil && info.IsDir()
		}
	}
	return false
}

func firstElement(path string) string {
	top, _, _ := strings.Cut(path, "/")
	return top
}

// writeTree makes dir hold a tree, whatever it held before. It calls finish with the path of a new
// version directory before readers can see it.
func writeTree(ctx context.Context, dir string, t fileTree, finish func(version string) error) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	if info, err := os.Stat(dir); err == nil && !isWorldReadable(info) {
		if err := os.Chmod(dir, info.Mode()|fs.ModePerm); err != nil {
			return err
		}
	}
	if err := makeMountPoints(dir, t.mountPoints); err != nil {
		return err
	}
	version, err := root.Readlink(dataLink)
	if err != nil || !t.matchesVersion(root, version, noWatch) {
		if version, err = writeVersion(ctx, root, t.files, finish); err != nil {
			return err
		}
	}
	// A mount point behind a symlink was in the old version directory, and must be created again.
	return errors.Join(relink(ctx, root, version, t), makeMountPoints(dir, t.mountPoints))
}

func writeVersion(ctx context.Context, root *os.Root, files payload, finish func(string) error) (version string, err error) {
	path, err := os.MkdirTemp(root.Name(), time.Now().UTC().Format(versionPrefix))
	if err != nil {
		return "", err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, safepath.RemoveAll(context.WithoutCancel(ctx), path))
		}
	}()
	version = filepath.Base(path)
	if err := writeFiles(ctx, path, files); err != nil {
		return "", err
	}
	if err := finish(path); err != nil {
		return "", err
	}
	if err := safepath.RemoveAll(ctx, filepath.Join(root.Name(), nextDataLink)); err != nil {
		return "", err
	}
	if err := root.Symlink(version, nextDataLink); err != nil {
		return "", err
	}
	// A symlink cannot be renamed over a directory.
	if info, err := root.Lstat(dataLink); err == nil && info.IsDir() {
		if err := safepath.RemoveAll(ctx, filepath.Join(root.Name(), dataLink)); err != nil {
			return "", err
		}
	}
	return version, root.Rename(nextDataLink, dataLink)
}

// writeFiles fills an empty directory. It sets each mode after creating, since the umask must not narrow it.
func writeFiles(ctx context.Context, dir string, files payload) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	made := sets.New(".")
	for name, f := range files {
		err := errors.Join(ctx.Err(), makeDirs(root, filepath.Dir(name), made))
		if err == nil {
			err = writeFile(root, name, f)
		}
		if err != nil {
			return fmt.Errorf("write %q: %w", name, err)
		}
	}
	return root.Chmod(".", 0o755)
}

func makeDirs(root *os.Root, dir string, made sets.Set[string]) error {
	if made.Has(dir) {
		return nil
	}
	made.Insert(dir)
	if err := makeDirs(root, filepath.Dir(dir), made); err != nil {
		return err
	}
	if err := root.Mkdir(dir, 0o755); err != nil {
		return err
	}
	return root.Chmod(dir, 0o755)
}

func writeFile(root *os.Root, path string, f file) error {
	out, err := root.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, f.mode)
	if err != nil {
		return err
	}
	if f.binary != nil {
		_, err = out.Write(f.binary)
	} else {
		_, err = out.WriteString(f.text)
	}
	if f.owner != nil {
		err = errors.Join(err, out.Chown(int(*f.owner), -1))
	}
	return errors.Join(err, out.Chmod(f.mode), out.Close())
}

// relink creates the top-level symlinks, and removes stale symlinks and versions. Other
// directories stay: they are mount points, or were created for a subPath.
func relink(ctx context.Context, root *os.Root, version string, t fileTree) error {
	visible := t.links()
	for name := range visible {
		err := root.Symlink(dataLink+"/"+name, name)
		if errors.Is(err, fs.ErrExist) && !t.isLinked(root, name) {
			if err = safepath.RemoveAll(ctx, filepath.Join(root.Name(), name)); err == nil {
				err = root.Symlink(dataLink+"/"+name, name)
			}
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	entries, err := disk.List(root.Name())
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if t.isStale(root, entry, version, visible) {
			if err := safepath.RemoveAll(ctx, filepath.Join(root.Name(), entry.Name())); err != nil {
				return err
			}
		}
	}
	return nil
}

// isStale reports whether an entry of a projection's directory belongs to another version.
func (t fileTree) isStale(root *os.Root, entry fs.DirEntry, version string, visible sets.Set[string]) bool {
	name := entry.Name()
	return name != dataLink && name != version && !visible.Has(name) &&
		(strings.HasPrefix(name, "..") || entry.Type() == fs.ModeSymlink) && !t.isNestedMountDir(root, name)
}

func makeMountPoints(dir string, paths []string) error {
	for _, path := range paths {
		if err := safepath.MkdirAll(dir, path, 0o755); err != nil {
			return fmt.Errorf("make the mount point of a nested volume: %w", err)
		}
	}
	return nil
}

// discard closes a file that nothing was written to.
func discard(file *os.File) { _ = file.Close() }
