package config

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestTheConntrackLimitIgnoresTheProcessAffinity(t *testing.T) {
	const confined = "KEELSON_TEST_CONFINED"
	if os.Getenv(confined) != "" {
		command, err := Parse([]string{"--conntrack-max-per-core=1000", "--conntrack-min=1"})
		if err != nil {
			t.Fatal(err)
		}
		fmt.Printf("the limit is %d.\n", command.Conntrack.Max)
		return
	}
	// Only a CPU that is online has this folder.
	online, _ := filepath.Glob("/sys/devices/system/cpu/cpu[0-9]*/topology")
	if len(online) < 2 {
		t.Skip("needs two CPUs")
	}
	// A child has the affinity of the thread that starts it. The thread stays locked, so it ends with the test.
	runtime.LockOSThread()
	var cpus unix.CPUSet
	if err := unix.SchedGetaffinity(0, &cpus); err != nil {
		t.Fatal(err)
	}
	for cpu := 0; cpus.Count() > 1; cpu++ {
		cpus.Clear(cpu)
	}
	if err := unix.SchedSetaffinity(0, &cpus); err != nil {
		t.Fatal(err)
	}
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), confined+"=1")
	out, err := child.CombinedOutput()
	if want := fmt.Sprintf("the limit is %d.", 1000*len(online)); err != nil || !strings.Contains(string(out), want) {
		t.Errorf("got %s (%v), want %q", out, err, want)
	}
}
