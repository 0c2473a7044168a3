package node

import (
	"testing"
	"testing/fstest"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/config"
)

func TestDevicesThatOnlyTheKubeletCouldHandOutAreNotAllocatable(t *testing.T) {
	const gpu, dongle = "example.com/gpu", "example.com/dongle"
	for checkpoint, want := range map[string]int64{
		`{"Data":{"PodDeviceEntries":null,"RegisteredDevices":{"example.com/gpu":["a","b"],"example.com/gone":[]}},"Checksum":1}`: 0,

		`{"Data":{"PodDeviceEntries":null,"RegisteredDevices":{}},"Checksum":1}`: 2,

		`{"Data":`: 2,
	} {
		h := new(world).host()
		h.files.(fstest.MapFS)["var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"] = &fstest.MapFile{Data: []byte(checkpoint)}
		m, err := h.readMachine("/")
		if err != nil {
			t.Fatal(err)
		}
		before := &v1.Node{Status: v1.NodeStatus{Capacity: v1.ResourceList{gpu: count(2), dongle: count(3)}}}
		got := settings{cfg: config.Default(), reserved: v1.ResourceList{}}.describe(before, facts{machine: m}, time.Now()).Status.Allocatable
		gpus, listed := got[gpu]
		if dongles := got[dongle]; !listed || gpus.Value() != want || dongles.Value() != 3 {
			t.Errorf("with %s: got %v, want %d GPUs and 3 dongles", checkpoint, got, want)
		}
		if _, listed := got["example.com/gone"]; listed {
			t.Errorf("with %s: a resource that the Node lacks was added", checkpoint)
		}
	}
}
