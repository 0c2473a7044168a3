// Package plugins watches the plugins_registry folder, in which CSI drivers, DRA drivers and device plugins
// create their sockets, and runs the registration handshake. Stock's counterpart is the plugin manager.
package plugins

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"keelson/internal/inotify"
	"keelson/internal/wake"
)

// rescanInterval is how often the folder is polled while inotify cannot watch all of it.
const rescanInterval = time.Minute

// A Handler registers the plugins of one type.
type Handler interface {
	// Register starts to use a plugin. An error is sent to the plugin, and registration is retried.
	Register(ctx context.Context, name, endpoint string, versions []string) error
	// Deregister undoes one Register that succeeded. Two endpoints of one name overlap
	// during an upgrade. It is not called when the agent stops.
	Deregister(name, endpoint string)
}

// A Registry registers each plugin that has a socket in its folder, and deregisters it when the socket goes.
type Registry struct {
	dir      string
	handlers map[string]Handler
}

// New returns the registry of a folder. The keys of handlers are the types that
// plugins report: CSIPlugin, DRAPlugin and DevicePlugin.
func New(dir string, handlers map[string]Handler) *Registry {
	return &Registry{dir: dir, handlers: handlers}
}

// A session is the registration of one socket file. file is nil once that has been removed or replaced.
type session struct {
	file   fs.FileInfo
	cancel context.CancelFunc
	done   chan struct{}
}

// Run watches the folder until ctx ends.
func (r *Registry) Run(ctx context.Context) error {
	if err := os.MkdirAll(r.dir, 0o750); err != nil {
		return fmt.Errorf("make the plugin registry: %w", err)
	}
	watcher, changed := &inotify.Watcher[struct{}]{}, wake.New()
	if err := watcher.Open(func(struct{}) { changed.Send() }); err != nil {
		return fmt.Errorf("watch %s (is fs.inotify.max_user_instances too low?): %w", r.dir, err)
	}
	defer watcher.Close()
	var running sync.WaitGroup
	defer running.Wait()

	sessions := map[string]*session{}
	for pause := time.Duration(0); wake.Sleep(ctx, pause, changed); {
		sockets, mustPoll := r.scan(watcher)
		if pause = math.MaxInt64; mustPoll {
			pause = rescanInterval
		}
		r.reconcile(ctx, &running, sessions, sockets)
	}
	return nil
}

// scan returns the sockets in the folder and below it, and watches each folder before reading it.
// mustPoll is true if inotify could miss a change: a watch has failed, or there is a symlink.
func (r *Registry) scan(watcher *inotify.Watcher[struct{}]) (sockets map[string]fs.FileInfo, mustPoll bool) {
	sockets = map[string]fs.FileInfo{}
	// If a plugin's pod has the folder mounted, only a watch on the parent reports its removal.
	// A trailing slash makes the watch, and WalkDir below, follow a symlink.
	_, watchErr := watcher.Watch(filepath.Dir(r.dir)+"/", unix.IN_DELETE, struct{}{})
	_ = os.MkdirAll(r.dir, 0o750) // a failure shows below
	_, linkErr := os.Readlink(r.dir)
	mustPoll = watchErr != nil || linkErr == nil
	_ = filepath.WalkDir(r.dir+"/", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case entry.IsDir():
			_, err = watcher.Watch(path, unix.IN_CREATE|unix.IN_DELETE|unix.IN_MOVE, struct{}{})
		case !strings.HasPrefix(entry.Name(), "."):
			if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
				sockets[path] = info
			}
		}
		mustPoll = mustPoll || err != nil || entry.Type() == fs.ModeSymlink
		if err != nil && !os.IsNotExist(err) {
			slog.Warn("Cannot watch for plugins", "path", path, "err", err)
		}
		return nil
	})
	return sockets, mustPoll
}

// reconcile ends the sessions whose socket has gone or been replaced, and starts one for each new socket.
func (r *Registry) reconcile(ctx context.Context, running *sync.WaitGroup, sessions map[string]*session, sockets map[string]fs.FileInfo) {
	for path, s := range sessions {
		// A new file may reuse the inode number of the one that it replaces, so compare the times too.
		if current := sockets[path]; s.file != nil && (current == nil || !os.SameFile(current, s.file) || !current.ModTime().Equal(s.file.ModTime())) {
			s.file = nil
			s.cancel()
		}
		select {
		case <-s.done:
			delete(sessions, path)
		default:
		}
	}
	for path, file := range sockets {
		previous := sessions[path]
		if previous != nil && previous.file != nil {
			continue
		}
		sessionCtx, cancel := context.WithCancel(ctx)
		s := &session{file: file, cancel: cancel, done: make(chan struct{})}
		sessions[path] = s
		running.Go(func() {
			defer close(s.done)
			if previous != nil {
				<-previous.done
			}
			if deregister := r.register(sessionCtx, path); deregister != nil {
				if <-sessionCtx.Done(); ctx.Err() == nil {
					deregister()
				}
			}
		})
	}
}
