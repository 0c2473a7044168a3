package ebpf

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Exempt leaves all connections from one network namespace, such as
// /proc/PID/ns/net, to nftables, so that a service mesh there sees Services'
// addresses. It lasts as long as the pins, and may be called from another process.
// Where the hooks are not installed it does nothing, and returns false.
func Exempt(options Options, namespace string) (bool, error) {
	exempt, err := options.pins().open("exempt")
	if errors.Is(err, os.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer func() { _ = exempt.Close() }()
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that no other goroutine runs in the namespace
		var cookie uint64
		err := enter(namespace)
		if err == nil {
			cookie, err = namespaceCookie()
		}
		if err == nil {
			err = exempt.Put(cookie, uint8(1))
		}
		done <- err
	}()
	if err := <-done; err != nil {
		return false, fmt.Errorf("exempt network namespace %s from the socket hook: %w", namespace, err)
	}
	return true, nil
}

func enter(namespace string) error {
	fd, err := unix.Open(namespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return errors.Join(unix.Setns(fd, unix.CLONE_NEWNET), unix.Close(fd))
}

// namespaceCookie identifies the calling thread's network namespace.
func namespaceCookie() (uint64, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	return unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
}
