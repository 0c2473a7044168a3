package guards

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

// nested is a script that puts 16 MiB below so many times 15 folders with names of 255 letters.
// It builds from the bottom up, since a shell cannot work below 4,096 bytes of path.
func nested(times int) string {
	return fmt.Sprintf(`name=$(printf %%0255d 0); path=$name; for i in $(seq 13); do path=$path/$name; done
mkdir $name && exec 3>$name/file || exit 1
for i in $(seq %d); do mkdir -p new/$path && mv $name new/$path && mv new $name || exit 1; done
head -c 16777216 /dev/zero >&3; exec 3>&-; `, times)
}

// limited describes a pod that may use so much ephemeral storage, and has an emptyDir at /scratch.
func (f *fixture) limited(name, limit, script string) *v1.Pod {
	pod := f.once(name, script+"\n"+labtest.Idle)
	app := &pod.Spec.Containers[0]
	app.Resources.Limits = v1.ResourceList{v1.ResourceEphemeralStorage: resource.MustParse(limit)}
	app.VolumeMounts = append(app.VolumeMounts, v1.VolumeMount{Name: "scratch", MountPath: "/scratch"})
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "scratch"})
	return pod
}

func (f *fixture) awaitEviction(name string) {
	f.Helper()
	pod := f.Await(name, "has ended", func(p *v1.Pod) bool { return p.Status.Phase == v1.PodFailed || p.Status.Phase == v1.PodSucceeded })
	if pod.Status.Reason != "Evicted" || !strings.Contains(pod.Status.Message, "ephemeral local storage") {
		f.Errorf("pod %s ended with %q %q, want an eviction for its storage", name, pod.Status.Reason, pod.Status.Message)
	}
}

// awaitRemovalOfFirstRun waits until a container's first run has ended, and neither it nor its log is on the node.
func (f *fixture) awaitRemovalOfFirstRun(name, container string) {
	f.Helper()
	pod := f.Await(name, "has a run that has ended", func(p *v1.Pod) bool {
		return slices.ContainsFunc(slices.Concat(p.Status.InitContainerStatuses, p.Status.ContainerStatuses, p.Status.EphemeralContainerStatuses), func(c v1.ContainerStatus) bool {
			return c.Name == container && (c.State.Terminated != nil || c.RestartCount > 0)
		})
	})
	f.Eventually("the ended run of pod "+name+" to go", func() error {
		_, held := f.InRuntime(node, pod)
		for _, c := range held {
			if c.GetMetadata().GetName() == container && c.GetMetadata().GetAttempt() == 0 {
				return fmt.Errorf("the runtime has %s", c.GetId())
			}
		}
		left := f.On(node, fmt.Sprintf("ls /var/log/pods/*_%s/%s", pod.UID, container))
		return labtest.Want(!strings.Contains(left, "0.log"), "its logs are %s", left)
	})
}

// peakMiB returns the most memory that the agent has had resident.
func (f *fixture) peakMiB() (peak int) {
	f.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", node.PIDs()[0]))
	f.Must(err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &peak)
	f.Must(err)
	return peak >> 10
}

func TestDeeplyNestedFoldersAreCountedAndRemovedInLittleMemory(t *testing.T) {
	f := parallel(t)
	before := f.peakMiB()
	// On ext4 the 2,100 folders take 8.3 MiB themselves.
	pod := f.limited("deep", "12Mi", "cd /scratch; "+nested(140))
	pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(1000))}
	pod.Spec.Containers[0].Resources.Limits[v1.ResourceMemory] = resource.MustParse("64Mi")
	pod = f.Create(pod)
	// The tests beside this one account for some growth.
	defer func() {
		if after := f.peakMiB(); after > before+100 {
			t.Errorf("the agent's peak memory went from %d to %d MiB", before, after)
		}
	}()
	f.awaitEviction(pod.Name)
	f.Delete(pod.Name, 1)
	f.Eventually("the pod's folder to go", func() error {
		left := f.On(node, "ls /var/lib/kubelet/pods")
		return labtest.Want(!strings.Contains(left, string(pod.UID)), "it is still there")
	})
}

func TestEveryByteOnTheNodesDiskCountsTowardTheLimit(t *testing.T) {
	f := parallel(t)
	const limit, write = "5Mi", "head -c 8388608 /dev/zero"
	pods := map[string]*v1.Pod{}
	for name, script := range map[string]string{
		"termination-log":   write + " >/dev/termination-log",
		"hosts":             write + " >>/etc/hosts",
		"resolv-conf":       write + " >>/etc/resolv.conf",
		"deleted-in-layer":  "exec 3>/file; rm /file; " + write + " >&3",
		"deleted-in-volume": "exec 3>/scratch/file; rm /scratch/file; " + write + " >&3",
		"image-volume":      write + " >/data/file",
		"deep-in-layer":     nested(2),
		"hook":              "",
	} {
		pods[name] = f.limited(name, limit, script)
	}
	// Each run stays within the limit, since a check may come while it runs. Two together do not.
	const part = "head -c 3145728 /dev/zero"
	for _, name := range []string{"init-layer", "init-log"} {
		pods[name] = f.limited(name, limit, part+" >/file")
	}
	pods["debugged"] = f.limited("debugged", limit, "")
	pods["earlier-run"] = f.limited("earlier-run", limit, part+" >/file; [ -e /scratch/ran ] || { touch /scratch/ran; exit 1; }")
	_, err := cluster.PushImage("with-volume:1", registry.Config{Volumes: map[string]struct{}{"/data": {}}})
	f.Must(err)
	pods["image-volume"].Spec.Containers[0].Image = "registry.lab/with-volume:1"
	pods["earlier-run"].Spec.RestartPolicy = v1.RestartPolicyOnFailure
	pods["init-layer"].Spec.InitContainers = []v1.Container{labtest.Shell("init", part+" >/file")}
	pods["init-log"].Spec.InitContainers = []v1.Container{labtest.Shell("init", part)}
	pods["hook"].Spec.Containers[0].Lifecycle = &v1.Lifecycle{PostStart: &v1.LifecycleHandler{
		Exec: &v1.ExecAction{Command: []string{"sh", "-c", write + " >/file; sleep 3600"}},
	}}
	// Neither a hostPath volume nor memory is ephemeral storage, and a file counts once however often it is open.
	within := f.Start(f.limited("within", limit, fmt.Sprintf(`exec 3>/shared/file 4>/dev/shm/file 5>/scratch/file 6>&5 7>&5
rm /shared/file /dev/shm/file /scratch/file; %[1]s >&3; %[1]s >&4; head -c 3145728 /dev/zero >&5`, write)))
	for _, pod := range pods {
		f.Create(pod)
	}
	debugged := f.Await("debugged", "is Ready", labtest.IsReady)
	debugged.ResourceVersion = ""
	debugged.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon(labtest.Shell("debug", part+" >/file"))}}
	_, err = f.Pods.UpdateEphemeralContainers(f.Ctx, debugged.Name, debugged, metav1.UpdateOptions{})
	f.Must(err)

	debugged = f.Await("debugged", "has been debugged", func(p *v1.Pod) bool {
		return len(p.Status.EphemeralContainerStatuses) > 0 && p.Status.EphemeralContainerStatuses[0].State.Terminated != nil
	})
	_, err = f.Exec(debugged, part+" >/file")
	f.Must(err)

	// A pod cannot free what its ended containers hold, so those go in its place.
	for name, container := range map[string]string{"earlier-run": pods["earlier-run"].Spec.Containers[0].Name, "init-layer": "init", "init-log": "init", "debugged": "debug"} {
		f.awaitRemovalOfFirstRun(name, container)
		delete(pods, name)
	}
	f.Eventually("the evictions", func() error {
		var spared []string
		for _, pod := range f.List() {
			if pods[pod.Name] != nil && pod.Status.Phase != v1.PodFailed {
				spared = append(spared, pod.Name)
			}
		}
		return labtest.Want(len(spared) == 0, "%s still run", spared)
	})
	for name := range pods {
		f.awaitEviction(name)
	}
	f.AssertUndisturbed(within)
	for name, restarts := range map[string]int32{"earlier-run": 1, "init-layer": 0, "init-log": 0, "debugged": 0} {
		pod := f.Get(name)
		if !labtest.IsReady(pod) || pod.Status.ContainerStatuses[0].RestartCount != restarts {
			t.Errorf("pod %s should run on after %d restarts: %+v", name, restarts, pod.Status)
		}
		if end := pod.Status.ContainerStatuses[0].LastTerminationState.Terminated; restarts > 0 && (end == nil || end.ExitCode != 1) {
			t.Errorf("pod %s has lost the end of its first run: %+v", name, end)
		}
		for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.EphemeralContainerStatuses) {
			if end := c.State.Terminated; c.RestartCount != 0 || end == nil || end.ExitCode != 0 {
				t.Errorf("container %s of pod %s should have run once, and well: %+v", c.Name, name, c)
			}
		}
	}
}
