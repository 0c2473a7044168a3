package stats

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/internal/gates"
	"keelson/internal/version"
)

func TestHugePagesAreNotAvailableMemory(t *testing.T) {
	w, release := newFixture(t, layouts()[0]), version.NewCurrent(version.Oldest)
	w.options.Gates = gates.Set{Current: release}
	expect := func(machine string, want uint64) {
		t.Helper()
		w.options.Node = func() *v1.Node {
			return &v1.Node{Status: v1.NodeStatus{Capacity: v1.ResourceList{
				"memory": resource.MustParse(machine), "hugepages-2Mi": resource.MustParse("1000"), "hugepages-1Gi": resource.MustParse("2000"),
			}}}
		}
		node, pods, err := w.Memory(t.Context())
		must(t, err)
		summary, err := w.Summary(t.Context(), true)
		must(t, err)
		if *node.AvailableBytes != want || *summary.Node.Memory.AvailableBytes != want || *pods.AvailableBytes != 4000 {
			t.Errorf("with %s on %s: got %d, %d and for pods %d; want %d", machine, release.Release(),
				*node.AvailableBytes, *summary.Node.Memory.AvailableBytes, *pods.AvailableBytes, want)
		}
	}
	// The root cgroup has a limit of 1024000 and a working set of 6000.
	expect("1024000", 1018000)
	release.Set(version.Newest)
	expect("1024000", 1015000)
	expect("8000", 0)
	expect("2000000", 1018000)
}
