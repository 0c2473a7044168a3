package main

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"sync/atomic"
	"syscall"

	"github.com/godbus/dbus/v5"
)

const (
	busFolder  = "/run/dbus"
	busAddress = "unix:path=" + busFolder + "/system_bus_socket"
	busConfig  = `<busconfig>
  <listen>` + busAddress + `</listen>
  <auth>EXTERNAL</auth>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`

	systemdName    = "org.freedesktop.systemd1"
	systemdPath    = "/org/freedesktop/systemd1"
	systemdManager = systemdName + ".Manager"
	// ownInterface is for the stand-in's systemctl and systemd-run.
	ownInterface = "lab.Units"
)

// serve returns when the bus ends.
func serve() error {
	if err := startBus(); err != nil {
		return fmt.Errorf("start the system bus: %w", err)
	}
	bus, err := dbus.Connect(busAddress)
	if err != nil {
		return err
	}
	if err := errors.Join(exportLogind(bus), exportUnits(bus, &units{all: map[string]*unit{}})); err != nil {
		return err
	}
	<-bus.Context().Done()
	return errors.New("the system bus has gone")
}

func startBus() error {
	// This fails on a machine that has a system bus already.
	if err := os.Mkdir(busFolder, 0o755); err != nil {
		return err
	}
	const config = busFolder + "/bus.conf"
	if err := os.WriteFile(config, []byte(busConfig), 0o644); err != nil {
		return err
	}
	cmd := exec.Command("dbus-daemon", "--config-file="+config, "--nofork", "--print-address")
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	_, err = bufio.NewReader(out).ReadString('\n') // it listens now
	return err
}

func busError(err error) *dbus.Error {
	if err == nil {
		return nil
	}
	return dbus.MakeFailedError(err)
}

func own(bus *dbus.Conn, name string) error {
	_, err := bus.RequestName(name, dbus.NameFlagDoNotQueue)
	return err
}

func exportUnits(bus *dbus.Conn, all *units) error {
	var jobs atomic.Uint32
	job := func(verb string) func(name, mode string) (dbus.ObjectPath, *dbus.Error) {
		return func(name, _ string) (dbus.ObjectPath, *dbus.Error) {
			id := jobs.Add(1)
			path := dbus.ObjectPath(fmt.Sprint(systemdPath, "/job/", id))
			if err := all.control(verb, name); err != nil {
				return path, busError(err)
			}
			return path, busError(bus.Emit(systemdPath, systemdManager+".JobRemoved", id, path, name, "done"))
		}
	}
	return errors.Join(
		bus.ExportMethodTable(map[string]any{
			"StartUnit": job("start"),
			"StopUnit":  job("stop"),
			"GetUnitByPID": func(wanted uint32) (dbus.ObjectPath, *dbus.Error) {
				for name, pid := range all.pids() {
					if pid == wanted {
						return unitPath(name), nil
					}
				}
				return "/", busError(fmt.Errorf("no unit has the process %d", wanted))
			},
		}, systemdPath, systemdManager),
		bus.ExportMethodTable(map[string]any{
			"Run":     func(s service) *dbus.Error { return busError(all.run(s)) },
			"Control": func(verb, name string) *dbus.Error { return busError(all.control(verb, name)) },
			"List":    func() (map[string]uint32, *dbus.Error) { return all.pids(), nil },
		}, systemdPath, ownInterface),
		own(bus, systemdName))
}

func unitPath(name string) dbus.ObjectPath {
	escaped := regexp.MustCompile(`[^A-Za-z0-9]`).ReplaceAllStringFunc(name, func(c string) string { return fmt.Sprintf("_%02x", c) })
	return dbus.ObjectPath(systemdPath + "/unit/" + escaped)
}
