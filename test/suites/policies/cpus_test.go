package policies

import (
	"slices"
	"strings"
	"syscall"
	"testing"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestAnExclusiveCPUIsKeptUntilItsPodGoes(t *testing.T) {
	f := begin(t)
	shared := f.Start(bestEffort("shared"))
	all := f.allowed(shared)
	pod := f.Start(guaranteed("pinned", "1"))
	own := f.exclusive(pod, shared)
	quotas := f.control("*/pod"+string(pod.UID)+"*", "cpu.cfs_quota_us", "cpu.max")
	if len(quotas) < 2 || slices.ContainsFunc(quotas, func(quota string) bool { return quota != "-1" && quota != "max" }) {
		t.Fatalf("the pod and its containers have the quotas %q, want none", quotas)
	}

	f.StopAgent(node, syscall.SIGKILL)
	f.Must(node.Start(f.Ctx, agent(lab.Keelson, "")))
	f.keeps(pod, own, shared, f.Start(bestEffort("after-the-kill")))

	runtime, disconnect := f.Runtime(node)
	defer disconnect()
	_, err := runtime.StopContainer(f.Ctx, &rt.StopContainerRequest{ContainerId: strings.TrimPrefix(labtest.StatusOf(pod, "app").ContainerID, "containerd://")})
	f.Must(err)
	f.keeps(f.Await(pod.Name, "has restarted", labtest.Restarted("app", 1)), own, shared)

	// On two CPUs the replacement can only have the one that is being given back.
	f.Delete(pod.Name, 1)
	f.AwaitGone(pod.Name)
	replacement := f.Start(guaranteed("replacement", "1"))
	f.keeps(replacement, own, shared)
	f.Delete(replacement.Name, 1)
	f.Eventually("the CPU to be shared again", func() error {
		now := f.allowed(shared)
		return labtest.Want(now.Equals(all), "pod %s may use CPUs %s, want %s", shared.Name, now, all)
	})
}

func TestStockTakesOverTheCheckpointsAndGivesThemBack(t *testing.T) {
	f := begin(t)
	f.On(node, "rm -f /var/lib/kubelet/*_state.rejected")
	pod := f.Start(guaranteed("pinned", "1"))
	own := f.exclusive(pod)

	// Stock does not start on a checkpoint that it dislikes.
	f.StopAgent(node, syscall.SIGTERM)
	f.Must(node.Start(f.Ctx, agent(lab.Stock, "")))
	stocks := f.Start(guaranteed("made-by-stock", "100m"))
	f.keeps(pod, own, stocks)

	f.StopAgent(node, syscall.SIGTERM)
	f.Must(node.Start(f.Ctx, agent(lab.Keelson, "")))
	f.keeps(pod, own, stocks, f.Start(bestEffort("after-stock")))
	f.Must(f.RunsOnly(node, stocks))
	if aside := f.On(node, "find /var/lib/kubelet -maxdepth 1 -name '*manager_state.rejected' -exec cat {} +"); aside != "" {
		t.Errorf("Keelson set stock's checkpoints aside: %s", aside)
	}
}

func TestDamagedCheckpointsAreRebuiltFromTheRuntime(t *testing.T) {
	f := begin(t)
	pod := f.Start(guaranteed("pinned", "1"))
	own := f.exclusive(pod)
	f.StopAgent(node, syscall.SIGKILL)
	f.On(node, "set -e; cd /var/lib/kubelet; rm -f *_state.rejected; truncate -s 30 cpu_manager_state; : >memory_manager_state")
	f.Must(node.Start(f.Ctx, agent(lab.Keelson, "")))
	f.keeps(pod, own, f.Start(bestEffort("shared")))
	f.Eventually("new checkpoints that name the pod, beside the damaged ones", func() error {
		_, err := node.Run(f.Ctx, "sh", "-exc", "for file in "+checkpoints+"; do test -e $file.rejected; grep -q "+string(pod.UID)+" $file; done")
		return err
	})
}
