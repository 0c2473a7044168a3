package devices

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"
	alpha "k8s.io/kubelet/pkg/apis/podresources/v1alpha1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// report prints what a container was given. The plugin mounts a file for each device, and the driver sets a variable through CDI.
const report = `echo given: $(ls /tmp | grep ^Dev-) $(env | grep ^claim_); ` + labtest.Idle

type fixture struct {
	*labtest.Fixture
	node *lab.Node
}

// begin starts a test with the plugin and the driver running. The tests share two devices, so they are serial.
func begin(t *testing.T) fixture {
	f := fixture{labtest.Begin(t, cluster), cluster.Nodes[0]}
	f.Cleanup(func() {
		if !f.Failed() {
			return
		}
		for _, daemon := range []string{plugin, driver} {
			text, _ := os.ReadFile(f.node.LogFile(daemon))
			f.Logf("the log of %s ends:\n%s", daemon, text[max(0, len(text)-2000):])
		}
	})
	f.start(plugin, driver)
	f.awaitAllocatable(2)
	return f
}

// start starts those of the daemons that do not run.
func (f fixture) start(daemons ...string) {
	f.Helper()
	// The plugin gives up if a starting agent removes its socket while it registers.
	f.Eventually("the agent to take registrations", func() error {
		connection, err := net.Dial("unix", f.node.Path("/var/lib/kubelet/device-plugins/kubelet.sock"))
		if err != nil {
			return err
		}
		return connection.Close()
	})
	for _, daemon := range daemons {
		if _, running := f.node.PID(daemon); !running {
			f.Must(f.node.StartDaemon(f.Ctx, daemon, commands[daemon]...))
		}
	}
}

func (f fixture) kill(daemons ...string) {
	f.Helper()
	for _, daemon := range daemons {
		f.Must(f.node.StopDaemon(f.Ctx, daemon, syscall.SIGKILL))
	}
}

// handOver gives the node to another agent, which must list these in the pod-resources API.
func (f fixture) handOver(to lab.Agent, listed ...string) {
	f.Helper()
	f.kill(plugin)
	f.awaitAllocatable(0)
	f.StopAgent(f.node, syscall.SIGTERM)
	f.Must(f.node.Start(f.Ctx, to))
	f.awaitListed(listed...)
	f.start(plugin)
	f.awaitAllocatable(2)
	f.Settle(f.node)
}

// assertRunning checks that pods still run the containers that they had.
func (f fixture) assertRunning(pods ...*v1.Pod) {
	f.Helper()
	for _, pod := range pods {
		f.Must(f.RunsOnly(f.node, pod))
		if status := f.Get(pod.Name).Status; status.Phase != v1.PodRunning {
			f.Fatalf("pod %s is %s: %s: %s", pod.Name, status.Phase, status.Reason, status.Message)
		}
	}
}

func (f fixture) awaitAllocatable(count int64) {
	f.Helper()
	f.Eventually(fmt.Sprint("the Node to have 2 devices, of which allocatable: ", count), func() error {
		node, err := f.Client.CoreV1().Nodes().Get(f.Ctx, f.node.Name, metav1.GetOptions{})
		f.Must(err)
		capacity, allocatable := node.Status.Capacity[resourceName], node.Status.Allocatable[resourceName]
		return labtest.Want(capacity.Value() == 2 && allocatable.Value() == count, "it has %s and %s", &capacity, &allocatable)
	})
}

func (f fixture) devicePod(name string, count int64) *v1.Pod {
	app := labtest.Shell("app", report)
	app.Resources.Limits = v1.ResourceList{resourceName: *resource.NewQuantity(count, resource.DecimalSI)}
	return labtest.NewPod(name, f.node, app)
}

// startWithSecondDevice leaves Dev-1 free, so that a new choice would not give the pod the device that it had.
func (f fixture) startWithSecondDevice() *v1.Pod {
	f.Helper()
	filler := f.Start(f.devicePod("filler", 1))
	pod := f.Start(f.devicePod("device", 1))
	f.Delete(filler.Name, 1)
	f.AwaitGone(filler.Name)
	f.awaitGiven(pod, "Dev-2")
	return pod
}

func claimSpec() resourcev1.ResourceClaimSpec {
	return resourcev1.ResourceClaimSpec{Devices: resourcev1.DeviceClaim{Requests: []resourcev1.DeviceRequest{
		{Name: "one", Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: "test"}},
	}}}
}

// claimed is what a container with the claim of createClaim reports.
const claimed = "claim_gpu_one=true"

func (f fixture) createClaim() v1.PodResourceClaim {
	f.Helper()
	claim := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: "gpu"}, Spec: claimSpec()}
	_, err := f.Client.ResourceV1().ResourceClaims(f.NS).Create(f.Ctx, claim, metav1.CreateOptions{})
	f.Must(err)
	return v1.PodResourceClaim{Name: "entry", ResourceClaimName: &claim.Name}
}

// claimPod is left to the scheduler, which allocates the claim.
func (f fixture) claimPod(name string, entry v1.PodResourceClaim) *v1.Pod {
	app := labtest.Shell("app", report)
	app.Resources.Claims = []v1.ResourceClaim{{Name: entry.Name}}
	pod := labtest.NewPod(name, f.node, app)
	pod.Spec.NodeName, pod.Spec.ResourceClaims = "", []v1.PodResourceClaim{entry}
	return pod
}

// awaitGiven checks what the latest run of a pod's container found.
func (f fixture) awaitGiven(pod *v1.Pod, want string) {
	f.Helper()
	var text string
	f.Eventually("the report of pod "+pod.Name, func() error {
		raw, err := f.Pods.GetLogs(pod.Name, &v1.PodLogOptions{}).DoRaw(f.Ctx)
		text = string(raw)
		return labtest.Want(err == nil && strings.Contains(text, "given:"), "its log has %q (error: %v)", text, err)
	})
	if !slices.Contains(labtest.Lines(text), "given: "+want) {
		f.Fatalf("pod %s printed %q, want it to be given %q", pod.Name, text, want)
	}
}

// crash kills a pod's container behind the agent's back.
func (f fixture) crash(pod *v1.Pod) {
	f.Helper()
	runtime, disconnect := f.Runtime(f.node)
	defer disconnect()
	_, err := runtime.StopContainer(f.Ctx, &rt.StopContainerRequest{ContainerId: strings.TrimPrefix(labtest.StatusOf(pod, "app").ContainerID, "containerd://")})
	f.Must(err)
}

// stopSandbox leaves a pod as a reboot would.
func (f fixture) stopSandbox(pod *v1.Pod) {
	f.Helper()
	sandboxes, _ := f.InRuntime(f.node, pod)
	runtime, disconnect := f.Runtime(f.node)
	defer disconnect()
	for _, sandbox := range sandboxes {
		_, err := runtime.StopPodSandbox(f.Ctx, &rt.StopPodSandboxRequest{PodSandboxId: sandbox.GetId()})
		f.Must(err)
	}
}

// ask repeats a check on the pod-resources API, with a new connection each time, until it passes.
func (f fixture) ask(what string, check func(*grpc.ClientConn) error) {
	f.Helper()
	f.Eventually(what, func() error {
		connection, err := grpc.NewClient("unix://"+f.node.Path("/var/lib/kubelet/pod-resources/kubelet.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
		f.Must(err)
		defer func() { _ = connection.Close() }()
		return check(connection)
	})
}

// awaitListed waits until the pod-resources API lists just these, each as "pod device" or "pod claim driver".
func (f fixture) awaitListed(want ...string) {
	f.Helper()
	slices.Sort(want)
	f.ask("the pod-resources API to list the devices", func(connection *grpc.ClientConn) error {
		list, err := podresources.NewPodResourcesListerClient(connection).List(f.Ctx, &podresources.ListPodResourcesRequest{})
		var got []string
		for _, pod := range list.GetPodResources() {
			if pod.Namespace != f.NS {
				continue
			}
			for _, c := range pod.Containers {
				for _, d := range c.Devices {
					got = append(got, pod.Name+" "+strings.Join(d.DeviceIds, ","))
				}
				for _, claim := range c.DynamicResources {
					for _, d := range claim.ClaimResources {
						got = append(got, pod.Name+" "+claim.ClaimName+" "+d.DriverName)
					}
				}
			}
		}
		// Stock lists a claim's device once more for each time that it has prepared it.
		slices.Sort(got)
		return labtest.Want(err == nil && slices.Equal(slices.Compact(got), want), "got %q (error: %v), want %q", got, err, want)
	})
}

// awaitListedByAlpha waits until v1alpha1 of the API lists just these, each as "pod container resource devices".
func (f fixture) awaitListedByAlpha(want ...string) {
	f.Helper()
	f.ask("v1alpha1 of the pod-resources API to list the devices", func(connection *grpc.ClientConn) error {
		list, err := alpha.NewPodResourcesListerClient(connection).List(f.Ctx, &alpha.ListPodResourcesRequest{})
		var got []string
		for _, pod := range list.GetPodResources() {
			if pod.Namespace != f.NS {
				continue
			}
			for _, c := range pod.Containers {
				for _, d := range c.Devices {
					got = append(got, strings.Join(append([]string{pod.Name, c.Name, d.ResourceName}, d.DeviceIds...), " "))
				}
			}
		}
		return labtest.Want(err == nil && slices.Equal(got, want), "got %q (error: %v), want %q", got, err, want)
	})
}

// awaitRegistered asks the agent itself, since the Node may still show what an earlier one knew.
func (f fixture) awaitRegistered() {
	f.Helper()
	f.ask("the plugin to register", func(connection *grpc.ClientConn) error {
		reply, err := podresources.NewPodResourcesListerClient(connection).GetAllocatableResources(f.Ctx, &podresources.AllocatableResourcesRequest{})
		return labtest.Want(len(reply.GetDevices()) == 2, "allocatable: %v (error: %v)", reply.GetDevices(), err)
	})
}

// prepared reports whether the driver has written a CDI file for the claim with this UID.
func (f fixture) prepared(uid string) bool {
	f.Helper()
	return strings.Contains(f.On(f.node, "ls /run/cdi"), uid)
}
