package policies

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// sharing returns a pod whose container inherits a memory limit, and has a policy for its change.
func sharing(name string, policy v1.ResourceResizeRestartPolicy) *v1.Pod {
	pod := bestEffort(name)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.Resources = &v1.ResourceRequirements{Limits: v1.ResourceList{"memory": resource.MustParse("64Mi")}}
	pod.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: "memory", RestartPolicy: policy}}
	return pod
}

func (f *fixture) resizesPodLevel() bool {
	return labtest.Minor(f.T, f.Cluster) >= 36
}

func (f *fixture) askForMemory(pod *v1.Pod, amount string) {
	f.Helper()
	patch := fmt.Appendf(nil, `{"spec":{"resources":{"requests":{"memory":%[1]q},"limits":{"memory":%[1]q}}}}`, amount)
	_, err := f.Pods.Patch(f.Ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "resize")
	f.Must(err)
}

// awaitMemory waits until a pod is Ready with no resize in progress, and it and its container have a limit.
func (f *fixture) awaitMemory(pod *v1.Pod, mebibytes int64) *v1.Pod {
	f.Helper()
	f.Eventually("the limits of pod "+pod.Name, func() error { return f.hasMemory(pod, mebibytes) })
	return f.Await(pod.Name, "has finished its resize", func(p *v1.Pod) bool {
		return p.Status.ObservedGeneration == p.Generation && labtest.IsReady(p) && !labtest.HasCondition(p, v1.PodResizeInProgress)
	})
}

func (f *fixture) hasMemory(pod *v1.Pod, mebibytes int64) error {
	limits := f.control("*/pod"+string(pod.UID)+"*", "memory.limit_in_bytes", "memory.max")
	others := slices.DeleteFunc(slices.Clone(limits), func(limit string) bool { return limit == fmt.Sprint(mebibytes<<20) })
	// The sandbox's own cgroup has no limit.
	return labtest.Want(len(limits) == 3 && len(others) == 1, "its cgroups have the limits %v, want two of %dMi", limits, mebibytes)
}

func TestResourcesAtPodLevelGoToStockAndBack(t *testing.T) {
	f := begin(t)
	pod, size := f.Start(sharing("shares", v1.RestartContainer)), int64(64)
	resize := func() {
		if f.resizesPodLevel() {
			size += 16
			restarts := labtest.StatusOf(pod, "app").RestartCount
			f.askForMemory(pod, fmt.Sprint(size, "Mi"))
			f.Await(pod.Name, "has restarted", labtest.Restarted("app", restarts+1))
		}
		pod = f.awaitMemory(pod, size)
	}
	for _, kind := range []lab.Kind{lab.Stock, lab.Keelson} {
		resize()
		f.StopAgent(node, syscall.SIGTERM)
		f.Must(node.Start(f.Ctx, agent(kind, "")))
		f.Start(bestEffort(fmt.Sprint("after-", kind)))
		f.awaitMemory(pod, size)
		f.Must(f.RunsOnly(node, pod))
	}
}

func TestALimitBelowThePodsUsageIsNotSetAfterARestart(t *testing.T) {
	f := begin(t)
	if !f.resizesPodLevel() {
		t.Skip("resources at pod level can be resized from Kubernetes 1.36 on")
	}
	pod := f.Start(sharing("shares", v1.NotRequired))
	f.askForMemory(pod, "8Ki")
	f.AwaitEvent(pod.Name, "ResizeError", "below current usage")
	f.StopAgent(node, syscall.SIGKILL)
	f.Must(node.Start(f.Ctx, agent(lab.Keelson, "")))
	f.Start(bestEffort("after-the-kill"))
	f.Await(pod.Name, "shows the error", func(p *v1.Pod) bool {
		return p.Status.Resources.Limits.Memory().String() == "64Mi" && slices.ContainsFunc(p.Status.Conditions, func(c v1.PodCondition) bool {
			return c.Type == v1.PodResizeInProgress && strings.Contains(c.Message, "below current usage")
		})
	})
	f.Must(f.hasMemory(pod, 64))
	f.askForMemory(pod, "48Mi")
	f.awaitMemory(pod, 48)
	f.Must(f.RunsOnly(node, pod))
}
