package nodelog

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// A confinedFS is a folder whose symlinks are followed only if they stay inside it. Otherwise a pod that mounts
// /var/log could link to any file on the node.
type confinedFS string

func (c confinedFS) Open(name string) (fs.File, error) {
	denied := &fs.PathError{Op: "open", Path: name, Err: fs.ErrPermission}
	base, err := filepath.EvalSymlinks(string(c))
	if err != nil {
		return nil, err
	}
	// os.Root rejects absolute symlinks, such as those in /var/log/containers. So symlinks are resolved first, and
	// os.Root then protects against one that has changed since.
	resolved, err := filepath.EvalSymlinks(filepath.Join(base, name))
	if err != nil {
		return nil, err
	}
	inside, err := filepath.Rel(base, resolved)
	if err != nil || !filepath.IsLocal(inside) {
		return nil, denied
	}
	root, err := os.OpenRoot(base)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	// Without O_NONBLOCK, opening a named pipe would block forever.
	file, err := root.OpenFile(inside, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.IsDir() && !info.Mode().IsRegular() {
		_ = file.Close()
		return nil, denied
	}
	return file, nil
}
