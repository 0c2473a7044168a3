package lock

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
)

// Wait is File for the lock by which one kubelet hands a node to the next: it waits while another process holds it.
func Wait(ctx context.Context, path string) (release func(), err error) {
	report := sync.OnceFunc(func() { slog.Info("Waiting for another process to release the lock file", "path", path) })
	err = wait.PollUntilContextCancel(ctx, 200*time.Millisecond, true, func(context.Context) (_ bool, err error) {
		if release, err = File(path); errors.Is(err, errLocked) {
			report()
			return false, nil
		}
		return true, err
	})
	return release, err
}

// UntilWanted returns a context that ends when another process opens the lock file, as it must to take the lock.
func UntilWanted(ctx context.Context, path string) (context.Context, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, err
	}
	events := os.NewFile(uintptr(fd), "inotify")
	if _, err := unix.InotifyAddWatch(fd, path, unix.IN_OPEN); err != nil {
		return nil, errors.Join(err, events.Close())
	}
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { _ = events.Close() })
	go func() {
		defer cancel()
		if _, err := events.Read(make([]byte, unix.SizeofInotifyEvent)); err == nil {
			slog.Info("Another process wants the lock file", "path", path)
		}
	}()
	return ctx, nil
}
