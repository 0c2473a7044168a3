package main

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/godbus/dbus/v5"
)

// call calls a method of the stand-in's own interface, which a real systemd would refuse.
func call(method string, args []any, results ...any) error {
	bus, err := dbus.Connect(busAddress)
	if err != nil {
		return err
	}
	defer func() { _ = bus.Close() }()
	return bus.Object(systemdName, systemdPath).Call(ownInterface+"."+method, 0, args...).Store(results...)
}

func systemdRun(args []string) error {
	if slices.Equal(args, []string{"--version"}) {
		_, err := fmt.Println("systemd 252 (stand-in)")
		return err
	}
	s, err := parseRun(args)
	if err != nil {
		return err
	}
	return call("Run", []any{s})
}

// parseRun refuses --scope among the rest, from which an agent learns to mount without it.
func parseRun(args []string) (s service, err error) {
	for ; len(args) > 0 && strings.HasPrefix(args[0], "-"); args = args[1:] {
		if args[0] == "-p" && len(args) > 1 {
			args = args[1:]
		}
		switch key, value, _ := strings.Cut(args[0], "="); {
		case key == "--unit":
			s.Name = unitName(value)
		case key == "StandardError" && strings.HasPrefix(value, "append:"):
			s.Log = strings.TrimPrefix(value, "append:")
		case key == "Restart" && value == "always":
			s.Restart = true
		case key == "--slice", key == "Delegate", key == "--remain-after-exit": // units have no cgroups, and always remain
		default:
			return s, unknown(args[:1])
		}
	}
	if s.Name == "" || s.Log == "" || len(args) == 0 {
		return s, fmt.Errorf("want --unit=NAME, -p StandardError=append:FILE and a command")
	}
	for _, arg := range args {
		s.Command = append(s.Command, strings.NewReplacer("%%", "%", "$$", "$").Replace(arg))
	}
	return s, nil
}

func unitName(name string) string { return strings.TrimSuffix(name, ".service") + ".service" }

func systemctl(args []string) error {
	switch {
	case len(args) == 2 && args[0] == "list-units":
		return listUnits(args[1], false)
	case len(args) == 3 && args[0] == "list-units" && args[2] == "--state=running":
		return listUnits(args[1], true)
	case len(args) == 2:
		return call("Control", []any{args[0], unitName(args[1])})
	}
	return unknown(args)
}

func listUnits(pattern string, onlyRunning bool) error {
	var pids map[string]uint32
	if err := call("List", nil, &pids); err != nil {
		return err
	}
	for name, pid := range pids {
		switch matches, err := path.Match(pattern, name); {
		case err != nil:
			return err
		case matches && pid != 0:
			fmt.Println(name, "loaded active running")
		case matches && !onlyRunning:
			fmt.Println(name, "loaded active exited")
		}
	}
	return nil
}
