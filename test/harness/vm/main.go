// Command vm runs Go tests on Debian's own kernel, under systemd and cgroup v2, in
// a QEMU machine without a network device. It is for what the host's kernel may
// lack, such as IPVS and SCTP. The processor is emulated, so it says nothing of speed.
//
//	vm [flags] PACKAGE...
//
// Packages are as for go test, relative to the folder given by -C. It needs root
// on an amd64 Debian host, and keeps the machine's image in the lab's cache.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/vm/debian"
)

type options struct {
	module, run, kernel string
	verbose             bool
	cpus, memory        int
	timeout             time.Duration
	packages            []string
}

func main() {
	var o options
	flag.StringVar(&o.module, "C", ".", "the `folder` that packages are relative to")
	flag.StringVar(&o.run, "run", "", "run only the tests that match this `pattern`")
	flag.BoolVar(&o.verbose, "v", false, "show each test")
	flag.StringVar(&o.kernel, "kernel", debian.Kernel, "the Debian `package` of the kernel")
	flag.IntVar(&o.cpus, "cpus", 1, "processors")
	flag.IntVar(&o.memory, "memory", 2048, "memory in MiB")
	flag.DurationVar(&o.timeout, "timeout", 90*time.Minute, "limit on the machine's life")
	flag.Parse()
	o.packages = flag.Args()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := test(ctx, o)
	stop()
	if err != nil {
		_, _ = fmt.Fprintln(os.Stderr, "vm:", err)
		os.Exit(1)
	}
}

func test(ctx context.Context, o options) error {
	if len(o.packages) == 0 {
		return errors.New("name the packages to test, as in: vm -C .. ./network/proxy/ipvs")
	}
	cache, err := programs.Open(programs.DefaultVersion, os.Stderr)
	if err != nil {
		return err
	}
	scratch, err := os.MkdirTemp("", "keelson-vm-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	disk, err := packTests(ctx, o, scratch)
	if err != nil {
		return err
	}
	image, err := debian.Ensure(ctx, cache.Dir, debian.Recipe{Kernel: o.kernel, Packages: debian.Packages, UnitName: "tests.service", Unit: unit})
	if err != nil {
		return err
	}
	return boot(ctx, o, image, disk, scratch)
}
