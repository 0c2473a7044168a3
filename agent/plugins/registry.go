// Package plugins owns the folder in which CSI drivers, DRA drivers and device
// plugins announce themselves with a socket, and the handshake that follows.
package plugins

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// rescanInterval applies only while there is something that inotify cannot follow.
const rescanInterval = time.Minute

// A Handler takes the plugins of one type.
type Handler interface {
	// Register starts to use a plugin. Its error is told to the plugin, and registration is retried.
	Register(ctx context.Context, name, endpoint string, versions []string) error
	// Deregister undoes one Register that succeeded. Two endpoints of one name overlap
	// during an upgrade. It is not called when the agent stops.
	Deregister(name, endpoint string)
}

// A Registry keeps handlers told of the plugins that have a socket in its folder.
type Registry struct {
	dir      string
	handlers map[string]Handler
}

// New returns the registry of a folder. The keys of handlers are the types that
// plugins report: CSIPlugin, DRAPlugin and DevicePlugin.
func New(dir string, handlers map[string]Handler) *Registry {
	return &Registry{dir: dir, handlers: handlers}
}

// A session follows one socket file, from its handshake until it is removed or replaced.
type session struct {
	file fs.FileInfo
	end  context.CancelFunc
	done chan struct{}
}

// Run follows the folder until ctx ends.
func (r *Registry) Run(ctx context.Context) error {
	if err := os.MkdirAll(r.dir, 0o750); err != nil {
		return fmt.Errorf("make the plugin registry: %w", err)
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return fmt.Errorf("watch %s (is fs.inotify.max_user_instances too low?): %w", r.dir, err)
	}
	events := os.NewFile(uintptr(fd), "inotify")
	defer func() { _ = events.Close() }()
	defer context.AfterFunc(ctx, func() { _ = events.SetReadDeadline(time.Now()) })()
	var running sync.WaitGroup
	defer running.Wait()

	sessions := map[string]*session{}
	buffer := make([]byte, 4096)
	for {
		sockets, blind := r.scan(fd)
		var rescan time.Time
		if blind {
			rescan = time.Now().Add(rescanInterval)
		}
		_ = events.SetReadDeadline(rescan)
		if ctx.Err() != nil {
			return nil
		}
		r.follow(ctx, &running, sessions, sockets)
		_, _ = events.Read(buffer) // whatever happened, the next scan finds it
	}
}

// scan returns the sockets in the folder and beneath it, and watches each folder before it reads it.
// It is blind if a change could go unseen: a watch has failed, or a link leads elsewhere.
func (r *Registry) scan(inotify int) (sockets map[string]fs.FileInfo, blind bool) {
	sockets = map[string]fs.FileInfo{}
	// Only its parent tells of the removal of a folder that a plugin's pod still has mounted.
	_, unwatched := unix.InotifyAddWatch(inotify, filepath.Dir(r.dir), unix.IN_DELETE)
	_ = os.MkdirAll(r.dir, 0o750) // a failure shows below
	_, notLink := os.Readlink(r.dir)
	blind = unwatched != nil || notLink == nil
	// The final slash follows a folder that is a link.
	root := r.dir + "/"
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case entry.IsDir():
			_, err = unix.InotifyAddWatch(inotify, path, unix.IN_CREATE|unix.IN_DELETE|unix.IN_MOVE|unix.IN_DELETE_SELF|unix.IN_MOVE_SELF)
		case !strings.HasPrefix(entry.Name(), "."):
			if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
				sockets[path] = info
			}
		}
		blind = blind || err != nil || entry.Type() == fs.ModeSymlink
		if err != nil && !os.IsNotExist(err) {
			slog.Warn("Cannot watch for plugins", "path", path, "err", err)
		}
		return nil
	})
	return sockets, blind
}

// follow makes the sessions match the sockets.
func (r *Registry) follow(ctx context.Context, running *sync.WaitGroup, sessions map[string]*session, sockets map[string]fs.FileInfo) {
	for path, s := range sessions {
		// A new file may be given the number of the one that it replaces.
		if now := sockets[path]; s.file != nil && (now == nil || !os.SameFile(now, s.file) || !now.ModTime().Equal(s.file.ModTime())) {
			s.file = nil
			s.end()
		}
		select {
		case <-s.done:
			delete(sessions, path)
		default:
		}
	}
	for path, file := range sockets {
		before := sessions[path]
		if before != nil && before.file != nil {
			continue
		}
		life, end := context.WithCancel(ctx)
		s := &session{file: file, end: end, done: make(chan struct{})}
		sessions[path] = s
		running.Go(func() {
			defer close(s.done)
			if before != nil {
				<-before.done
			}
			if deregister := r.register(life, path); deregister != nil {
				if <-life.Done(); ctx.Err() == nil {
					deregister()
				}
			}
		})
	}
}
