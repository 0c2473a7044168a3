package node

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/labtest"
)

// From the threshold, the allocator needs eight seconds to reach the kernel's OOM killer.
func TestAFastAllocatorIsEvictedBeforeTheKernelKills(t *testing.T) {
	f := begin(t)
	steady := f.start(newPod("steady", "exec workload hold 64", guaranteed("600m", "128Mi")))[0]
	f.awaitOutput(steady, "holding")
	kills := f.number("/proc/vmstat", "oom_kill")
	pressed := func() bool {
		return slices.ContainsFunc(f.node().Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == v1.NodeMemoryPressure && c.Status == v1.ConditionTrue
		})
	}

	hog := f.Create(newPod("hog", "exec workload grow 128", bestEffort()))
	wasPressed := false
	f.Eventually("the allocator to end", func() error {
		hog, wasPressed = f.Get(hog.Name), wasPressed || pressed()
		return labtest.Want(ended(hog), "it is %s", hog.Status.Phase)
	})
	if now := f.number("/proc/vmstat", "oom_kill"); now != kills {
		t.Errorf("the kernel killed %d processes", now-kills)
	}
	if hog.Status.Reason != "Evicted" || !strings.Contains(hog.Status.Message, "memory") || !labtest.HasCondition(hog, v1.DisruptionTarget) {
		t.Fatalf("the allocator ended with %q, %q; want Evicted for memory, and DisruptionTarget", hog.Status.Reason, hog.Status.Message)
	}
	t.Log(hog.Status.Message)
	f.Eventually("MemoryPressure", func() error { return labtest.Want(wasPressed || pressed(), "the Node has not shown it") })
	f.Eventually("MemoryPressure to clear", func() error { return labtest.Want(!pressed(), "the Node still shows it") })
	f.AssertUndisturbed(steady)
}
