package eviction

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"keelson/internal/wake"
)

func TestKernelNotifiesWhenUsagePassesTheThreshold(t *testing.T) {
	table, _ := os.ReadFile("/proc/self/cgroup")
	_, own, v1 := strings.Cut(string(table), ":memory:")
	own, _, _ = strings.Cut(own, "\n")
	dir := filepath.Join("/sys/fs/cgroup/memory", own, fmt.Sprint("keelson-test-", os.Getpid()))
	if !v1 || os.Mkdir(dir, 0o755) != nil {
		t.Skip("needs root and cgroup v1")
	}
	t.Cleanup(func() {
		if err := os.Remove(dir); err != nil {
			t.Error(err)
		}
	})
	a := &memoryNotifiers{bySignal: map[Signal]*memoryNotifier{}, notify: wake.New(), cgroupDirs: func(context.Context) (_, _ string, _ error) { return dir, "", nil }}
	hard := threshold{signal: Memory, level: amount{fixed: 10 * mi}}
	arm := func(r observation) bool {
		return a.arm(t.Context(), snapshot{thresholds: []threshold{hard}, observations: observations{Memory: r}})(hard)
	}
	if !arm(observation{capacity: 1 << 40}) || arm(observation{capacity: 30 * mi, usage: 25 * mi}) {
		t.Fatal("want polling above the usage threshold, and only there")
	}
	<-a.notify
	if out, err := exec.Command("sh", "-c", `echo $$ >"$0/cgroup.procs" && exec dd if=/dev/zero of=/dev/null bs=40M count=1`, dir).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	select {
	case <-a.notify:
	case <-time.After(time.Minute):
		t.Fatal("no notification")
	}
}
