package takeover

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"keelson/test/harness/csi/rig"
	"keelson/test/harness/labtest"
)

const (
	podCount   = 30
	deviceName = "example.com/resource"
	manifest   = "/etc/kubernetes/manifests/static.yaml"
)

func idle(name string) *v1.Pod {
	return labtest.NewPod(name, node, labtest.Shell("app", labtest.Idle))
}

func mounting(name string, source v1.VolumeSource, mount v1.VolumeMount) *v1.Pod {
	pod := idle(name)
	mount.Name = "data"
	pod.Spec.Volumes, pod.Spec.Containers[0].VolumeMounts = []v1.Volume{{Name: "data", VolumeSource: source}}, []v1.VolumeMount{mount}
	return pod
}

func resizable(name string, policy v1.ResourceResizeRestartPolicy) *v1.Pod {
	pod := idle(name)
	pod.Spec.Containers[0].Resources.Requests = v1.ResourceList{"cpu": resource.MustParse("20m")}
	pod.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: "cpu", RestartPolicy: policy}}
	return pod
}

// variedPods returns one pod of each kind, and then more of the kinds that need nothing scarce.
func variedPods(claim v1.VolumeSource, count int) []*v1.Pod {
	exclusive, device, userns := idle("exclusive"), idle("device"), idle("userns")
	exclusive.Spec.Containers[0].Resources.Limits = v1.ResourceList{"cpu": resource.MustParse("1"), "memory": resource.MustParse("64Mi")}
	device.Spec.Containers[0].Resources.Limits = v1.ResourceList{deviceName: resource.MustParse("1")}
	userns.Spec.HostUsers = new(false)
	userns.Spec.AutomountServiceAccountToken = new(false) // older kernels cannot map the IDs of a tmpfs
	probed := idle("probed")
	probed.Spec.Containers[0].ReadinessProbe = labtest.ExecProbe("true")
	probed.Spec.Containers[0].ReadinessProbe.PeriodSeconds = 5
	pods := []*v1.Pod{
		exclusive, device, userns, probed, mounting("csi", claim, v1.VolumeMount{MountPath: "/data"}),
		resizable("resized", v1.RestartContainer), resizable("in-place", v1.NotRequired), resizable("deferred", v1.RestartContainer),
	}
	for i := 0; len(pods) < count; i++ {
		name := func(kind string) string { return fmt.Sprint(kind, "-", i/4) }
		switch i % 4 {
		case 0:
			pod, sidecar := idle(name("sidecar")), labtest.Shell("sidecar", labtest.Idle)
			sidecar.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
			pod.Spec.InitContainers = []v1.Container{labtest.Shell("setup", "true"), sidecar}
			pods = append(pods, pod)
		case 1:
			source := v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "kube-root-ca.crt"}}}
			pods = append(pods, mounting(name("subpath"), source, v1.VolumeMount{MountPath: "/ca.crt", SubPath: "ca.crt"}))
		case 2:
			token := v1.VolumeProjection{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Audience: "vault", Path: "token"}}
			pods = append(pods, mounting(name("token"), v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{token}}}, v1.VolumeMount{MountPath: "/data"}))
		case 3:
			pods = append(pods, mounting(name("memory"), v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}, v1.VolumeMount{MountPath: "/data"}))
		}
	}
	return pods
}

// startPods fills the node, under stock.
func (f fixture) startPods() {
	f.Helper()
	f.Eventually("the kubelet to take device plugins", func() error {
		conn, err := net.Dial("unix", node.Path("/var/lib/kubelet/device-plugins/kubelet.sock"))
		if err != nil {
			return err
		}
		return conn.Close()
	})
	if _, running := node.PID("device-plugin"); !running {
		f.Must(node.StartDaemon(f.Ctx, "device-plugin", devicePlugin))
	}
	f.Eventually("the node to have devices", func() error {
		devices := f.allocatable(deviceName)
		return labtest.Want(devices.Value() > 0, "it has none")
	})
	volume := rig.Volume{Namespace: f.NS, Claim: "data"}
	f.Must(storage.Provision(f.Ctx, volume))

	static := idle("static")
	static.APIVersion, static.Kind, static.Namespace, static.Spec.NodeName = "v1", "Pod", f.NS, ""
	text, err := yaml.Marshal(static)
	f.Must(err)
	f.Cleanup(func() { f.On(node, "rm -f "+manifest) })
	f.Must(node.WriteFile(f.Ctx, manifest, string(text), 0o644))
	names := []string{"static-" + node.Name}
	for _, pod := range variedPods(volume.Source().VolumeSource, podCount-1) {
		names = append(names, f.Create(pod).Name)
	}
	for _, name := range names {
		f.Await(name, "is Ready", labtest.IsReady)
	}
	f.resize("resized", 40, 1)
	for _, name := range []string{"csi", "memory-0"} {
		_, err = f.Exec(f.Get(name), "echo kept >/data/file")
		f.Must(err)
	}
}

func (f fixture) allocatable(name v1.ResourceName) resource.Quantity {
	f.Helper()
	object, err := f.Client.CoreV1().Nodes().Get(f.Ctx, node.Name, metav1.GetOptions{})
	f.Must(err)
	return object.Status.Allocatable[name]
}

func (f fixture) askFor(name string, milliCPU int64) {
	f.Helper()
	patch := fmt.Appendf(nil, `{"spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "%dm"}}}]}}`, milliCPU)
	_, err := f.Pods.Patch(f.Ctx, name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "resize")
	f.Must(err)
}

func hasCPU(pod *v1.Pod, milliCPU int64) bool {
	status := labtest.StatusOf(pod, "app")
	return status.Resources != nil && status.Resources.Requests.Cpu().MilliValue() == milliCPU && status.AllocatedResources.Cpu().MilliValue() == milliCPU
}

func (f fixture) resize(name string, milliCPU int64, restarts int32) *v1.Pod {
	f.Helper()
	f.askFor(name, milliCPU)
	return f.Await(name, "is resized", func(pod *v1.Pod) bool {
		return hasCPU(pod, milliCPU) && labtest.Restarted("app", restarts)(pod) && labtest.StatusOf(pod, "app").State.Running != nil
	})
}

func isDeferred(pod *v1.Pod) bool {
	return hasCPU(pod, 20) && slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool {
		return c.Type == v1.PodResizePending && c.Reason == v1.PodReasonDeferred
	})
}

// inside returns what the special pods see from within.
func (f fixture) inside() string {
	f.Helper()
	var seen []string
	for _, look := range [][2]string{
		{"csi", "cat /data/file"}, {"memory-0", "cat /data/file"}, {"subpath-0", "md5sum /ca.crt"}, {"token-0", "test -s /data/token && echo present"},
		{"device", "ls /tmp | grep Dev-"}, {"exclusive", "grep Cpus_allowed_list /proc/1/status"}, {"userns", "cat /proc/1/uid_map"},
	} {
		var out string
		f.Eventually("a command in pod "+look[0], func() (err error) {
			out, err = f.Exec(f.Get(look[0]), look[1])
			return err
		})
		seen = append(seen, look[0]+": "+out)
	}
	return strings.Join(seen, "\n")
}

// A podWatch sees every version of the test's pods, and notes each restart and each loss of readiness.
type podWatch struct {
	f fixture

	mu     sync.Mutex
	known  map[string]*v1.Pod
	faults []string
	// stockStarts is set while stock may mark probed pods unready.
	stockStarts bool
}

func (f fixture) watchPods() *podWatch {
	f.Helper()
	w := &podWatch{f: f, known: map[string]*v1.Pod{}}
	list, err := f.Pods.List(f.Ctx, metav1.ListOptions{})
	f.Must(err)
	for i := range list.Items {
		w.add(&list.Items[i])
	}
	ctx, stop := context.WithCancel(f.Ctx)
	f.Cleanup(stop)
	changes, err := f.Pods.Watch(ctx, metav1.ListOptions{ResourceVersion: list.ResourceVersion})
	f.Must(err)
	go func() {
		for event := range changes.ResultChan() {
			if pod, ok := event.Object.(*v1.Pod); ok {
				w.see(pod)
			}
		}
		w.do(func() { w.faults = append(w.faults, "the watch of pods has ended") })
	}()
	return w
}

func (w *podWatch) do(work func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	work()
}

func (w *podWatch) add(pod *v1.Pod) { w.do(func() { w.known[pod.Name] = pod }) }

func version(pod *v1.Pod) int {
	number, _ := strconv.Atoi(pod.ResourceVersion) // etcd's are numbers
	return number
}

func runs(pod *v1.Pod) string {
	text := fmt.Sprint(pod.UID, " deleted at ", pod.DeletionTimestamp)
	for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		text += fmt.Sprintf(", %s %s with %d restarts", s.Name, s.ContainerID, s.RestartCount)
	}
	return text
}

func (w *podWatch) see(pod *v1.Pod) {
	w.do(func() {
		switch before := w.known[pod.Name]; {
		case before == nil || version(pod) < version(before):
		case runs(pod) != runs(before):
			w.faults = append(w.faults, fmt.Sprintf("pod %s went from %s to %s", pod.Name, runs(before), runs(pod)))
		case !labtest.IsReady(pod) && (!w.stockStarts || pod.Spec.Containers[0].ReadinessProbe == nil):
			w.faults = append(w.faults, fmt.Sprintf("pod %s turned unready: %+v", pod.Name, pod.Status))
		}
	})
}

// assertUndisturbed also asks the runtime, since a status may lag.
func (w *podWatch) assertUndisturbed(when string) {
	f := w.f
	f.Helper()
	pods := f.List()
	for i := range pods {
		w.see(&pods[i])
	}
	var faults []string
	w.do(func() { faults = slices.Clone(w.faults) })
	if len(faults) > 0 {
		f.Fatalf("%s:\n%s", when, strings.Join(faults[:min(len(faults), 10)], "\n"))
	}
	for i := range pods {
		if pods[i].Spec.NodeName == node.Name {
			f.Must(f.RunsOnly(node, &pods[i]))
		}
	}
}
