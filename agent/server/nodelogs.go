package server

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// confined is a folder whose links are followed only while they stay inside
// it. A pod that mounts /var/log could otherwise link to any file of the node.
type confined string

func (c confined) Open(name string) (fs.File, error) {
	refused := &fs.PathError{Op: "open", Path: name, Err: fs.ErrPermission}
	base, err := filepath.EvalSymlinks(string(c))
	if err != nil {
		return nil, err
	}
	// os.Root refuses absolute links, which those in containers/ are. So links
	// are resolved first, and os.Root then guards against one changed since.
	resolved, err := filepath.EvalSymlinks(filepath.Join(base, name))
	if err != nil {
		return nil, err
	}
	inside, err := filepath.Rel(base, resolved)
	if err != nil || !filepath.IsLocal(inside) {
		return nil, refused
	}
	root, err := os.OpenRoot(base)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	// Without O_NONBLOCK, a named pipe would hold this call for ever.
	file, err := root.OpenFile(inside, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.IsDir() && !info.Mode().IsRegular() {
		_ = file.Close()
		return nil, refused
	}
	return file, nil
}
