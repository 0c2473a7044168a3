// Command workload uses memory in the ways that a shell cannot, until it is told to stop.
//
//	workload hold MIB        touch that much memory
//	workload grow MIB        touch that much more each second
//	workload map MIB FILE    touch that much of a new file, such as one of huge pages
package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"
)

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	go func() {
		if err := use(os.Args[1:]); err != nil {
			fmt.Fprintln(os.Stderr, "workload:", err)
			os.Exit(1)
		}
		fmt.Println("holding")
	}()
	<-stop
}

func use(args []string) error {
	if len(args) < 2 {
		return errors.New("give a verb and a number of MiB")
	}
	size, err := strconv.Atoi(args[1])
	if err != nil {
		return err
	}
	size <<= 20
	const anonymous, steps = syscall.MAP_PRIVATE | syscall.MAP_ANONYMOUS, 8
	switch {
	case args[0] == "hold":
		return touch(-1, size, anonymous)
	case args[0] == "grow":
		for range time.Tick(time.Second / steps) {
			if err := touch(-1, size/steps, anonymous); err != nil {
				return err
			}
		}
	case args[0] == "map" && len(args) == 3:
		file, err := os.Create(args[2])
		if err != nil {
			return err
		}
		if err := file.Truncate(int64(size)); err != nil {
			return err
		}
		return errors.Join(touch(int(file.Fd()), size, syscall.MAP_SHARED), file.Close())
	}
	return fmt.Errorf("bad arguments %q", args)
}

func touch(fd, size, flags int) error {
	memory, err := syscall.Mmap(fd, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, flags)
	for i := 0; i < len(memory); i += os.Getpagesize() {
		memory[i] = 1
	}
	return err
}
