package upgrade

import (
	_ "embed"
	"fmt"
	"runtime"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

//go:embed testdata/objects.yaml
var objects string

// staticManifest takes a name and a namespace.
const staticManifest = `{apiVersion: v1, kind: Pod, metadata: {name: %s, namespace: %s}, spec: {containers: [{name: app, image: "` + lab.Pause + `"}]}}`

func manifestOf(name string) string { return "/etc/kubernetes/manifests/" + name + ".yaml" }

// podsBefore is what the release made of the pods.
type podsBefore struct {
	running  []*v1.Pod
	finished *v1.Pod
	// assigned is the CPUs and the user IDs of the pod "exclusive".
	assigned string
}

const showAssigned = "grep Cpus_allowed_list /proc/1/status; cat /proc/1/uid_map"

// seen is what a run of the pod "volumes" prints as it starts.
func seen(colour string, run int) string {
	return fmt.Sprintf("%[1]s %[1]s %[1]s hush volumes token volumes %[2]d %[2]d %[2]d", colour, run)
}

func (n node) staticPods() []string { return []string{"static-" + n.lab.Name, "broken-" + n.lab.Name} }

func (n node) startPods() {
	core := n.Client.CoreV1()
	_, err := core.Namespaces().Create(n.Ctx, &v1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: n.NS}}, metav1.CreateOptions{})
	n.Must(err)
	n.Eventually("the namespace's account", func() error {
		_, err := core.ServiceAccounts(n.NS).Get(n.Ctx, "default", metav1.GetOptions{})
		return err
	})
	cpu := "1"
	if runtime.NumCPU() < 2 { // an exclusive CPU needs a second one for the system
		cpu = "100m"
	}
	n.Must(n.Cluster.Apply(n.Ctx, strings.NewReplacer(
		"NODE_NAME", n.lab.Name, "EXTERNAL_IP", n.externalIP, "EXCLUSIVE_CPU", cpu, "REGISTRY_USER", registry.User, "REGISTRY_PASSWORD", registry.Password,
		"BUSYBOX_IMAGE", `"`+lab.Busybox+`"`, "PEER_IMAGE", `"`+labtest.PeerImage+`"`, "PRIVATE_IMAGE", lab.Private,
	).Replace(objects), "--namespace", n.NS))
	for _, name := range []string{"static", "broken"} {
		n.Must(n.lab.WriteFile(n.Ctx, manifestOf(name), fmt.Sprintf(staticManifest, name, n.NS), 0o644))
	}
	for _, name := range append(n.staticPods(), "volumes", "sidecar", "exclusive", "staying", "leaving") {
		n.running = append(n.running, n.Await(name, "is Ready", labtest.IsReady))
	}
	n.finished = n.AwaitEnd("finished", v1.PodSucceeded)
	n.awaitLog("volumes", v1.PodLogOptions{}, seen("blue", 1))
	n.assigned = n.exec("exclusive", showAssigned)
}

func (n node) exec(pod, script string) string {
	n.Helper()
	out, err := n.Exec(n.Get(pod), script)
	n.Must(err)
	return out
}

func (n node) awaitLog(pod string, options v1.PodLogOptions, want string) {
	n.Helper()
	n.Eventually("the log of pod "+pod, func() error {
		text, err := n.Pods.GetLogs(pod, &options).DoRaw(n.Ctx)
		return labtest.Want(strings.TrimSpace(string(text)) == want, "it is %q, want %q (error: %v)", text, want, err)
	})
}

func (n node) assertUndisturbed() {
	n.AssertUnbroken(&n.load, "after the upgrade")
	n.assertSameBackends()
	n.assertPodsAsBefore()
	n.awaitLog("volumes", v1.PodLogOptions{}, seen("blue", 1))
	n.awaitLog("finished", v1.PodLogOptions{}, "done")
	if now := n.exec("exclusive", showAssigned); now != n.assigned {
		n.Errorf("pod exclusive has\n%s\nin place of\n%s", now, n.assigned)
	}
	n.assertNothingSetAside()
}

// assertPodsAsBefore also asks the runtime, since a status may lag.
func (n node) assertPodsAsBefore() {
	n.Helper()
	for _, pod := range n.running {
		n.AssertUndisturbed(pod)
		n.Must(n.RunsOnly(n.lab, pod))
	}
	now := n.Get("finished")
	was, is := labtest.StatusOf(n.finished, "app"), labtest.StatusOf(now, "app")
	if now.Status.Phase != v1.PodSucceeded || is.String() != was.String() {
		n.Errorf("the finished pod is %s, and went from %s to %s", now.Status.Phase, &was, &is)
	}
	n.assertFinishedOnce()
}

func (n node) assertFinishedOnce() {
	n.Helper()
	if runs := n.On(n.lab, "cat /mnt/finished"); runs != "run" {
		n.Errorf("the finished pod left %q", runs)
	}
}

func (n node) changePods() {
	n.assertPodsAsBefore() // for the last time, long after the upgrade
	_, err := n.Client.CoreV1().ConfigMaps(n.NS).Patch(n.Ctx, "settings", types.MergePatchType, []byte(`{"data": {"key": "green"}}`), metav1.PatchOptions{})
	n.Must(err)
	n.Eventually("the edit to reach the volume", n.Prints(n.Get("volumes"), "cat /config/key", "green"))
	n.exec("volumes", "touch /scratch/exit")
	n.exec("sidecar", "touch /exit")

	n.Await("volumes", "runs again", labtest.Restarted("app", 1))
	n.awaitLog("volumes", v1.PodLogOptions{}, seen("green", 2))
	n.awaitLog("volumes", v1.PodLogOptions{Previous: true}, seen("blue", 1))
	after := n.Await("sidecar", "runs again", labtest.Restarted("app", 1))
	for _, name := range []string{"setup", "sidecar"} {
		if restarts := labtest.StatusOf(after, name).RestartCount; restarts != 0 {
			n.Errorf("container %s was restarted %d times with its neighbour", name, restarts)
		}
	}
}

// useImageWithoutSecret holds since the release kept no record of who pulled an image: any pod may use those that it left.
func (n node) useImageWithoutSecret() {
	unentitled := labtest.Shell("app", labtest.Idle)
	unentitled.Image, unentitled.ImagePullPolicy = lab.Private, v1.PullNever
	n.Start(labtest.NewPod("unentitled", n.lab, unentitled))
}

// deletePods leaves only the static pod whose manifest is broken.
func (n node) deletePods() {
	var gone []string
	for _, pod := range n.List() {
		if uid, static := pod.Annotations[v1.MirrorPodAnnotationKey]; !static {
			gone = append(gone, string(pod.UID))
			n.Delete(pod.Name, 5)
		} else if strings.HasPrefix(pod.Name, "static") {
			gone = append(gone, uid)
			n.On(n.lab, "rm "+manifestOf("static"))
		}
	}
	n.Eventually("the pods to go", func() error {
		left := n.List()
		return labtest.Want(len(left) == 1, "%d are left", len(left))
	})
	n.Eventually("all that they had on the node to go", func() error {
		things := n.On(n.lab, `findmnt -rno TARGET; find /sys/fs/cgroup -type d -name 'pod*' 2>/dev/null; ls /var/lib/kubelet/pods /var/log/pods
			ls -l /var/log/containers; cat /var/lib/kubelet/cpu_manager_state; echo; ctr -n k8s.io containers list -q | wc -l`)
		for _, uid := range gone {
			for _, thing := range labtest.Lines(things) {
				if strings.Contains(thing, uid) {
					return fmt.Errorf("it has %s", thing)
				}
			}
		}
		return labtest.Want(strings.HasSuffix(things, "\n2"), "the runtime has more than one sandbox and one container:\n%s", things)
	})
}
