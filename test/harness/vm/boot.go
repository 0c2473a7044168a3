package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"keelson/test/harness/vm/debian"
)

// unit runs the script on the second disk. Its output goes to the second serial port.
const unit = `[Unit]
Description=Run the tests
Wants=dbus.service
After=dbus.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
Type=oneshot
Environment=HOME=/root
ExecStartPre=mount /dev/vdb /mnt
ExecStart=sh /mnt/run
StandardOutput=tty
TTYPath=/dev/ttyS1
TasksMax=infinity
Delegate=yes
`

// boot runs the machine until it powers off, and returns an error unless the tests passed.
func boot(ctx context.Context, o options, image, tests, scratch string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, o.timeout, fmt.Errorf("the machine ran for more than %s", o.timeout))
	defer cancel()
	console, resultFile := filepath.Join(scratch, "console"), filepath.Join(scratch, "verdict")
	drive := func(path string) string {
		return "if=virtio,format=raw,snapshot=on,file=" + strings.ReplaceAll(path, ",", ",,")
	}
	qemu := exec.CommandContext(ctx, "qemu-system-x86_64", "-accel", "tcg", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot",
		"-smp", strconv.Itoa(o.cpus), "-m", strconv.Itoa(o.memory), "-device", "virtio-rng-pci",
		"-kernel", filepath.Join(image, "vmlinuz"), "-initrd", filepath.Join(image, "initrd.img"),
		"-append", "root=/dev/vda rw console=ttyS0 loglevel=5 panic=-1 mitigations=off cryptomgr.notests no_timer_check "+
			"systemd.unit=tests.service systemd.show_status=error systemd.default_timeout_start_sec=600",
		"-drive", drive(filepath.Join(image, "root")), "-drive", drive(tests),
		"-serial", "file:"+console, "-serial", "stdio", "-serial", "file:"+resultFile)
	qemu.Stdout, qemu.Stderr = os.Stdout, os.Stderr
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	err := qemu.Run()

	written, _ := os.ReadFile(resultFile) // if it is not there, the tests did not finish
	switch strings.TrimSpace(string(written)) {
	case "pass":
		return nil
	case "fail":
		return errors.New("tests failed")
	}
	log, _ := os.ReadFile(console)
	return errors.Join(context.Cause(ctx), err, fmt.Errorf("the tests did not finish; the console ends:\n%s", debian.Tail(string(log))))
}
