// Package logs owns containers' log files: reading and following the CRI
// format, rotation, and the links that log shippers read.
//
// A log's path is <pod logs>/<pod>/<container>/<attempt>.log. A pod with a host
// mount can write there, so no link is followed in those last three parts.
package logs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A rotated log is named <log>.<stamp>, then <log>.<stamp>.tmp while it is
// being compressed, and at last <log>.<stamp>.gz.
const (
	stampLayout = "20060102-150405"
	gzipSuffix  = ".gz"
	tempSuffix  = ".tmp"
)

// A folder is the open directory of one container's log.
type folder struct {
	dir *os.File
	// live is the name of the file that the runtime writes.
	live string
}

func openFolder(logPath string) (folder, error) {
	if !filepath.IsAbs(logPath) {
		return folder{}, fmt.Errorf("log path %q is not absolute", logPath)
	}
	container := filepath.Dir(logPath)
	pod := filepath.Dir(container)
	dir, err := os.OpenFile(filepath.Dir(pod), os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return folder{}, err
	}
	for _, part := range []string{pod, container} {
		parent := dir
		dir, err = openAt(parent, filepath.Base(part), os.O_RDONLY|unix.O_DIRECTORY, 0)
		_ = parent.Close()
		if err != nil {
			return folder{}, err
		}
	}
	return folder{dir: dir, live: filepath.Base(logPath)}, nil
}

// makeFolders makes the missing folders of a log. undo removes those that it made, if they are still empty.
func makeFolders(logPath string) (undo func(), err error) {
	container := filepath.Dir(logPath)
	pod := filepath.Dir(container)
	var made []string
	undo = func() {
		for _, path := range slices.Backward(made) {
			_ = unix.Rmdir(path)
		}
	}
	if err := os.MkdirAll(filepath.Dir(pod), 0o755); err != nil {
		return undo, err
	}
	dir, err := os.OpenFile(filepath.Dir(pod), os.O_RDONLY|unix.O_DIRECTORY, 0)
	for _, path := range []string{pod, container} {
		if err != nil {
			return undo, err
		}
		parent := dir
		if err = unix.Mkdirat(int(parent.Fd()), filepath.Base(path), 0o755); err == nil {
			made = append(made, path)
		}
		if err == nil || errors.Is(err, fs.ErrExist) {
			dir, err = openAt(parent, filepath.Base(path), os.O_RDONLY|unix.O_DIRECTORY, 0)
		} else {
			err = &fs.PathError{Op: "mkdir", Path: path, Err: err}
		}
		_ = parent.Close()
	}
	if err != nil {
		return undo, err
	}
	return undo, dir.Close()
}

func openAt(dir *os.File, name string, flags int, mode fs.FileMode) (*os.File, error) {
	path := filepath.Join(dir.Name(), name)
	fd, err := unix.Openat(int(dir.Fd()), name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, uint32(mode.Perm()))
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func (f folder) close() { _ = f.dir.Close() }

// open opens a regular file for reading.
func (f folder) open(name string) (*os.File, fs.FileInfo, error) {
	// Without O_NONBLOCK, a named pipe would hold this call for ever.
	file, err := openAt(f.dir, name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file", file.Name())
	}
	if err != nil {
		_ = file.Close()
		return nil, nil, err
	}
	return file, info, nil
}

func (f folder) rename(from, to string) error {
	if err := unix.Renameat(int(f.dir.Fd()), from, int(f.dir.Fd()), to); err != nil {
		return &fs.PathError{Op: "rename", Path: filepath.Join(f.dir.Name(), from), Err: err}
	}
	return nil
}

// remove deletes those of the named files that exist.
func (f folder) remove(names ...string) error {
	var errs []error
	for _, name := range names {
		if err := unix.Unlinkat(int(f.dir.Fd()), name, 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, &fs.PathError{Op: "remove", Path: filepath.Join(f.dir.Name(), name), Err: err})
		}
	}
	return errors.Join(errs...)
}

// rotated lists the rotated logs, oldest first, each once and without a suffix.
func (f folder) rotated() ([]string, error) {
	dir, err := openAt(f.dir, ".", os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = dir.Close() }()
	var found []string
	for {
		names, err := dir.Readdirnames(256)
		if errors.Is(err, io.EOF) {
			slices.Sort(found)
			return slices.Compact(found), nil
		} else if err != nil {
			return nil, err
		}
		for _, name := range names {
			name = strings.TrimSuffix(strings.TrimSuffix(name, gzipSuffix), tempSuffix)
			if _, ok := f.stamp(name); ok {
				found = append(found, name)
			}
		}
	}
}

// stamp returns the time in the name of a rotated log.
func (f folder) stamp(name string) (time.Time, bool) {
	text, ok := strings.CutPrefix(name, f.live+".")
	at, err := time.Parse(stampLayout, text)
	return at, ok && err == nil
}

// removeRotated deletes rotated logs in all their forms.
func (f folder) removeRotated(names []string) error {
	var errs []error
	for _, name := range names {
		// In this order, a compression under way cannot leave its result behind.
		errs = append(errs, f.remove(name, name+tempSuffix, name+gzipSuffix))
	}
	return errors.Join(errs...)
}
