// Package netns runs functions and opens connections in another network namespace.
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
	return runIn(func() error { return enter(namespace) }, func(func() error) error { return call() })
}

// ErrCannotCreate means that the process may not make a network namespace.
var ErrCannotCreate = errors.New("cannot make a network namespace")

// DoInNew runs a function in a new namespace, which ends once the function has returned and closed its sockets.
func DoInNew(call func() error) error {
	return runIn(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("%w: %w", ErrCannotCreate, err)
		}
		return nil
	}, func(func() error) error { return call() })
}

// Dial opens a TCP connection from the namespace at a path.
func Dial(ctx context.Context, namespace string, to netip.AddrPort) (conn net.Conn, err error) {
	err = runIn(func() error { return enter(namespace) }, func(leave func() error) (err error) {
		// A socket stays in the namespace where it was created, so the thread can leave before it connects.
		dialer := net.Dialer{Control: func(string, string, syscall.RawConn) error { return leave() }}
		conn, err = dialer.DialContext(ctx, "tcp", to.String())
		return err
	})
	return conn, err
}

// runIn runs call on a locked thread that move has put in another namespace, and then moves the thread back. call may do
// that earlier, with leave. Letting the thread exit instead would not work: the main thread cannot exit, and /proc/self
// would then show the wrong namespace.
func runIn(move func() error, call func(leave func() error) error) (err error) {
	var thread sync.WaitGroup
	thread.Go(func() {
		runtime.LockOSThread()
		var original *os.File
		if original, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			runtime.UnlockOSThread()
			return
		}
		defer func() { _ = original.Close() }()
		leave := sync.OnceValue(func() error {
			// After a failure the thread stays locked, so that no other goroutine runs there.
			err := unix.Setns(int(original.Fd()), unix.CLONE_NEWNET)
			if err == nil {
				runtime.UnlockOSThread()
			}
			return err
		})
		if err = move(); err != nil {
			runtime.UnlockOSThread()
			return
		}
		err = errors.Join(call(leave), leave())
	})
	thread.Wait()
	return err
}

func enter(namespace string) error {
	fd, err := unix.Open(namespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		err = unix.Setns(fd, unix.CLONE_NEWNET)
		_ = unix.Close(fd)
	}
	if err != nil {
		return fmt.Errorf("enter the network namespace: %w", err)
	}
	return nil
}
