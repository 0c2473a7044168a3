package cluster

import (
	"fmt"
	"slices"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/labtest"
)

// traces returns what a node holds for a pod, by kind. Kinds of which it has nothing are empty.
func (b sharedDir) traces(pod *v1.Pod) map[string]string {
	b.f.Helper()
	found := map[string]string{}
	for kind, script := range map[string]string{
		"mounts":     fmt.Sprintf("grep %s /proc/self/mountinfo", pod.UID),
		"cgroups":    fmt.Sprintf("find /sys/fs/cgroup -name 'pod%s' -prune", pod.UID),
		"folder":     fmt.Sprintf("ls -d /var/lib/kubelet/pods/%s", pod.UID),
		"log folder": fmt.Sprintf("ls /var/log/pods | grep %s", pod.UID),
		"log links":  fmt.Sprintf("ls /var/log/containers | grep ^%s_%s_", pod.Name, pod.Namespace),
	} {
		found[kind] = b.f.On(b.node, script+" 2>/dev/null; true")
	}
	sandboxes, containers := b.f.InRuntime(b.node, pod)
	found["sandboxes"], found["containers"] = "", ""
	for _, s := range sandboxes {
		found["sandboxes"] += s.GetId() + " "
	}
	for _, c := range containers {
		found["containers"] += c.GetId() + " "
	}
	return found
}

// startPodWithTraces starts a pod that leaves traces of every kind, one of them a mount of the shared folder.
func (b sharedDir) startPodWithTraces() *v1.Pod {
	b.f.Helper()
	app := labtest.Shell("app", "set -e; echo precious >/data/file; touch /memory/file; "+note("written")+labtest.Idle)
	app.VolumeMounts = []v1.VolumeMount{{Name: "memory", MountPath: "/memory"}, {Name: "board", MountPath: "/data", SubPath: "data"}}
	pod := b.pod("litter", app)
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{
		Name: "memory", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}},
	})
	pod = b.f.Start(pod)
	b.awaitNotes("written")
	b.f.Eventually("the pod to leave traces", func() error {
		for kind, found := range b.traces(pod) {
			if found == "" {
				return fmt.Errorf("it has no %s", kind)
			}
		}
		return nil
	})
	return pod
}

func (b sharedDir) awaitNoTraces(pod *v1.Pod) {
	b.f.Helper()
	b.f.Eventually("the pod's traces to go", func() error {
		for kind, found := range b.traces(pod) {
			if found != "" {
				return fmt.Errorf("left behind: %s: %s", kind, found)
			}
		}
		return nil
	})
	if got := b.read("data/file"); !slices.Equal(got, []string{"precious"}) {
		b.f.Errorf("the file behind the pod's mount now holds %q", got)
	}
}

func TestDeletedPodLeavesNothing(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	pod := b.startPodWithTraces()

	f.Delete(pod.Name, 30)
	f.AwaitGone(pod.Name)
	b.awaitNoTraces(pod)
}

func TestPodDeletedWhileTheAgentIsDownLeavesNothing(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	pod := b.startPodWithTraces()

	f.StopAgent(node2, syscall.SIGKILL)
	f.Delete(pod.Name, 0)
	f.StartAgent(node2)
	b.awaitNoTraces(pod)
}

func TestSecondDeletionShortensTheGracePeriod(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node2)
	pod := f.Start(b.pod("stubborn", labtest.Shell("app", "trap '"+note("signalled")+"' TERM; "+note("up")+"while :; do sleep 3600 & wait; done")))
	b.awaitNotes("up")

	f.Delete(pod.Name, 3600)
	b.awaitNotes("signalled")
	f.Must(f.RunsOnly(node2, pod))
	f.Delete(pod.Name, 1)
	f.AwaitGone(pod.Name)
}

func TestActiveDeadlineFailsARunningPod(t *testing.T) {
	f := parallel(t)
	pod := f.Start(labtest.NewPod("late", node2, labtest.Shell("app", labtest.Idle)))

	// Set only now, since a slow start could use the deadline up.
	f.patchPod(pod.Name, `{"spec":{"activeDeadlineSeconds":2}}`)
	pod = f.AwaitEnd(pod.Name, v1.PodFailed)
	if pod.Status.Reason != "DeadlineExceeded" {
		t.Errorf("the reason is %q, want DeadlineExceeded", pod.Status.Reason)
	}
	if state := labtest.StatusOf(pod, "app").State; state.Terminated == nil {
		t.Errorf("the pod is Failed while its container is %v", state)
	}
}

func (f *fixture) patchPod(name, patch string) {
	f.Helper()
	_, err := f.Pods.Patch(f.Ctx, name, "application/merge-patch+json", []byte(patch), metav1.PatchOptions{})
	f.Must(err)
}
