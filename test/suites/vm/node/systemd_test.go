package node

// These tests disturb the machine most. They run last, because files run in the order of their names.

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/labtest"
)

// settle takes a new pod through its whole life. An agent that has done that
// has seen all its pods, and had the time to act on them.
func (f *fixture) settle() {
	f.Helper()
	f.Must(vm.WaitReady(f.Ctx))
	f.start(newPod("canary", labtest.Idle, bestEffort()))
	f.Delete("canary", 60)
	f.AwaitGone("canary")
}

func TestARestartOfKeelsonRestartsNothing(t *testing.T) {
	f := begin(t)
	pod := newPod("steady", labtest.Idle, burstable(amounts("200m", "64Mi"), amounts("800m", "128Mi")))
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod = f.start(pod)[0]
	processes := f.read(scope(pod) + "/cgroup.procs")

	before := f.keelson
	f.shell("systemctl restart keelson")
	if f.keelson = f.unit("InvocationID"); f.keelson == before {
		t.Fatal("systemd did not restart Keelson")
	}
	if f.unit("Type") != "notify" || f.unit("StatusText") == "" {
		t.Error("the unit is not of type notify, or has no status line")
	}
	f.settle()
	f.AssertUndisturbed(pod)
	f.check("after the restart", files{}.limitPod(pod, 200, 800, 128))
	first, _, _ := strings.Cut(processes, "\n")
	if now := f.read(scope(pod) + "/cgroup.procs"); !slices.Contains(strings.Fields(now), first) {
		t.Errorf("the container's processes went from %q to %q", processes, now)
	}
}

func TestTheWatchdogRestartsAFrozenKeelson(t *testing.T) {
	f := begin(t)
	// systemctl writes a span as "1min 30s".
	setting := f.unit("WatchdogUSec")
	limit, err := time.ParseDuration(strings.NewReplacer("min", "m", " ", "").Replace(setting))
	if err != nil || limit == 0 {
		t.Fatalf("the unit's WatchdogSec is %q, want a limit", setting)
	}
	f.WaitTimeout += limit
	pod := newPod("steady", labtest.Idle, bestEffort())
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod = f.start(pod)[0]
	process := f.process(pod)
	fed := f.unit("WatchdogTimestampMonotonic")
	f.eventually("Keelson to feed the watchdog", func() error {
		return labtest.Want(f.unit("WatchdogTimestampMonotonic") != fed, "it has not")
	})
	frozen := f.keelson
	f.Must(labtest.Want(f.unit("InvocationID") == frozen, "Keelson was restarted before it was frozen"))

	f.keelson = ""
	f.shell("systemctl kill --kill-who=main --signal=STOP keelson")
	f.eventually("systemd to start another Keelson", func() error {
		return labtest.Want(f.unit("InvocationID") != frozen && f.unit("ActiveState") == "active", "none is active")
	})
	f.keelson = f.unit("InvocationID")
	journal, err := vm.Journal(f.Ctx, "INVOCATION_ID="+frozen)
	f.Must(errors.Join(err, labtest.Want(strings.Contains(journal, "Watchdog timeout"), "systemd does not name the watchdog:\n%s", journal)))

	f.settle()
	// The node may have been silent for so long that the control plane marked its pods unready.
	now := labtest.StatusOf(f.Await(pod.Name, "is Ready", labtest.IsReady), "app")
	if now.ContainerID != labtest.StatusOf(pod, "app").ContainerID || now.RestartCount != 0 || f.process(pod) != process {
		t.Errorf("the container was restarted: %+v", now)
	}
}

// deploy creates a Deployment of two pods, which the scheduler places.
func (f *fixture) deploy(name string) {
	f.Helper()
	labels := map[string]string{"app": name}
	spec := newPod(name, labtest.Idle, bestEffort()).Spec
	spec.NodeName, spec.RestartPolicy = "", v1.RestartPolicyAlways
	_, err := f.Client.AppsV1().Deployments(f.NS).Create(f.Ctx, &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(2)), Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: spec},
		},
	}, metav1.CreateOptions{})
	f.Must(err)
	f.Cleanup(func() { f.Must(f.Client.AppsV1().Deployments(f.NS).Delete(f.Ctx, name, metav1.DeleteOptions{})) })
}

// awaitDeployed asks the kernel too, since after a boot the API may still show what ran before.
func (f *fixture) awaitDeployed(name string) {
	f.Helper()
	f.eventually("the pods of Deployment "+name+" to run", func() error {
		running := 0
		for _, pod := range f.List() {
			if pod.Labels["app"] == name && labtest.IsReady(&pod) {
				if processes, err := vm.ReadFile(f.Ctx, scope(&pod)+"/cgroup.procs"); err == nil && processes != "" {
					running++
				}
			}
		}
		return labtest.Want(running == 2, "%d of 2 do", running)
	})
}

func (f *fixture) priorityClass(name string, value int32) string {
	f.Helper()
	classes := f.Client.SchedulingV1().PriorityClasses()
	class, err := classes.Create(f.Ctx, &schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: f.NS + "-" + name}, Value: value}, metav1.CreateOptions{})
	f.Must(err)
	f.Cleanup(func() { f.Must(classes.Delete(f.Ctx, class.Name, metav1.DeleteOptions{})) })
	return class.Name
}

func TestAPowerOffStopsPodsByPriorityAndTheNextBootRunsThemAgain(t *testing.T) {
	f := begin(t)
	f.eventually("Keelson to hold logind's delay lock", func() error {
		locks := f.shell("systemd-inhibit --list --no-pager --no-legend")
		return labtest.Want(strings.Contains(locks, "shutdown") && strings.Contains(locks, "delay"), "the locks are %q", locks)
	})
	// Neither their names nor their ages are in the order of their priorities.
	names, priorities := []string{"middle", "high", "low"}, []int32{1000, 100000, 10}
	var classes []string
	for i, name := range names {
		classes = append(classes, f.priorityClass(name, priorities[i]))
	}
	f.deploy("web")
	f.awaitDeployed("web") // by now the API server's admission knows the classes
	record := "/var/lib/" + f.NS
	for i, name := range names {
		// Together they take longer than logind waits unless it is told to.
		script := fmt.Sprintf(`trap 'echo %[1]s-told >>/record/order; sleep 4; echo %[1]s-done >>/record/order; exit 3' TERM; echo armed; sleep 3600 & wait`, name)
		pod := mount(newPod(name, script, bestEffort()), "/record", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: record, Type: new(v1.HostPathDirectoryOrCreate)}})
		pod.Spec.PriorityClassName, pod.Spec.RestartPolicy = classes[i], v1.RestartPolicyAlways
		f.awaitOutput(f.start(pod)[0], "armed")
	}

	f.keelson = ""
	f.Must(vm.PressPowerButton(f.Ctx))
	f.Must(vm.WaitOff(f.Ctx))
	// With the machine off, the API has all that it will hear of this boot.
	for _, name := range names {
		pod := f.Get(name)
		end := labtest.StatusOf(pod, "app").State.Terminated
		if pod.Status.Phase != v1.PodFailed || pod.Status.Reason != "Terminated" || !labtest.HasCondition(pod, v1.DisruptionTarget) || end == nil || end.ExitCode != 3 {
			t.Errorf("pod %s is left as %+v, want Failed, Terminated, DisruptionTarget and exit code 3", name, pod.Status)
		}
	}
	if !slices.ContainsFunc(f.node().Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady && c.Status != v1.ConditionTrue }) {
		t.Error("the Node is left Ready")
	}

	f.Must(vm.Start(f.Ctx))
	if got, want := strings.Fields(f.shell(`cat "$1/order" || true`, record)), strings.Fields("low-told low-done middle-told middle-done high-told high-done"); !slices.Equal(got, want) {
		t.Errorf("the pods stopped as %q, want %q", got, want)
	}
	if t.Failed() {
		journal, err := vm.Journal(f.Ctx, "--boot=-1", "--unit=keelson", "--unit=systemd-logind", "--lines=60")
		t.Logf("the last boot's journal ends (error: %v):\n%s", err, journal)
	}
	f.Must(vm.WaitReady(f.Ctx))
	f.awaitDeployed("web")
	for _, name := range names {
		if pod := f.Get(name); pod.Status.Phase != v1.PodFailed {
			t.Errorf("after the boot, pod %s is %s, want it to stay Failed", name, pod.Status.Phase)
		}
	}
}
