package cgroup

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/cri/spec"
	"keelson/internal/gates"
	"keelson/internal/version"
)

func TestTieredReservationProtectsPodsAndTheirAncestors(t *testing.T) {
	m := newFakeHost(t, true)
	tiered := Options{MemoryQoS: spec.MemoryQoS{Tiered: true}}
	tree := m.tree(tiered)
	must(t, tree.Ensure(podOf(t, "g", "containers: ["+uses("cpu: 1, memory: 2000", "cpu: 1, memory: 2000")+"]")))
	for _, request := range []int{300, 500} { // the second is a resize
		must(t, tree.Ensure(podOf(t, "b", "containers: ["+uses(fmt.Sprint("memory: ", request), "")+"]")))
		low := fmt.Sprint(request)
		m.expect(map[string]string{
			"kubepods/memory.min": fmt.Sprint(2000 + request), "kubepods/podg/memory.min": "2000", "kubepods/podg/memory.low": "",
			"kubepods/memory.low": low, "kubepods/burstable/memory.low": low, "kubepods/burstable/podb/memory.low": low,
		})
	}
	if hard, soft := tree.ProtectedMemory(); hard != 2000 || soft != 500 {
		t.Errorf("protected are %d and %d bytes", hard, soft)
	}

	m.tree(tiered)
	m.expect(map[string]string{"kubepods/memory.min": "2500", "kubepods/burstable/memory.low": "500"})
	m.tree(Options{})
	m.expect(map[string]string{"kubepods/memory.min": "0", "kubepods/memory.low": "0", "kubepods/burstable/memory.low": "0"})
	must(t, tree.Remove("b"))
	m.expect(map[string]string{"kubepods/memory.min": "2000", "kubepods/memory.low": "0", "kubepods/burstable/memory.low": "0"})
}

func TestOnlyAPodWithResourcesOfItsOwnIsThrottledAsAWhole(t *testing.T) {
	const high = "kubepods/burstable/podp/memory.high"
	m, size := newFakeHost(t, true), uses("memory: 1Mi", "memory: 3Mi")
	throttled := Options{MemoryQoS: spec.MemoryQoS{ThrottlingFactor: 0.5}}
	must(t, m.tree(throttled).Ensure(podOf(t, "p", "containers: ["+size+"]")))
	m.expect(map[string]string{high: ""})
	must(t, m.tree(throttled).Ensure(podOf(t, "p", size+", containers: [{}]")))
	m.expect(map[string]string{high: "2097152"})
	must(t, m.tree(Options{}).Ensure(podOf(t, "p", size+", containers: [{}]")))
	m.expect(map[string]string{high: "max"})
}

func TestCgroupV1GetsNoMemoryQoS(t *testing.T) {
	m := newFakeHost(t, false)
	m.refuse = map[string]error{"memory.min": os.ErrNotExist, "memory.low": os.ErrNotExist, "memory.high": os.ErrNotExist}
	tree := m.tree(Options{MemoryQoS: spec.MemoryQoS{Tiered: true, ThrottlingFactor: 0.5}})
	must(t, tree.Ensure(podOf(t, "p", uses("memory: 1Mi", "memory: 3Mi")+", containers: [{}]")))
	must(t, tree.syncQOS())
	if hard, soft := tree.ProtectedMemory(); hard+soft != 0 {
		t.Errorf("protected are %d and %d bytes", hard, soft)
	}
}

func TestAReservedCgroupIsProtectedOnceTheReleaseHasMemoryQoS(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, release := newFakeHost(t, true), version.NewCurrent(version.Oldest)
		m.put("daemons/cgroup.procs", "")
		tree := m.tree(Options{
			MemoryQoS:    spec.MemoryQoS{Gates: gates.Set{Current: release}},
			Reservations: []Reservation{{"kubeReservedCgroup", "/daemons", v1.ResourceList{"memory": resource.MustParse("1Mi")}}},
		})
		go func() { _ = tree.Run(t.Context()) }()
		m.expect(map[string]string{"daemons/memory.min": ""})
		release.Set(version.Newest)
		synctest.Wait()
		m.expect(map[string]string{"daemons/memory.min": "1048576"})
	})
}

func TestSystemdIsToldOfMemoryQoS(t *testing.T) {
	var got []string
	for _, p := range properties(resourceConfig{memoryMin: unprotected, memoryLow: 5, memoryHigh: unlimited}, true) {
		got = append(got, fmt.Sprintf("%s=%d", p.Name, p.Value.Value()))
	}
	if want := "MemoryMin=0 MemoryLow=5 MemoryHigh=18446744073709551615"; strings.Join(got, " ") != want {
		t.Errorf("got %v, want %s", got, want)
	}
}
