package logs

import (
	"context"
	"log/slog"
	"path/filepath"

	"golang.org/x/sys/unix"

	"keelson/internal/inotify"
)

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
	return n.Once(filepath.Dir(logPath), unix.IN_MODIFY|unix.IN_CREATE|unix.IN_DELETE|unix.IN_MOVE|unix.IN_CLOSE_WRITE, &changed)
}
