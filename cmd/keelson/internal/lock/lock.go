// Package lock owns the file locks that allow one agent, and one install or uninstall, on a node.
package lock

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"keelson/cmd/keelson/internal/poll"
)

// exitTimeout is how long an agent that was just killed gets to close its files.
const exitTimeout = 2 * time.Second

var errLocked = errors.New("the lock is held")

// RootDir makes this process the only agent on a kubelet root directory, until release is called. It fails, and changes
// nothing, if a kubelet or another Keelson runs there.
func RootDir(ctx context.Context, rootDir string) (release func(), err error) {
	err = poll.Until(ctx, exitTimeout, func(ctx context.Context) (err error) {
		// The stock kubelet holds no lock, but always listens on these sockets. A stale socket refuses the connection.
		for _, dir := range []string{"pod-resources", "device-plugins"} {
			if path := filepath.Join(rootDir, dir, "kubelet.sock"); isListening(ctx, path) {
				return fmt.Errorf("a kubelet or another Keelson is running on %s (%s answers): stop it first, or use \"keelson install\"", rootDir, path)
			}
		}
		if release, err = File(filepath.Join(rootDir, "keelson.lock")); errors.Is(err, errLocked) {
			return fmt.Errorf("another Keelson is running on %s: %w", rootDir, err)
		}
		return err
	})
	return release, err
}

func isListening(ctx context.Context, socket string) bool {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return errors.Is(err, unix.EAGAIN) // the listener is stopped, and its backlog is full
	}
	_ = conn.Close() // nothing was sent
	return true
}

// File takes an exclusive flock without waiting. The kernel releases it when the process ends.
func File(path string) (release func(), err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	release = func() { _ = file.Close() }
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		release()
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = errLocked
		}
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return release, nil
}
