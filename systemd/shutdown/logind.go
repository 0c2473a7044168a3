package shutdown

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/godbus/dbus/v5"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/atomicfile"
)

const (
	logindName    = "org.freedesktop.login1"
	logindPath    = "/org/freedesktop/login1"
	logindManager = logindName + ".Manager"
	busName       = "org.freedesktop.DBus"
	// logindDropIn has stock's name, so that either agent replaces the other's.
	logindDropIn = "/etc/systemd/logind.conf.d/99-kubelet.conf"

	callTimeout = 25 * time.Second
	// reloadTimeout is how long logind is given to read its configuration again.
	reloadTimeout = 3 * time.Second
)

// systemBus implements logind over the D-Bus system bus.
type systemBus struct {
	*dbus.Conn
	signals chan *dbus.Signal
	dropIn  string
}

func dial(ctx context.Context, dropIn string) (logind, error) {
	// The connection lasts as long as its context, so the timeout cancels that only while connecting.
	ctx, abort := context.WithCancel(ctx)
	defer time.AfterFunc(callTimeout, abort).Stop()
	conn, err := dbus.ConnectSystemBus(dbus.WithContext(ctx))
	if err != nil {
		abort()
		return nil, fmt.Errorf("connect to the system bus: %w", err)
	}
	context.AfterFunc(conn.Context(), abort)
	b := &systemBus{conn, make(chan *dbus.Signal, 8), dropIn}
	conn.Signal(b.signals)
	if err := errors.Join(
		conn.AddMatchSignalContext(ctx, dbus.WithMatchInterface(logindManager), dbus.WithMatchMember("PrepareForShutdown")),
		conn.AddMatchSignalContext(ctx, dbus.WithMatchSender(busName), dbus.WithMatchMember("NameOwnerChanged"), dbus.WithMatchArg(0, logindName)),
	); err != nil {
		closeIfSet(conn)
		return nil, fmt.Errorf("listen to logind: %w", err)
	}
	return b, nil
}

func (b *systemBus) WaitForSignal(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case signal, open := <-b.signals:
		if !open {
			return errors.New("the system bus closed the connection")
		}
		if signal.Sender == busName && signal.Name == busName+".NameOwnerChanged" {
			return errors.New("logind has stopped or started")
		}
		return nil
	}
}

func property[T any](ctx context.Context, b *systemBus, name string) (value T, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	call := b.Object(logindName, logindPath).CallWithContext(ctx, busName+".Properties.Get", 0, logindManager, name)
	if err := call.Store(&value); err != nil {
		return value, fmt.Errorf("ask logind for %s: %w", name, err)
	}
	return value, nil
}

func (b *systemBus) ShuttingDown(ctx context.Context) (bool, error) {
	return property[bool](ctx, b, "PreparingForShutdown")
}

func (b *systemBus) Inhibit(ctx context.Context) (io.Closer, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var fd dbus.UnixFD
	call := b.Object(logindName, logindPath).CallWithContext(ctx, logindManager+".Inhibit", 0, "shutdown", "kubelet", "Keelson stops pods first", "delay")
	if err := call.Store(&fd); err != nil {
		return nil, err
	}
	// A mount helper that inherited the lock would hold up every shutdown.
	syscall.CloseOnExec(int(fd))
	return os.NewFile(uintptr(fd), "inhibitor lock"), nil
}

func (b *systemBus) delay(ctx context.Context) (time.Duration, error) {
	micros, err := property[uint64](ctx, b, "InhibitDelayMaxUSec")
	// "infinity" is the largest number.
	return time.Duration(min(micros, math.MaxInt64/2000)) * time.Microsecond, err
}

func (b *systemBus) RaiseDelay(ctx context.Context, want time.Duration) (time.Duration, error) {
	delay, err := b.delay(ctx)
	if err != nil || delay >= want {
		return delay, err
	}
	if err := b.configure(ctx, want); err != nil {
		slog.Warn("Cannot raise logind's InhibitDelayMaxSec", "err", err)
		return delay, nil
	}
	// logind does not signal that it has reloaded. A timeout is no error: the caller gets the old delay.
	_ = wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, reloadTimeout, false, func(context.Context) (bool, error) {
		delay, err = b.delay(ctx)
		return delay >= want, err
	})
	return delay, err
}

func (b *systemBus) configure(ctx context.Context, delay time.Duration) error {
	if err := os.MkdirAll(filepath.Dir(b.dropIn), 0o755); err != nil {
		return err
	}
	text := fmt.Appendf(nil, "# Written by Keelson, for graceful node shutdown.\n[Login]\nInhibitDelayMaxSec=%.0f\n", math.Ceil(delay.Seconds()))
	if err := atomicfile.Write(b.dropIn, text, 0o644); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return b.Object("org.freedesktop.systemd1", "/org/freedesktop/systemd1").
		CallWithContext(ctx, "org.freedesktop.systemd1.Manager.KillUnit", 0, "systemd-logind.service", "main", int32(syscall.SIGHUP)).Err
}
