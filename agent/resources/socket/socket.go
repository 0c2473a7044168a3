// Package socket owns the Unix sockets over which the node and the plugins for its hardware speak gRPC.
package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
)

// Dial prepares a connection, which is made when it is first used and is never dropped for being idle.
func Dial(path string) (*grpc.ClientConn, error) {
	// A target is a URL, and a path need not be a valid one.
	return grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithIdleTimeout(0),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, MaxDelay: 5 * time.Second},
			MinConnectTimeout: 10 * time.Second,
		}))
}

// Serve runs a server on a new socket at path until ctx ends.
func Serve(ctx context.Context, server *grpc.Server, path string) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return fmt.Errorf("serve %s: %w", path, err)
	}
	// Under SELinux, a pod that mounts the folder may use it only with this label.
	if _, err := os.Stat("/sys/fs/selinux/enforce"); err == nil {
		if err := unix.Setxattr(dir, "security.selinux", []byte("system_u:object_r:container_file_t:s0"), 0); err != nil {
			slog.Warn("Cannot label a folder for unprivileged plugins", "folder", dir, "err", err)
		}
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("serve %s: %w", path, err)
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return fmt.Errorf("serve %s: %w", path, err)
	}
	// Stock takes an empty folder of device plugins for a new machine's, and zeroes the Node's extended resources.
	listener.SetUnlinkOnClose(false)
	defer context.AfterFunc(ctx, server.Stop)()
	if err := server.Serve(listener); ctx.Err() == nil {
		return fmt.Errorf("serve %s: %w", path, err)
	}
	return ctx.Err()
}
