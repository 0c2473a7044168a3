package main

import (
	"errors"
	"os"
	"time"

	"github.com/godbus/dbus/v5"
	"github.com/godbus/dbus/v5/prop"
)

const (
	logindName    = "org.freedesktop.login1"
	logindPath    = "/org/freedesktop/login1"
	logindManager = logindName + ".Manager"
)

// exportLogind serves a logind that never powers off, so its locks hold nothing up. The suite announces a shutdown by
// sending logind's signal itself. This logind takes that for its own announcement, which a real one would not.
func exportLogind(bus *dbus.Conn) error {
	lock, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	signals := make(chan *dbus.Signal, 16)
	bus.Signal(signals)
	properties, err := prop.Export(bus, logindPath, prop.Map{logindManager: {
		"InhibitDelayMaxUSec":  {Value: uint64(time.Hour.Microseconds())},
		"PreparingForShutdown": {Value: false},
	}})
	if err != nil {
		return err
	}
	go func() {
		for signal := range signals {
			var preparing bool
			if signal.Name != logindManager+".PrepareForShutdown" || dbus.Store(signal.Body, &preparing) != nil ||
				properties.GetMust(logindManager, "PreparingForShutdown") == preparing {
				continue
			}
			properties.SetMust(logindManager, "PreparingForShutdown", preparing)
			_ = bus.Emit(logindPath, signal.Name, preparing) // fails only if the bus has gone
		}
	}()
	return errors.Join(
		bus.AddMatchSignal(dbus.WithMatchInterface(logindManager)),
		bus.ExportMethodTable(map[string]any{
			"Inhibit": func(_, _, _, _ string) (dbus.UnixFD, *dbus.Error) { return dbus.UnixFD(lock.Fd()), nil },
		}, logindPath, logindManager),
		own(bus, logindName))
}
