package guards

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/criproxy"
	"keelson/test/harness/labtest"
)

// withSubPath describes a pod that mounts part of an emptyDir at /part, after setup has run in that volume.
func withSubPath(name, setup, subPath, script string) *v1.Pod {
	prepare, app := labtest.Shell("prepare", "cd /data && "+setup), labtest.Shell("app", script)
	prepare.VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data"}}
	app.VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data"}, {Name: "data", MountPath: "/part", SubPath: subPath}}
	pod := labtest.NewPod(name, node, app)
	pod.Spec.InitContainers, pod.Spec.Volumes, pod.Spec.RestartPolicy = []v1.Container{prepare}, []v1.Volume{{Name: "data"}}, v1.RestartPolicyNever
	return pod
}

func TestSubPathThatLeavesItsVolumeIsRefused(t *testing.T) {
	f := parallel(t)
	c := f.canary()
	const script = "cat /part /part/0.log; touch /part /part/new"
	up := strings.Repeat("../", 12)
	expanded := withSubPath("expanded", "true", "", script)
	expanded.Spec.Containers[0].Env = []v1.EnvVar{{Name: "PART", Value: up + c.dir[1:]}}
	expanded.Spec.Containers[0].VolumeMounts[1].SubPathExpr = "$(PART)"
	pods := []*v1.Pod{
		withSubPath("absolute", "ln -s "+c.dir+" link", "link", script),
		withSubPath("relative", "ln -s "+up+c.file[1:]+" link", "link", script),
		withSubPath("missing", "ln -s "+c.dir+" link", "link/to/be/made", script),
		expanded,
	}
	for _, pod := range pods {
		f.Create(pod)
	}
	for _, pod := range pods {
		f.awaitRefusal(pod.Name, "failed to prepare subPath")
	}
	c.assertUntouched()
}

func TestSubPathSwappedAfterItsCheckIsStillTheOneMounted(t *testing.T) {
	f := serial(t)
	c := f.canary()
	create := criproxy.Hold(f.ProxyRuntime(node), func(r *rt.CreateContainerRequest) bool { return r.GetConfig().GetMetadata().GetName() == "app" })
	defer create.Release()
	pod := f.Create(withSubPath("swapped", "mkdir part && echo own >part/0.log", "part", "cat /part/0.log; touch /part/new"))
	f.Eventually("the call to create the container", func() error { return labtest.Want(create.Calls() > 0, "it has not come") })
	f.On(node, fmt.Sprintf("cd /var/lib/kubelet/pods/%s/volumes/kubernetes.io~empty-dir/data && mv part checked && ln -s %s part", pod.UID, c.dir))
	create.Release()

	f.AwaitEnd(pod.Name, v1.PodSucceeded)
	if got := f.Logs(pod.Name, v1.PodLogOptions{}); got != "own\n" {
		t.Errorf("the container read %q, want its own file", got)
	}
	c.assertUntouched()
}

func (f *fixture) terminationMessage(pod string) string {
	f.Helper()
	return labtest.StatusOf(f.AwaitEnd(pod, v1.PodFailed), "app").State.Terminated.Message
}

func TestTerminationMessageIsTheEndOfThePodsOwnFile(t *testing.T) {
	f := parallel(t)
	c := f.canary()
	f.Create(f.once("huge", "dd if=/dev/null of=/dev/termination-log bs=1M seek=100000; (yes | head -c 9000; echo last words) >>/dev/termination-log; exit 1"))
	covered := withSubPath("covered", "touch message", "message", "ln -sf "+c.file+" /data/message; exit 1")
	covered.Spec.Containers[0].TerminationMessagePath = "/part"
	f.Create(covered)

	// A pod that mounts the node's folder of pods could make these swaps.
	swaps := map[string]string{"link": "ln -s " + c.file, "pipe": "mkfifo"}
	for name := range swaps {
		f.Create(f.once(name, onCue+"exit 1"))
	}
	for name, swap := range swaps {
		pod := f.Await(name, "is Ready", labtest.IsReady)
		f.On(node, fmt.Sprintf(`file=$(echo /var/lib/kubelet/pods/%s/containers/app/*) && rm "$file" && %s "$file"`, pod.UID, swap))
	}
	f.cue()

	if message := f.terminationMessage("huge"); len(message) != 4096 || !strings.HasSuffix(message, "last words\n") {
		t.Errorf("the message has %d bytes, want the file's last 4096: %q", len(message), message)
	}
	for _, name := range []string{"covered", "link", "pipe"} {
		c.assertNotIn("the message of pod "+name, f.terminationMessage(name))
	}
	c.assertUntouched()
}

// A log shipper's pod mounts /var/log, and so could make these links.
func TestLinkInPlaceOfALogIsNeitherShownNorRemovedThrough(t *testing.T) {
	f := parallel(t)
	c := f.canary()
	links := map[string]struct{ at, to string }{"file": {"/app/0.log", c.file}, "container": {"/app", c.dir}, "pod": {"", c.dir}}
	for name := range links {
		pod := f.once(name, onCue+"exit 1")
		pod.Spec.Containers[0].TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
		f.Create(pod)
	}
	folders := map[string]string{}
	for name, link := range links {
		folders[name] = fmt.Sprintf("%s_%s_%s", f.NS, name, f.Await(name, "is Ready", labtest.IsReady).UID)
		// The agent may put the log back between the two commands.
		f.On(node, fmt.Sprintf("for try in 1 2 3 4 5; do rm -r %[1]s && ln -sT %[2]s %[1]s && exit; done; exit 1", "/var/log/pods/"+folders[name]+link.at, link.to))
	}
	f.cue()
	for name, folder := range folders {
		c.assertNotIn("the message of pod "+name, f.terminationMessage(name))
		for path, answers := range map[string]bool{
			"containerLogs/" + f.NS + "/" + name + "/app": false, "logs/pods/" + folder + "/app/0.log": false, "why/pods/" + f.NS + "/" + name: true,
		} {
			body, err := f.proxied(path)
			c.assertNotIn(path, body)
			if (err == nil) != answers {
				t.Errorf("%s: got %q (error: %v), want an answer: %t", path, body, err, answers)
			}
		}
	}
	c.assertUntouched()
}
