package loop_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/sandbox"
)

func TestDriverPassesCSISanity(t *testing.T) {
	if testing.Short() {
		t.Skip("this builds csi-sanity")
	}
	if os.Geteuid() != 0 {
		t.Fatal("needs root, for loop devices")
	}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	cache, err := programs.Open(programs.DefaultVersion, os.Stderr)
	must(err)
	sanity, err := cache.CSITool(t.Context(), "csi-test/v5/cmd/csi-sanity")
	must(err)
	program, err := cache.LocalTool(t.Context(), "loopcsi")
	must(err)

	for _, access := range []string{"mount", "block"} {
		dir := t.TempDir()
		socket, parameters := filepath.Join(dir, "csi.sock"), filepath.Join(dir, "parameters.yaml")
		must(os.WriteFile(parameters, []byte("fsType: xfs\n"), 0o644))
		driver := exec.CommandContext(t.Context(), program, "-store", dir, "-node", "here", "-socket", socket)
		driver.Stderr, driver.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		must(driver.Start())
		t.Cleanup(func() {
			_ = driver.Wait() // it was killed
			must(sandbox.DetachLoops(dir))
		})
		out, err := exec.CommandContext(t.Context(), sanity, "-ginkgo.no-color", "-ginkgo.seed=1", "-csi.endpoint=unix://"+socket,
			"-csi.mountdir", filepath.Join(dir, "target"), "-csi.stagingdir", filepath.Join(dir, "staging"),
			"-csi.testvolumeaccesstype", access, "-csi.testvolumeparameters", parameters, "-csi.testvolumesize=335544320").CombinedOutput()
		t.Logf("%s volumes:\n%s", access, out)
		must(err)
	}
}
