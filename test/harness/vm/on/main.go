// Command on runs a command in the virtual machine of a lab that a test left running.
//
//	on LAB COMMAND…
package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"keelson/test/harness/lab"
	"keelson/test/harness/vm/machine"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "on:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) < 2 {
		return errors.New("name a lab and a command, as in: on vm journalctl -u keelson")
	}
	cluster, err := lab.Attach(args[0])
	if err != nil {
		return err
	}
	out, err := machine.New(cluster, machine.Options{}).Run(context.Background(), args[1:]...)
	fmt.Print(out)
	return err
}
