package cgroup

import (
	"io/fs"
	"os"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func TestReservationsLimitTheDaemonsCgroup(t *testing.T) {
	m := newFakeHost(t, true)
	m.put("system.slice/cgroup.procs", "")
	m.units.Store("system.slice", true)
	r := Reservation{"systemReservedCgroup", "/system.slice", v1.ResourceList{"cpu": resource.MustParse("1"), "memory": resource.MustParse("1Mi"), ResourcePIDs: resource.MustParse("9")}}
	tree := m.tree(Options{Driver: "systemd", Reservations: []Reservation{r}})
	m.expect(map[string]string{"system.slice/cpu.weight": "39", "system.slice/memory.max": "1048576", "system.slice/pids.max": "9"})

	m.refuse = map[string]error{"cpu.weight": fs.ErrNotExist}
	for path, want := range map[string]string{"/system.slice": "systemReservedCgroup: the cgroup must exist", "/": "below the root"} {
		r.Cgroup = path
		if err := tree.enforceReservation(r); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestQOSReservedKeepsMemoryFromLowerClasses(t *testing.T) {
	const upper, lower = "memory/kubepods/burstable/memory.limit_in_bytes", "memory/kubepods/besteffort/memory.limit_in_bytes"
	m := newFakeHost(t, false)
	tree := m.tree(Options{QOSReservedPercent: new(int64(50))})
	must(t, tree.Ensure(podOf(t, "a", "containers: ["+uses("cpu: 1, memory: 2000", "cpu: 1, memory: 2000")+"]")))
	must(t, tree.Ensure(podOf(t, "b", "containers: ["+uses("memory: 200", "")+"]")))
	m.expect(map[string]string{upper: "1047576", lower: "1047476"})
	must(t, tree.Remove("a"))
	m.expect(map[string]string{upper: "1048576", lower: "1048476"})
	m.tree(Options{})
	m.expect(map[string]string{upper: "-1", lower: "-1"})
}

func TestAPodWithExclusiveCPUsHasNoQuota(t *testing.T) {
	m := newFakeHost(t, false)
	must(t, m.tree(Options{SkipCPUQuota: func(*v1.Pod) bool { return true }}).Ensure(burstable(t, "a", "1")))
	m.expect(map[string]string{"cpu/kubepods/burstable/poda/cpu.cfs_quota_us": "-1"})
}

func TestJoinLeavesSystemdsHierarchyAndThePodsAlone(t *testing.T) {
	m := newFakeHost(t, false)
	tree := m.tree(Options{})
	must(t, tree.Join("/agent"))
	m.expect(map[string]string{"memory/agent/cgroup.procs": strconv.Itoa(os.Getpid()), "systemd/agent/cgroup.procs": ""})
	if tree.Join("/kubepods/agent") == nil {
		t.Error("joined the pods")
	}
}
