package cgroup

import (
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
)

func TestKillEndsOnlyTheNamedContainersOfThePod(t *testing.T) {
	m := newFakeHost(t, true)
	tree, pod := m.tree(Options{}), burstable(t, "a", "1")
	run := func(cgroup string) *exec.Cmd {
		cmd := exec.Command("sleep", "600")
		must(t, cmd.Start())
		m.put(filepath.Join(cgroup, "cgroup.procs"), strconv.Itoa(cmd.Process.Pid))
		return cmd
	}
	want := map[*exec.Cmd]syscall.Signal{
		run(tree.Parent(pod) + "/app/nested"):              syscall.SIGKILL,
		run(tree.Parent(pod) + "/crio-conmon-app.scope"):   syscall.SIGTERM,
		run(tree.Parent(burstable(t, "b", "1")) + "/next"): syscall.SIGTERM,
	}
	tree.Kill(pod, []string{"app", "next", "", ".", "..", "../podb/next"})
	for cmd, signal := range want {
		must(t, cmd.Process.Signal(syscall.SIGTERM))
		_ = cmd.Wait()
		if got := cmd.ProcessState.Sys().(syscall.WaitStatus).Signal(); got != signal {
			t.Errorf("a process was %s, want %s", got, signal)
		}
	}
}
