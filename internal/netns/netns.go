// Package netns makes calls in another network namespace.
package netns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Do runs a function in the namespace at a path.
func Do(namespace string, call func() error) error {
	return visit(namespace, func(func() error) error { return call() })
}

// Dial opens a TCP connection from the namespace at a path.
func Dial(ctx context.Context, namespace string, to netip.AddrPort) (conn net.Conn, err error) {
	err = visit(namespace, func(leave func() error) (err error) {
		// A socket stays where it was made, so no thread has to wait there for the connection.
		dialer := net.Dialer{Control: func(string, string, syscall.RawConn) error { return leave() }}
		conn, err = dialer.DialContext(ctx, "tcp", to.String())
		return err
	})
	return conn, err
}

// visit enters a namespace on a thread that it then brings back. To let the thread
// die there would not do: the main one cannot, and /proc/self follows it.
func visit(namespace string, call func(leave func() error) error) (err error) {
	var visiting sync.WaitGroup
	visiting.Go(func() {
		runtime.LockOSThread()
		var home *os.File
		if home, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			runtime.UnlockOSThread()
			return
		}
		defer func() { _ = home.Close() }()
		leave := sync.OnceValue(func() error {
			// After a failure the thread stays locked, so that no other goroutine runs there.
			err := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET)
			if err == nil {
				runtime.UnlockOSThread()
			}
			return err
		})
		if err = enter(namespace); err == nil {
			err = call(leave)
		}
		err = errors.Join(err, leave())
	})
	visiting.Wait()
	return err
}

func enter(namespace string) error {
	fd, err := unix.Open(namespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		err = errors.Join(unix.Setns(fd, unix.CLONE_NEWNET), unix.Close(fd))
	}
	if err != nil {
		return fmt.Errorf("enter the network namespace: %w", err)
	}
	return nil
}
