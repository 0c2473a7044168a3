package cluster

import (
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/criproxy"
	"keelson/test/harness/labtest"
)

func TestRunningPodGetsItsHostsFileAndLogLinkBack(t *testing.T) {
	f := parallel(t)
	pod := f.Start(labtest.NewPod("tidied", node1, labtest.Shell("app", labtest.Idle)))
	files := fmt.Sprintf("/var/lib/kubelet/pods/%s/etc-hosts /var/log/containers/%s_%s_app-*.log", pod.UID, pod.Name, f.NS)
	f.On(node1, "rm "+files)
	f.Eventually("the files to be back", func() error {
		_, err := node1.Run(f.Ctx, "sh", "-c", "ls -L "+files)
		return err
	})
	f.AssertUndisturbed(pod)
}

func TestRemovedPodCgroupIsMadeAgainWithItsLimits(t *testing.T) {
	f := serial(t)
	app := labtest.Shell("app", labtest.Idle)
	app.Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("64Mi")}
	proxy := f.ProxyRuntime(node2)
	pod := f.Start(labtest.NewPod("limited", node2, app))
	cgroups := fmt.Sprintf("$(find /sys/fs/cgroup -type d -name pod%s)", pod.UID)

	stopping := criproxy.DelayReply[*rt.StopPodSandboxRequest](proxy, nil)
	f.Signal(node2, "KILL", f.SandboxPID(node2, pod))
	f.awaitClosed("the old sandbox to be stopped", stopping.Reached())
	f.Eventually("the empty cgroup to be removed", func() error {
		_, err := node2.Run(f.Ctx, "sh", "-c", "find "+cgroups+" -depth -type d -exec rmdir {} +")
		return err
	})
	stopping.Release()

	f.Await(pod.Name, "runs again", labtest.Restarted("app", 1))
	limit := f.On(node2, "for dir in "+cgroups+"; do cat $dir/memory.limit_in_bytes $dir/memory.max 2>/dev/null; done; true")
	if limit != fmt.Sprint(64<<20) {
		t.Errorf("the pod's memory limit is %q, want 64 MiB", limit)
	}
}
