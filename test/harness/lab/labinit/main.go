// Labinit is the part of the lab that runs as processes of its own. Package lab builds and starts it.
//
//	labinit guard DIR                 destroy the instance if standard input ends without a byte
//	labinit join HOME CHILD COMMAND…  join the cgroups of the hub or a node, and exec COMMAND
//	labinit daemon COMMAND…           report the host's PID for this process, and exec COMMAND
//	labinit hub DIR STORE…            serve the registry, and give nodes their pod ranges
//	labinit delay QUEUE               hold the packets of a netfilter queue for a while
//	labinit node HOME KEEP…           be a node's first process
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"keelson/test/harness/lab/sandbox"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "labinit:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case len(args) == 2 && args[0] == "guard":
		if _, err := os.Stdin.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			return err
		}
		return sandbox.Destroy(args[1])
	case len(args) >= 4 && args[0] == "join":
		cgroups, err := sandbox.Cgroups(args[1])
		if err != nil {
			return err
		}
		if err := sandbox.Join(cgroups, args[2]); err != nil {
			return err
		}
		return execCommand(args[3:])
	case len(args) >= 2 && args[0] == "daemon":
		return daemon(args[1:])
	case len(args) >= 2 && args[0] == "hub":
		return hub(args[1], args[2:])
	case len(args) == 2 && args[0] == "delay":
		return delay(args[1])
	case len(args) >= 2 && args[0] == "node":
		return node(args[1], args[2:])
	}
	return fmt.Errorf("bad arguments %q", args)
}

func execCommand(command []string) error {
	path, err := exec.LookPath(command[0])
	if err != nil {
		return err
	}
	return fmt.Errorf("run %s: %w", path, syscall.Exec(path, command, os.Environ()))
}

// daemon inherits the host's /proc, where "self" is its PID outside the node, and a pipe to report on.
func daemon(command []string) error {
	const hostProc, report = 3, 4
	unix.CloseOnExec(hostProc)
	unix.CloseOnExec(report)
	pid := make([]byte, 16)
	n, err := unix.Readlinkat(hostProc, "self", pid)
	if err != nil {
		return err
	}
	if _, err := unix.Write(report, pid[:n]); err != nil {
		return err
	}
	err = execCommand(command)
	_, _ = unix.Write(report, []byte(" "+err.Error()))
	return err
}
