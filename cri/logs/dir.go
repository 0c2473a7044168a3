// Package logs owns containers' log files: reading and following the CRI format, rotation, and the symlinks in
// /var/log/containers. Stock's counterparts are ReadLogs and the container log manager.
//
// A log's path is <pod logs>/<pod>/<container>/<attempt>.log. A pod with a host
// mount can write there, so no symlink is followed in those last three parts.
package logs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"keelson/internal/inotify"
)

// A rotated log is named <log>.<stamp>, then <log>.<stamp>.tmp while it is
// being compressed, and at last <log>.<stamp>.gz.
const (
	stampLayout = "20060102-150405"
	gzipSuffix  = ".gz"
	tempSuffix  = ".tmp"
)

type logDir struct {
	dir *os.File
	// live is the name of the file that the runtime writes.
	live string
}

func openLogDir(logPath string) (logDir, error) {
	return walkToLogDir(logPath, func(*os.File, string) error { return nil })
}

// walkToLogDir opens the pod's directory and then the container's, and calls before ahead of each.
func walkToLogDir(logPath string, before func(parent *os.File, path string) error) (logDir, error) {
	if !filepath.IsAbs(logPath) {
		return logDir{}, fmt.Errorf("log path %q is not absolute", logPath)
	}
	container := filepath.Dir(logPath)
	pod := filepath.Dir(container)
	dir, err := os.OpenFile(filepath.Dir(pod), os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return logDir{}, err
	}
	for _, path := range []string{pod, container} {
		parent := dir
		if err = before(parent, path); err == nil {
			dir, err = openAt(parent, filepath.Base(path), os.O_RDONLY|unix.O_DIRECTORY, 0)
		}
		_ = parent.Close()
		if err != nil {
			return logDir{}, err
		}
	}
	return logDir{dir: dir, live: filepath.Base(logPath)}, nil
}

func openAt(dir *os.File, name string, flags int, mode fs.FileMode) (*os.File, error) {
	path := filepath.Join(dir.Name(), name)
	fd, err := unix.Openat(int(dir.Fd()), name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, uint32(mode.Perm()))
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func (d logDir) close() { _ = d.dir.Close() }

func (d logDir) rename(from, to string) error {
	if err := unix.Renameat(int(d.dir.Fd()), from, int(d.dir.Fd()), to); err != nil {
		return &fs.PathError{Op: "rename", Path: filepath.Join(d.dir.Name(), from), Err: err}
	}
	return nil
}

// remove deletes those of the named files that exist.
func (d logDir) remove(names ...string) error {
	var errs []error
	for _, name := range names {
		if err := unix.Unlinkat(int(d.dir.Fd()), name, 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, &fs.PathError{Op: "remove", Path: filepath.Join(d.dir.Name(), name), Err: err})
		}
	}
	return errors.Join(errs...)
}

// rotated lists the rotated logs, oldest first, each once and without a suffix.
func (d logDir) rotated() ([]string, error) {
	dir, err := openAt(d.dir, ".", os.O_RDONLY|unix.O_DIRECTORY, 0)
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
			if _, ok := d.stamp(name); ok {
				found = append(found, name)
			}
		}
	}
}

func (d logDir) stamp(name string) (time.Time, bool) {
	text, ok := strings.CutPrefix(name, d.live+".")
	at, err := time.Parse(stampLayout, text)
	return at, ok && err == nil
}

func (d logDir) removeRotated(names []string) (errs error) {
	for _, name := range names {
		// In this order, a compression in progress cannot leave its result behind.
		errs = errors.Join(errs, d.remove(name, name+tempSuffix, name+gzipSuffix))
	}
	return errs
}

// A notifier calls a function at the next change in a directory.
type notifier struct{ inotify.Watcher[*func()] }

// run delivers changes until ctx ends. If inotify fails, callers fall back on their timers.
func (n *notifier) run(ctx context.Context) {
	if err := n.Open(func(changed *func()) { (*changed)() }); err != nil {
		slog.Warn("Cannot use inotify; container logs will be polled", "err", err)
	}
	<-ctx.Done()
	n.Close()
}

// onLogChange calls changed at the next change in the directory of logPath, unless cancel is called first.
func (n *notifier) onLogChange(logPath string, changed func()) (cancel func(), ok bool) {
	cancel, err := n.Watch(filepath.Dir(logPath), unix.IN_MODIFY|unix.IN_CREATE|unix.IN_DELETE|unix.IN_MOVE|unix.IN_CLOSE_WRITE, &changed)
	return cancel, err == nil
}
