package runtimes

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	held = 16 << 20
	// serverScript holds that much memory, and serves it.
	serverScript = `dd if=/dev/zero of=/www/held bs=1M count=16 2>/dev/null; echo hello >/www/index.html; touch /www/ready
httpd -p 8080 -h /www; echo to stdout; echo to stderr >&2; ` + labtest.Idle
)

func serverPod(on *lab.Node, class string) *v1.Pod {
	app := labtest.Shell("app", serverScript)
	app.VolumeMounts = []v1.VolumeMount{{Name: "www", MountPath: "/www"}}
	app.ReadinessProbe = &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/ready", Port: intstr.FromInt32(8080)}},
		PeriodSeconds: 2, TimeoutSeconds: 30, FailureThreshold: 1,
	}
	app.LivenessProbe = labtest.ExecProbe("! rm /www/dying")
	app.LivenessProbe.PeriodSeconds = 5
	pod := labtest.NewPod(on.Name, on, app)
	pod.Labels, pod.Spec.RuntimeClassName = map[string]string{"on": on.Name}, &class
	pod.Spec.Volumes = []v1.Volume{{Name: "www", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}}}
	return pod
}

func TestRuntimeClasses(t *testing.T) {
	for _, handler := range []string{"crun", "runsc"} {
		t.Run(handler, func(t *testing.T) {
			if handler == "runsc" && cluster.Runtime != lab.CRIO {
				t.Skip("needs RUNTIME=cri-o: Debian's gVisor has no containerd shim")
			}
			f := begin(t)
			f.Must(cluster.Apply(f.Ctx, fmt.Sprintf("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: %s}, handler: %[1]s}", handler)))
			f.Create(serverPod(stock, handler))
			pod := f.Start(serverPod(node, handler))
			f.Await(stock.Name, "is Ready", labtest.IsReady)
			f.checkHandler(pod, handler)

			f.Eventually("the log", func() error {
				log := f.Logs(pod.Name, v1.PodLogOptions{})
				return labtest.Want(strings.Contains(log, "to stdout\n") && strings.Contains(log, "to stderr\n"), "it is %q", log)
			})
			f.checkUsage()
			f.checkServices(pod)
			f.AssertUndisturbed(pod)

			f.Must(f.Prints(pod, "rm /www/ready", "")())
			f.Await(pod.Name, "fails its HTTP probe", func(p *v1.Pod) bool { return !labtest.IsReady(p) })
			_, _ = f.Exec(pod, "touch /www/dying") // the container may be stopped before it has answered
			f.checkHandler(f.Await(pod.Name, "is restarted for its exec probe", labtest.Restarted("app", 1)), handler)
		})
	}
}

// checkHandler looks for a sign that only this handler gives.
func (f fixture) checkHandler(pod *v1.Pod, handler string) {
	f.Helper()
	if handler == "runsc" {
		f.Must(f.Prints(pod, "dmesg | grep -c 'Starting gVisor'", "1")())
		return
	}
	// runc keeps a container's state in state.json.
	_, id, _ := strings.Cut(labtest.StatusOf(pod, "app").ContainerID, "://")
	f.On(node, fmt.Sprintf("test -e /run/crun/%s/status || test -e /run/containerd/runc/k8s.io/%[1]s/status", id))
}

// checkUsage wants of Keelson the workload's own figures, and each further one that stock has.
func (f fixture) checkUsage() {
	f.Helper()
	for _, on := range cluster.Nodes {
		f.On(on, "curl -sSf -o /dev/null http://"+f.Get(on.Name).Status.PodIP+":8080/held")
	}
	var ours, theirs map[string]uint64
	f.Eventually("the pods' usage", func() error {
		ours, theirs = f.usage(node), f.usage(stock)
		for name, least := range map[string]uint64{"pod's CPU": 1, "pod's memory": held, "sent": held} {
			// Stock does not always find a pod's network.
			if ours[name] < least || theirs[name] < least && name != "sent" {
				return fmt.Errorf("%s is below %d: Keelson has %v and stock %v", name, least, ours, theirs)
			}
		}
		for name, figure := range theirs {
			if figure > 0 && ours[name] == 0 {
				return fmt.Errorf("%s is missing: Keelson has %v and stock %v", name, ours, theirs)
			}
		}
		return nil
	})
	f.Logf("Keelson has %v and stock %v", ours, theirs)
}

func (f fixture) usage(on *lab.Node) map[string]uint64 {
	f.Helper()
	text, err := f.get(on, "stats/summary")
	var summary statsapi.Summary
	if err != nil || json.Unmarshal(text, &summary) != nil {
		return nil
	}
	i := slices.IndexFunc(summary.Pods, func(p statsapi.PodStats) bool { return p.PodRef.Namespace == f.NS })
	if i < 0 {
		return nil
	}
	pod, figures := summary.Pods[i], map[string]uint64{}
	add := func(whose string, cpu *statsapi.CPUStats, memory *statsapi.MemoryStats) {
		if cpu != nil && cpu.UsageCoreNanoSeconds != nil && memory != nil && memory.WorkingSetBytes != nil {
			figures[whose+" CPU"], figures[whose+" memory"] = *cpu.UsageCoreNanoSeconds, *memory.WorkingSetBytes
		}
	}
	add("pod's", pod.CPU, pod.Memory)
	for _, c := range pod.Containers {
		add("container's", c.CPU, c.Memory)
	}
	if pod.Network != nil && pod.Network.TxBytes != nil {
		figures["sent"] = *pod.Network.TxBytes
	}
	return figures
}

// checkServices has a pod call the other node's pod and itself, through Services that are new in each proxy mode.
func (f fixture) checkServices(pod *v1.Pod) {
	f.Helper()
	for _, mode := range []string{"nftables", "ebpf", "iptables"} {
		f.StopAgent(node, syscall.SIGTERM)
		f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, Flags: []string{"--proxy-mode=" + mode}}))
		for _, on := range cluster.Nodes {
			const service = "{apiVersion: v1, kind: Service, metadata: {name: %s-%s}, spec: {selector: {'on': %[2]s}, ports: [{port: 80, targetPort: 8080}]}}"
			ip, err := cluster.Hub.RunWithInput(f.Ctx, fmt.Sprintf(service, mode, on.Name), "kubectl", "create", "-n", f.NS, "-f", "-", "-o", "jsonpath={.spec.clusterIP}")
			f.Must(err)
			f.Eventually("the Service of "+on.Name+" in mode "+mode, f.Prints(pod, "timeout 10 wget -qO- http://"+ip, "hello"))
		}
	}
}
