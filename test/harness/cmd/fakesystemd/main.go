// Fakesystemd stands in for systemd on a lab node, as far as upstream's node suite uses it. It acts by the name
// under which it is called:
//
//	systemd       run a system bus, and serve transient units and logind's inhibitor locks on it
//	systemd-run   start a unit
//	systemctl     list-units, kill, stop, restart, reset-failed
//	sudo          run a command, since the caller is root already
package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

func main() {
	name := filepath.Base(os.Args[0])
	if err := run(name, os.Args[1:]); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
		os.Exit(1)
	}
}

func run(name string, args []string) error {
	switch {
	case name == "systemd" && len(args) == 0:
		return serve()
	case name == "systemd-run":
		return systemdRun(args)
	case name == "systemctl":
		return systemctl(args)
	case name == "sudo" && len(args) > 0:
		path, err := exec.LookPath(args[0])
		if err != nil {
			return err
		}
		return syscall.Exec(path, args, os.Environ())
	}
	return unknown(args)
}

func unknown(args []string) error { return fmt.Errorf("%q is not in this stand-in", args) }
