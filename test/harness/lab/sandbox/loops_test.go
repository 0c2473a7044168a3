package sandbox

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestOnlyLoopDevicesBackedByTheFolderAreDetached(t *testing.T) {
	if _, err := os.Stat("/dev/loop-control"); err != nil || os.Geteuid() != 0 {
		t.Skip("needs root and loop devices")
	}
	losetup := func(args ...string) string {
		out, err := exec.Command("losetup", args...).CombinedOutput()
		if err != nil {
			t.Fatalf("losetup %q: %v: %s", args, err, out)
		}
		return strings.TrimSpace(string(out))
	}
	attach := func() (file, device string) {
		dir := t.TempDir()
		file = filepath.Join(dir, "disk")
		if err := os.WriteFile(file, make([]byte, 1<<20), 0o600); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() {
			if err := DetachLoops(dir); err != nil {
				t.Error(err)
			}
		})
		return file, losetup("--find", "--show", file)
	}
	ours, device := attach()
	losetup("--find", device) // keeps it busy, unless it is detached too
	theirs, _ := attach()

	if err := DetachLoops(filepath.Dir(ours)); err != nil {
		t.Fatal(err)
	}
	for end := time.Now().Add(time.Minute); losetup("--associated", ours) != ""; time.Sleep(20 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("%s is still attached", device)
		}
	}
	if losetup("--associated", theirs) == "" {
		t.Error("another folder's device was detached")
	}
}
