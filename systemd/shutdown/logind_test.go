package shutdown

import (
	"bufio"
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/godbus/dbus/v5"
)

// privateBus starts a bus of the test's own, and makes it the system bus.
func privateBus(t *testing.T) (stop func()) {
	if _, err := exec.LookPath("dbus-daemon"); err != nil {
		t.Skip("needs dbus-daemon")
	}
	dir := t.TempDir()
	config := filepath.Join(dir, "bus.conf")
	must(t, os.WriteFile(config, []byte(`<busconfig><listen>unix:path=`+dir+`/bus</listen><auth>EXTERNAL</auth><policy context="default">
<allow send_destination="*"/><allow receive_sender="*"/><allow own="*"/></policy></busconfig>`), 0o600))
	daemon := exec.Command("dbus-daemon", "--config-file", config, "--print-address", "--nofork")
	out, err := daemon.StdoutPipe()
	must(t, err)
	must(t, daemon.Start())
	stop = func() { _, _ = daemon.Process.Kill(), daemon.Wait() }
	t.Cleanup(stop)
	address, err := bufio.NewReader(out).ReadString('\n')
	must(t, err)
	t.Setenv("DBUS_SYSTEM_BUS_ADDRESS", strings.TrimSpace(address))
	return stop
}

func TestLogindOverTheBus(t *testing.T) {
	stopBus := privateBus(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	dropIn := filepath.Join(t.TempDir(), "logind.conf.d/99-kubelet.conf")
	released, lockEnd, err := os.Pipe()
	must(t, err)
	defer closeIfSet(released)
	var down, reloaded atomic.Bool

	server, err := dbus.ConnectSystemBus()
	must(t, err)
	defer closeIfSet(server)
	must(t, server.ExportMethodTable(map[string]any{"Get": func(_, name string) (dbus.Variant, *dbus.Error) {
		if name == "PreparingForShutdown" {
			return dbus.MakeVariant(down.Load()), nil
		}
		return dbus.MakeVariant(map[bool]uint64{false: 5e6, true: 30e6}[reloaded.Load()]), nil
	}}, logindPath, "org.freedesktop.DBus.Properties"))
	fd := dbus.UnixFD(lockEnd.Fd())
	must(t, server.ExportMethodTable(map[string]any{"Inhibit": func(what, _, _, mode string) (dbus.UnixFD, *dbus.Error) {
		if what != "shutdown" || mode != "delay" {
			return 0, &dbus.ErrMsgInvalidArg
		}
		return fd, nil
	}}, logindPath, logindManager))
	must(t, server.ExportMethodTable(map[string]any{"KillUnit": func(unit, _ string, signal int32) *dbus.Error {
		text, err := os.ReadFile(dropIn)
		reloaded.Store(err == nil && unit == "systemd-logind.service" && signal == 1 && strings.HasSuffix(string(text), "[Login]\nInhibitDelayMaxSec=30\n"))
		return nil
	}}, "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"))
	for _, name := range []string{logindName, "org.freedesktop.systemd1"} {
		_, err := server.RequestName(name, 0)
		must(t, err)
	}

	bus, err := dial(ctx, dropIn)
	must(t, err)
	defer closeIfSet(bus)
	if delay, err := bus.RaiseDelay(ctx, 30*time.Second); err != nil || delay != 30*time.Second {
		t.Errorf("the delay is %s, %v", delay, err)
	}
	lock, err := bus.Inhibit(ctx)
	must(t, err)
	must(t, lockEnd.Close())
	down.Store(true)
	must(t, server.Emit(logindPath, logindManager+".PrepareForShutdown", true))
	for got := false; !got; {
		must(t, bus.WaitForSignal(ctx))
		got, err = bus.ShuttingDown(ctx)
		must(t, err)
	}
	awaitFailure := func(want string) {
		t.Helper()
		err := bus.WaitForSignal(ctx)
		for err == nil {
			err = bus.WaitForSignal(ctx)
		}
		if !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	_, err = server.ReleaseName(logindName)
	must(t, err)
	awaitFailure("logind has stopped")
	stopBus()
	awaitFailure("closed the connection")

	must(t, lock.Close())
	must(t, released.SetReadDeadline(time.Now().Add(time.Minute)))
	if _, err := released.Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("the lock is still held: %v", err)
	}
}
