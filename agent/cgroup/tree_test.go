package cgroup

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A fakeHost fakes the cgroup file system and systemd in a temporary folder.
type fakeHost struct {
	t      *testing.T
	mount  string
	writes atomic.Int64
	refuse map[string]error // by control file
	units  sync.Map
	lacks  string // a property that systemd does not have
}

func newFakeHost(t *testing.T, v2 bool) *fakeHost {
	m := &fakeHost{t: t, mount: t.TempDir()}
	if v2 {
		m.put("cgroup.controllers", "cpuset cpu io memory hugetlb pids\n")
		return m
	}
	for _, dir := range []string{"cpu,cpuacct", "memory", "pids", "cpuset", "systemd", "unified"} {
		must(t, m.Mkdir(filepath.Join(m.mount, dir)))
		m.put(dir+"/cgroup.procs", "")
	}
	must(t, os.Mkdir(filepath.Join(m.mount, "pids,rdma"), 0o755)) // a mount that systemd could not make
	must(t, os.Symlink("cpu,cpuacct", filepath.Join(m.mount, "cpu")))
	return m
}

func (m *fakeHost) tree(o Options) *Tree {
	o.PerQOS, o.CPUCFSQuota, o.Enforce = true, true, true
	o.Limit = v1.ResourceList{"cpu": resource.MustParse("2"), "memory": resource.MustParse("1Mi"), ResourcePIDs: resource.MustParse("500")}
	tree, err := newTree(o, m.mount, m, m)
	must(m.t, err)
	must(m.t, tree.Setup())
	return tree
}

func (m *fakeHost) put(path, text string) {
	path = filepath.Join(m.mount, path)
	must(m.t, m.Mkdir(filepath.Dir(path)))
	must(m.t, os.WriteFile(path, []byte(text), 0o600))
}

func (m *fakeHost) expect(files map[string]string) {
	m.t.Helper()
	for path, want := range files {
		if got, _ := os.ReadFile(filepath.Join(m.mount, path)); string(got) != want {
			m.t.Errorf("%s: got %q, want %q", path, got, want)
		}
	}
}

func (m *fakeHost) Mkdir(dir string) error { return os.MkdirAll(dir, 0o755) }

func (m *fakeHost) Write(file, value string) error {
	m.writes.Add(1)
	if err := m.refuse[filepath.Base(file)]; err != nil {
		return err
	}
	return os.WriteFile(file, []byte(value), 0o600)
}

func (m *fakeHost) Rmdir(dir string) error {
	alive := func(pid int) bool {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		return err == nil && !strings.Contains(string(stat), ") Z ")
	}
	if len(children(dir)) > 0 || slices.ContainsFunc(processes(dir), alive) {
		return unix.EBUSY
	}
	return os.RemoveAll(dir)
}

func (m *fakeHost) Start(unit string, _ []systemd.Property) error {
	m.units.Store(unit, true)
	return nil
}
func (m *fakeHost) Stop(unit string) error { m.units.Delete(unit); return nil }

func (m *fakeHost) Set(unit string, _ []systemd.Property) error {
	if _, ok := m.units.Load(unit); !ok {
		return fmt.Errorf("no unit %s", unit)
	}
	return nil
}

func (m *fakeHost) RootProperties() (map[string]any, error) {
	all := map[string]any{"MemoryMax": 0, "MemoryMin": 0, "CPUQuotaPeriodUSec": 0}
	delete(all, m.lacks)
	return all, nil
}

func TestAnOldSystemdIsRefusedOnlyIfItLacksWhatTheNodeUses(t *testing.T) {
	for _, c := range []struct {
		lacks, driver string
		v2            bool
		period        time.Duration
		refused       bool
	}{
		{"MemoryMin", "systemd", true, 0, true},
		{"MemoryMin", "systemd", false, 0, false},
		{"MemoryMin", "cgroupfs", true, 0, false},
		{"CPUQuotaPeriodUSec", "systemd", true, 0, false},
		{"CPUQuotaPeriodUSec", "systemd", false, time.Millisecond, true},
	} {
		m := newFakeHost(t, c.v2)
		m.lacks = c.lacks
		_, err := newTree(Options{Driver: c.driver, PerQOS: true, CPUCFSQuotaPeriod: c.period}, m.mount, m, m)
		if (err != nil) != c.refused || err != nil && !strings.Contains(err.Error(), c.lacks) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func burstable(t *testing.T, uid, cpu string) *v1.Pod {
	return podOf(t, uid, "containers: ["+uses("cpu: "+cpu, "cpu: "+cpu+", memory: 4096")+"]")
}

func TestTreeOnV1WithCgroupfs(t *testing.T) {
	m := newFakeHost(t, false)
	tree, pod := m.tree(Options{PodPIDsLimit: 50}), burstable(t, "a-b", "255m")
	must(t, tree.Ensure(pod))
	if got := tree.Parent(pod); got != "/kubepods/burstable/poda-b" {
		t.Errorf("parent %s", got)
	}
	m.expect(map[string]string{
		"cpu/kubepods/cpu.shares": "2048", "memory/kubepods/memory.limit_in_bytes": "1048576", "pids/kubepods/pids.max": "500",
		"cpu/kubepods/besteffort/cpu.shares": "2", "cpu/kubepods/burstable/cpu.shares": "261",
		"cpu/kubepods/burstable/poda-b/cpu.shares": "261", "cpu/kubepods/burstable/poda-b/cpu.cfs_quota_us": "25500",
		"memory/kubepods/burstable/poda-b/memory.limit_in_bytes": "4096", "pids/kubepods/burstable/poda-b/pids.max": "50",
	})
	m.put("memory/kubepods/burstable/poda-b/memory.usage_in_bytes", "123\n")
	if got, err := tree.MemoryUsage(pod); got != 123 || err != nil {
		t.Errorf("usage %d, %v", got, err)
	}
	before := m.writes.Load()
	must(t, tree.Ensure(pod))
	if m.writes.Load() != before {
		t.Error("an unchanged pod was written again")
	}
}

func TestTreeOnV2WithSystemdBelowARoot(t *testing.T) {
	const (
		top  = "/kubelet.slice/kubelet-kubepods.slice"
		tier = top + "/kubelet-kubepods-burstable.slice"
		unit = "kubelet-kubepods-burstable-poda_b.slice"
		dir  = tier + "/" + unit
	)
	for _, root := range []string{"/kubelet", "/kubelet.slice"} {
		m := newFakeHost(t, true)
		for _, file := range []string{"2MB.max", "2MB.rsvd.max", "1GB.max", "1GB.current"} {
			m.put(top+"/hugetlb."+file, "max")
		}
		tree := m.tree(Options{Driver: "systemd", Root: root})
		pod := podOf(t, "a-b", "containers: ["+uses("cpu: 255m, hugepages-2Mi: 2Mi", "cpu: 255m, memory: 4096")+"]")
		must(t, tree.Ensure(pod))
		m.expect(map[string]string{
			top + "/cpu.weight": "79", top + "/memory.max": "1048576", tier + "/cpu.weight": "10", tier + "/cgroup.subtree_control": "+hugetlb",
			dir + "/cpu.max": "26000 100000", dir + "/memory.max": "4096",
			dir + "/hugetlb.2MB.max": "2097152", dir + "/hugetlb.2MB.rsvd.max": "2097152", dir + "/hugetlb.1GB.max": "0",
		})
		uids, err := tree.Pods()
		if _, active := m.units.Load(unit); !active || err != nil || !slices.Equal(uids, []types.UID{"a-b"}) || tree.Parent(pod) != dir {
			t.Errorf("active %t, pods %v, %v, parent %s", active, uids, err, tree.Parent(pod))
		}
		must(t, tree.Remove("a-b"))
		if _, active := m.units.Load(unit); active {
			t.Error("the slice is still active")
		}
	}
}

func TestBurstableCgroupHasTheSharesOfItsPods(t *testing.T) {
	m := newFakeHost(t, false)
	tree := m.tree(Options{})
	var workers sync.WaitGroup
	for i := range 10 {
		pod := burstable(t, fmt.Sprint("p", i), "1")
		workers.Go(func() {
			if err := tree.Ensure(pod); err != nil {
				t.Error(err)
			}
		})
	}
	workers.Wait()
	m.expect(map[string]string{"cpu/kubepods/burstable/cpu.shares": "10240"})
	must(t, tree.Remove("p0"))
	must(t, tree.Ensure(burstable(t, "p1", "4")))
	m.expect(map[string]string{"cpu/kubepods/burstable/cpu.shares": "12288"})
}

func TestQuotaUnderAContainersIsLoweredLater(t *testing.T) {
	const dir = "cpu/kubepods/burstable/poda"
	m := newFakeHost(t, false)
	tree := m.tree(Options{})
	m.refuse = map[string]error{"cpu.cfs_quota_us": unix.EINVAL}
	if tree.Ensure(burstable(t, "a", "2")) == nil {
		t.Fatal("a pod with no containers went without its quota")
	}
	m.refuse = nil
	must(t, tree.Ensure(burstable(t, "a", "2")))
	m.put(dir+"/container/cgroup.procs", "")
	m.refuse = map[string]error{"cpu.cfs_quota_us": unix.EINVAL}
	if err := tree.Ensure(burstable(t, "a", "1")); !errors.Is(err, errInUse) {
		t.Fatalf("err = %v, want the refusal", err)
	}
	m.expect(map[string]string{dir + "/cpu.shares": "1024", dir + "/cpu.cfs_quota_us": "200000"})
	m.refuse = nil
	must(t, tree.Ensure(burstable(t, "a", "1")))
	m.expect(map[string]string{dir + "/cpu.cfs_quota_us": "100000"})
}

func TestRemoveKillsLeftoversAndClearsEveryHierarchy(t *testing.T) {
	m := newFakeHost(t, false)
	must(t, m.tree(Options{}).Ensure(burstable(t, "a", "1")))
	leftover := exec.CommandContext(t.Context(), "sleep", "600")
	must(t, leftover.Start())
	m.put("cpuset/kubepods/burstable/poda/container/cgroup.procs", strconv.Itoa(leftover.Process.Pid)+"\n")
	m.put("unified/kubepods/burstable/poda/container/cgroup.procs", "")
	m.put("systemd/kubepods/podother/cgroup.procs", "")

	restarted := m.tree(Options{})
	must(t, restarted.Remove("a"))
	must(t, restarted.Remove("a"))
	if uids, err := restarted.Pods(); err != nil || !slices.Equal(uids, []types.UID{"other"}) {
		t.Errorf("left: %v, %v", uids, err)
	}
	if err := leftover.Wait(); err == nil || !strings.Contains(err.Error(), "killed") {
		t.Errorf("the process ended with %v", err)
	}
}

func TestProcessesLeavesOutWhatMustNotBeKilled(t *testing.T) {
	m := newFakeHost(t, true)
	m.put("cgroup.procs", fmt.Sprintf("0\n1\n%d\n", os.Getpid()))
	if got := processes(m.mount); got != nil {
		t.Errorf("got %v", got)
	}
}

func TestBadInputIsRefused(t *testing.T) {
	m := newFakeHost(t, false)
	for want, o := range map[string]Options{"cgroupDriver": {Driver: "upstart"}, "cgroupRoot": {Root: "/a/../.."}, "no cpu controller": {PerQOS: true}} {
		if _, err := newTree(o, t.TempDir(), m, m); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	if m.tree(Options{}).Remove("x/..") == nil {
		t.Error("a UID with a slash was taken")
	}
}
