package devices

import (
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/labtest"
)

const (
	deviceCheckpoint = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
	claimCheckpoint  = "/var/lib/kubelet/dra_manager_state"
	listedClaim      = "claim gpu " + driverName
	listedByAlpha    = "device app " + resourceName + " Dev-2"
)

func TestPodsKeepTheirDevicesAcrossRestarts(t *testing.T) {
	f := begin(t)
	claim, device := f.Start(f.claimPod("claim", f.createClaim())), f.startWithSecondDevice()
	f.awaitGiven(claim, claimed)
	f.awaitListed("device Dev-2", listedClaim)
	f.awaitListedByAlpha(listedByAlpha)

	f.StopAgent(f.node, syscall.SIGKILL)
	f.Must(f.node.Start(f.Ctx, keelson()))
	f.awaitRegistered() // by itself, which takes this plugin ten seconds
	f.kill(plugin, driver)
	f.awaitAllocatable(0)
	f.start(plugin, driver)
	f.awaitAllocatable(2)
	f.Settle(f.node)
	f.awaitListed("device Dev-2", listedClaim)
	f.AssertUndisturbed(device)
	f.AssertUndisturbed(claim)

	f.crash(device)
	f.crash(claim)
	f.awaitGiven(f.Await(device.Name, "has restarted", labtest.Restarted("app", 1)), "Dev-2")
	f.awaitGiven(f.Await(claim.Name, "has restarted", labtest.Restarted("app", 1)), claimed)
}

func TestAPodIsRefusedWhenTooFewDevicesAreLeft(t *testing.T) {
	f := begin(t)
	first := f.devicePod("first", 2)
	setup := first.Spec.Containers[0]
	setup.Name, setup.Command = "init", []string{"sh", "-c", "test -e /tmp/Dev-1 && test -e /tmp/Dev-2"}
	first.Spec.InitContainers = []v1.Container{setup}
	f.awaitGiven(f.Start(first), "Dev-1 Dev-2")

	refused := f.AwaitEnd(f.Create(f.devicePod("refused", 1)).Name, v1.PodFailed)
	if message := refused.Status.Message; !strings.HasPrefix(message, "Pod was rejected: ") || !strings.Contains(message, resourceName) {
		t.Errorf("the pod failed with %s: %q, want a rejection that names %s", refused.Status.Reason, message, resourceName)
	}
	f.Delete(first.Name, 1)
	f.AwaitGone(first.Name)
	f.awaitGiven(f.Start(f.devicePod("next", 2)), "Dev-1 Dev-2")
}

func TestAClaimStaysPreparedUntilItsLastPodHasGone(t *testing.T) {
	f := begin(t)
	entry := f.createClaim()
	f.Create(f.claimPod("one", entry))
	f.awaitGiven(f.Start(f.claimPod("two", entry)), claimed)
	f.awaitGiven(f.Await("one", "is Ready", labtest.IsReady), claimed)
	claim, err := f.Client.ResourceV1().ResourceClaims(f.NS).Get(f.Ctx, "gpu", metav1.GetOptions{})
	f.Must(err)
	f.Delete("one", 1)
	f.AwaitGone("one")
	f.Must(labtest.Want(f.prepared(string(claim.UID)), "the claim was unprepared while pod two uses it"))

	f.StopAgent(f.node, syscall.SIGKILL)
	f.kill(plugin)
	f.Delete("two", 0)
	f.Must(f.node.Start(f.Ctx, keelson()))
	f.Eventually("the claim of a pod that went meanwhile to be unprepared", func() error {
		return labtest.Want(!f.prepared(string(claim.UID)), "its CDI file is still there")
	})
}

// The terminal phase lets the control plane give the claim's devices to another pod.
func TestAPodEndsOnlyOnceItsClaimIsUnprepared(t *testing.T) {
	f := begin(t)
	pod := f.claimPod("pod", f.createClaim())
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod = f.Start(pod)
	f.kill(driver)
	f.crash(pod)
	pod = f.Await(pod.Name, "shows that its container has ended", func(pod *v1.Pod) bool { return labtest.StatusOf(pod, "app").State.Terminated != nil })
	f.Must(labtest.Want(pod.Status.Phase == v1.PodRunning, "the pod is %s while its claim is prepared", pod.Status.Phase))
	f.start(driver)
	f.AwaitEnd(pod.Name, v1.PodFailed)
}

func TestAPodGetsAClaimFromATemplate(t *testing.T) {
	f := begin(t)
	template := &resourcev1.ResourceClaimTemplate{ObjectMeta: metav1.ObjectMeta{Name: "gpu"}, Spec: resourcev1.ResourceClaimTemplateSpec{Spec: claimSpec()}}
	_, err := f.Client.ResourceV1().ResourceClaimTemplates(f.NS).Create(f.Ctx, template, metav1.CreateOptions{})
	f.Must(err)
	pod := f.Start(f.claimPod("pod", v1.PodResourceClaim{Name: "entry", ResourceClaimTemplateName: &template.Name}))
	name := *pod.Status.ResourceClaimStatuses[0].ResourceClaimName
	f.awaitGiven(pod, "claim_"+strings.ReplaceAll(name, "-", "_")+"_one=true")
	f.awaitListed("pod " + name + " " + driverName)
}

func TestAfterARebootPodsWaitForLatePlugins(t *testing.T) {
	f := begin(t)
	claim, device := f.Start(f.claimPod("claim", f.createClaim())), f.startWithSecondDevice()
	f.StopAgent(f.node, syscall.SIGKILL)
	f.kill(plugin, driver)
	f.stopSandbox(device)
	f.stopSandbox(claim)
	f.On(f.node, "rm /run/cdi/*")
	f.Must(f.node.Start(f.Ctx, keelson()))

	f.awaitAllocatable(0)
	fresh := f.Create(f.devicePod("fresh", 1))
	f.Await(fresh.Name, "says that it waits for the plugin", func(pod *v1.Pod) bool {
		waiting := labtest.StatusOf(pod, "app").State.Waiting
		return waiting != nil && strings.Contains(waiting.Message, "device plugin for "+resourceName)
	})
	f.AwaitEvent(claim.Name, "FailedPrepareDynamicResources", driverName)
	f.Settle(f.node)
	for _, pod := range []*v1.Pod{device, claim, fresh} {
		if status := f.Get(pod.Name).Status; status.Phase == v1.PodFailed {
			t.Fatalf("pod %s has failed: %s: %s", pod.Name, status.Reason, status.Message)
		}
		_, containers := f.InRuntime(f.node, pod)
		for _, c := range containers {
			f.Must(labtest.Want(c.GetState() != rt.ContainerState_CONTAINER_RUNNING, "pod %s runs before its plugin is back", pod.Name))
		}
	}

	f.start(plugin, driver)
	f.awaitGiven(f.Await(device.Name, "has restarted", labtest.Restarted("app", 1)), "Dev-2")
	f.awaitGiven(f.Await(claim.Name, "has restarted", labtest.Restarted("app", 1)), claimed)
	f.awaitGiven(f.Await(fresh.Name, "is Ready", labtest.IsReady), "Dev-1")
}

func TestAfterARebootAPodThatMustNotRunAgainFailsAsOnStock(t *testing.T) {
	f := begin(t)
	once := f.devicePod("once", 1)
	once.Spec.RestartPolicy = v1.RestartPolicyNever
	once = f.Start(once)
	f.StopAgent(f.node, syscall.SIGKILL)
	f.kill(plugin)
	f.stopSandbox(once)
	f.Must(f.node.Start(f.Ctx, keelson()))

	status := f.Await(once.Name, "has failed", func(pod *v1.Pod) bool { return pod.Status.Phase == v1.PodFailed }).Status
	if status.Reason != "UnexpectedAdmissionError" || !strings.Contains(status.Message, resourceName) {
		t.Errorf("the pod failed as %q: %s", status.Reason, status.Message)
	}
	f.start(plugin)
}

func TestCorruptCheckpointsAreRebuiltFromTheRuntime(t *testing.T) {
	f := begin(t)
	claim, device := f.Start(f.claimPod("claim", f.createClaim())), f.Start(f.devicePod("device", 1))
	f.StopAgent(f.node, syscall.SIGKILL)
	f.kill(plugin)
	f.On(f.node, "truncate -s 40 "+deviceCheckpoint+" && truncate -s 0 "+claimCheckpoint)
	f.Must(f.node.Start(f.Ctx, keelson()))
	f.awaitListed("device Dev-1", listedClaim)
	f.On(f.node, "ls "+deviceCheckpoint+".rejected "+claimCheckpoint+".rejected")

	f.start(plugin)
	f.awaitRegistered()
	f.awaitAllocatable(2)
	second := f.devicePod("second", 1)
	second.Spec.NodeName = "" // through the scheduler, which counts the first pod's device
	f.awaitGiven(f.Start(second), "Dev-2")
	f.AssertUndisturbed(device)
	f.AssertUndisturbed(claim)
}

// This comes last of its file: stock removes the ResourceSlices when it starts, and the driver takes 30 seconds to bring them back.
func TestStockAndKeelsonTakeOverEachOthersDevices(t *testing.T) {
	f := begin(t)
	claim, device := f.Start(f.claimPod("claim", f.createClaim())), f.startWithSecondDevice()
	f.handOver(stock(), "device Dev-2", listedClaim)
	f.awaitListedByAlpha(listedByAlpha)
	f.assertRunning(device, claim)
	second := f.Start(f.devicePod("second", 1))
	f.awaitGiven(second, "Dev-1")
	sharer := f.Start(f.claimPod("sharer", claim.Spec.ResourceClaims[0]))

	f.handOver(keelson(), "device Dev-2", "second Dev-1", listedClaim, "sharer gpu "+driverName)
	f.assertRunning(device, claim, second, sharer)
	f.crash(second)
	f.awaitGiven(f.Await(second.Name, "has restarted", labtest.Restarted("app", 1)), "Dev-1")
}
