package node

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/labtest"
)

const (
	// waitTimeout is long because the processor is emulated.
	waitTimeout = 3 * time.Minute
	mebibyte    = 1 << 20
	kubepods    = "/sys/fs/cgroup/kubepods.slice"
)

// A fixture is one test's namespace, and its way into the machine.
type fixture struct {
	*labtest.Fixture
	// keelson is the run of Keelson's unit that must last to the end of the test. A test that ends it clears this.
	keelson string
}

func begin(t *testing.T) *fixture {
	t.Helper()
	explained := false
	explain := func() {
		if t.Failed() && !explained {
			explained = true
			t.Log(explainMachine())
		}
	}
	t.Cleanup(explain) // for a failure while the pods are removed
	f := &fixture{Fixture: labtest.Begin(t, cluster)}
	f.WaitTimeout = waitTimeout
	f.Must(errors.Join(vm.Start(f.Ctx), vm.WaitReady(f.Ctx))) // whatever the test before left behind
	f.keelson = f.unit("InvocationID")
	f.Cleanup(func() {
		defer explain()
		// Pods outlive a crash, so nothing else would show one.
		if f.keelson != "" && f.unit("InvocationID") != f.keelson {
			t.Error("Keelson was restarted during the test")
		}
	})
	return f
}

// shell runs a script in the machine, and returns what it prints.
func (f *fixture) shell(script string, args ...string) string {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.Ctx, waitTimeout)
	defer cancel()
	out, err := vm.Shell(ctx, script, args...)
	f.Must(err)
	return out
}

// unit returns a property of Keelson's unit.
func (f *fixture) unit(property string) string {
	f.Helper()
	return f.shell(`systemctl show --value --property="$1" keelson`, property)
}

// eventually is Eventually at a pace that leaves the machine some time for other work.
func (f *fixture) eventually(what string, check func() error) {
	f.Helper()
	f.Eventually(what, func() error {
		err := check()
		if err != nil {
			time.Sleep(time.Second)
		}
		return err
	})
}

func (f *fixture) read(path string) string {
	f.Helper()
	text, err := vm.ReadFile(f.Ctx, path)
	f.Must(err)
	return strings.TrimSpace(text)
}

// number reads a file that is one number, or with a key, the number after that in the file.
func (f *fixture) number(path, key string) int64 {
	f.Helper()
	text := f.read(path)
	words := strings.Fields(strings.ReplaceAll(text, "=", " "))
	for i, word := range words {
		if key == "" || i > 0 && words[i-1] == key {
			n, err := strconv.ParseInt(word, 10, 64)
			f.Must(err)
			return n
		}
	}
	f.Fatalf("%s has no number for %q: %q", path, key, text)
	return 0
}

func (f *fixture) node() *v1.Node {
	f.Helper()
	node, err := f.Client.CoreV1().Nodes().Get(f.Ctx, vm.Name, metav1.GetOptions{})
	f.Must(err)
	return node
}

// start creates pods, and returns them once they are Ready.
func (f *fixture) start(pods ...*v1.Pod) []*v1.Pod {
	f.Helper()
	for _, pod := range pods {
		f.Create(pod)
	}
	var ready []*v1.Pod
	for _, pod := range pods {
		pod = f.Await(pod.Name, "is Ready", func(p *v1.Pod) bool { return labtest.IsReady(p) || ended(p) })
		if ended(pod) {
			f.Fatalf("pod %s has ended: %s %s", pod.Name, pod.Status.Reason, pod.Status.Message)
		}
		ready = append(ready, pod)
	}
	return ready
}

// awaitOutput waits until a pod's container app has printed a text.
func (f *fixture) awaitOutput(pod *v1.Pod, text string) {
	f.Helper()
	f.eventually(fmt.Sprintf("pod %s to print %q", pod.Name, text), func() error {
		log := f.Logs(pod.Name, v1.PodLogOptions{Container: "app"})
		if !strings.Contains(log, text) && ended(f.Get(pod.Name)) {
			f.Fatalf("pod %s has ended after printing %q, want %q", pod.Name, log, text)
		}
		return labtest.Want(strings.Contains(log, text), "it has printed %q", log)
	})
}

func ended(pod *v1.Pod) bool {
	return pod.Status.Phase == v1.PodFailed || pod.Status.Phase == v1.PodSucceeded
}

// newPod describes a pod on the machine, whose container app runs a script once.
func newPod(name, script string, resources v1.ResourceRequirements) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: v1.PodSpec{
			NodeName: vm.Name, RestartPolicy: v1.RestartPolicyNever, TerminationGracePeriodSeconds: new(int64(60)),
			Containers: []v1.Container{{Name: "app", Image: image, Command: []string{"sh", "-c", script}, Resources: resources}},
		},
	}
}

func mount(pod *v1.Pod, path string, source v1.VolumeSource) *v1.Pod {
	pod.Spec.Volumes = []v1.Volume{{Name: "data", VolumeSource: source}}
	pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: path}}
	return pod
}

func amounts(cpu, memory string) v1.ResourceList {
	return v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse(memory)}
}

func bestEffort() v1.ResourceRequirements { return v1.ResourceRequirements{} }

func burstable(requests, limits v1.ResourceList) v1.ResourceRequirements {
	return v1.ResourceRequirements{Requests: requests, Limits: limits}
}

func guaranteed(cpu, memory string) v1.ResourceRequirements {
	return v1.ResourceRequirements{Requests: amounts(cpu, memory), Limits: amounts(cpu, memory)}
}

// slice returns the folder of a pod's cgroup, by the name that stock gives it.
func slice(pod *v1.Pod) string {
	uid := strings.ReplaceAll(string(pod.UID), "-", "_")
	if pod.Status.QOSClass == v1.PodQOSGuaranteed {
		return kubepods + "/kubepods-pod" + uid + ".slice"
	}
	tier := "kubepods-" + strings.ToLower(string(pod.Status.QOSClass))
	return kubepods + "/" + tier + ".slice/" + tier + "-pod" + uid + ".slice"
}

// scope returns the folder of the cgroup of a pod's container app.
func scope(pod *v1.Pod) string {
	return slice(pod) + "/cri-containerd-" + strings.TrimPrefix(labtest.StatusOf(pod, "app").ContainerID, "containerd://") + ".scope"
}

// process returns the folder in /proc of a process of a pod's container app.
func (f *fixture) process(pod *v1.Pod) string {
	f.Helper()
	return fmt.Sprint("/proc/", f.number(scope(pod)+"/cgroup.procs", ""))
}
