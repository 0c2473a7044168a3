package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestContainerCgroupIsFoundUnderEachNaming(t *testing.T) {
	for folder, want := range map[string]bool{
		"abc": true, "cri-containerd-abc.scope": true, "crio-abc": true, "crio-abc.scope": true,
		"crio-conmon-abc.scope": false, "abcd": false,
	} {
		pod := t.TempDir()
		if err := os.Mkdir(filepath.Join(pod, folder), 0o700); err != nil {
			t.Fatal(err)
		}
		if dir, found := containerDir(pod, "abc"); found != want || found && filepath.Base(dir) != folder {
			t.Errorf("beside %s: got %q, %v", folder, dir, found)
		}
	}
}

func TestOOMKillIsNotConfusedWithLongerKeys(t *testing.T) {
	if got, err := parseField([]byte("oom_kill_disable 0\nunder_oom 0\noom_kill 3\n"), "oom_kill"); got != 3 || err != nil {
		t.Errorf("got %d, %v", got, err)
	}
	if _, err := parseField([]byte("oom_kill_disable 0\n"), "oom_kill"); err == nil {
		t.Error("a kernel without the counter should be an error")
	}
}

// oomReadings is a counter that gives one reading for each wake-up.
type oomReadings []int64

func (r *oomReadings) kills() (int64, error) {
	if len(*r) == 0 {
		return 0, errEmpty
	}
	return (*r)[0], nil
}

func (r *oomReadings) wait(context.Context) error { *r = (*r)[1:]; return nil }

func (*oomReadings) close() {}

func TestEachRiseInOOMKillsIsReportedOnce(t *testing.T) {
	var got []int64
	err := reportKills(t.Context(), &oomReadings{1, 1, 3, 3, 4}, func(count int64) { got = append(got, count) })
	if !errors.Is(err, errEmpty) || !slices.Equal(got, []int64{1, 3, 4}) {
		t.Errorf("got %v, %v", got, err)
	}
}

func failOn(t *testing.T) func(error) {
	return func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
}

// oomScratch makes a cgroup below the test's own, in the hierarchy that has these controllers.
func oomScratch(t *testing.T, mount, controllers string) string {
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		t.Fatal(err)
	}
	_, rest, found := strings.Cut(string(own), ":"+controllers+":")
	if !found {
		t.Skipf("needs a cgroup hierarchy at %s", mount)
	}
	path, _, _ := strings.Cut(rest, "\n")
	dir, err := os.MkdirTemp(filepath.Join(mount, path), "keelson-test-")
	if err != nil {
		t.Skipf("needs root, to make a cgroup in %s: %v", mount, err)
	}
	return dir
}

func TestKernelOOMKillOfAChildIsReported(t *testing.T) {
	must := failOn(t)
	scratch := oomScratch(t, mountPoint+"/memory", "memory")
	tree := &Tree{
		options: Options{PerQOS: true}, kernel: cgroupFS{}, kubepods: cgroupName{"kubepods"},
		mounts: hierarchies{byController: map[string]string{"memory": scratch}},
	}
	t.Cleanup(func() { must(tree.removeTree(scratch)) })
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "u"}}
	dir := filepath.Join(scratch, tree.Parent(pod), "abc")
	must(os.MkdirAll(dir, 0o755))
	must(tree.kernel.Write(dir+"/memory.limit_in_bytes", "16M"))
	must(tree.kernel.Write(dir+"/memory.swappiness", "0"))

	// For each line of input, the shell starts a child that outgrows the limit.
	shell := exec.Command("sh", "-c", "while read -r _; do dd if=/dev/zero of=/dev/null bs=64M count=1; done")
	input, err := shell.StdinPipe()
	must(err)
	must(shell.Start())
	t.Cleanup(func() { _ = input.Close(); _ = shell.Wait() })
	must(tree.kernel.Write(dir+"/cgroup.procs", fmt.Sprint(shell.Process.Pid)))

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	must(tree.WatchOOM(cancelled, pod, "abc", func(int64) { t.Error("nothing was killed yet") }))

	counts, done := make(chan int64, 8), make(chan error, 1)
	go func() { done <- tree.WatchOOM(t.Context(), pod, "abc", func(count int64) { counts <- count }) }()
	for want := int64(1); want <= 2; want++ {
		_, err := io.WriteString(input, "\n")
		must(err)
		select {
		case got := <-counts:
			if got != want {
				t.Fatalf("got %d kills, want %d", got, want)
			}
		case err := <-done:
			t.Fatalf("the watch ended early: %v", err)
		}
	}
	must(input.Close())
	_ = shell.Wait() // it ends with the status of its last child
	must(os.Remove(dir))
	must(<-done)
}

func TestOOMWatchOnV2WakesWhenTheCgroupEmpties(t *testing.T) {
	must, mount := failOn(t), mountPoint
	if !IsV2() {
		mount += "/unified"
	}
	dir := oomScratch(t, mount, "")
	t.Cleanup(func() { must(os.Remove(dir)) })
	// The scratch cgroup has no memory controller, but all event files notify alike.
	links := t.TempDir()
	must(os.Symlink(dir+"/cgroup.events", links+"/cgroup.events"))
	must(os.Symlink(dir+"/cgroup.events", links+"/memory.events"))
	child := exec.Command("cat")
	input, err := child.StdinPipe()
	must(err)
	must(child.Start())
	t.Cleanup(func() { _ = input.Close(); _ = child.Wait() })
	must(cgroupFS{}.Write(dir+"/cgroup.procs", fmt.Sprint(child.Process.Pid)))

	counter, err := openMemoryEvents(links)
	must(err)
	defer counter.close()
	if _, err := counter.kills(); errors.Is(err, errEmpty) {
		t.Fatal("the cgroup has a process")
	}
	must(input.Close())
	for ; !errors.Is(err, errEmpty); _, err = counter.kills() {
		must(counter.wait(t.Context()))
	}
}
