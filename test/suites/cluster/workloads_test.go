package cluster

import (
	"fmt"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/labtest"
)

func TestRollingUpdateReplacesEveryPod(t *testing.T) {
	f := parallel(t)
	const replicas, before, after = 3, "registry.k8s.io/e2e-test-images/nginx:1.14-4", "registry.k8s.io/e2e-test-images/nginx:1.15-4"
	labels := map[string]string{"app": "web"}
	deployments := client.AppsV1().Deployments(f.NS)
	_, err := deployments.Create(f.Ctx, &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(replicas)), Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: v1.PodSpec{
				TerminationGracePeriodSeconds: new(int64(5)),
				Containers:                    []v1.Container{{Name: "app", Image: before, ReadinessProbe: httpProbe(80)}},
			}},
		},
	}, metav1.CreateOptions{})
	f.Must(err)
	allRun := func(image string) func() error {
		return func() error {
			pods := f.List()
			for _, pod := range pods {
				if got := labtest.StatusOf(&pod, "app").Image; got != image || !labtest.IsReady(&pod) {
					return fmt.Errorf("pod %s runs %q, and Ready is %t", pod.Name, got, labtest.IsReady(&pod))
				}
			}
			return labtest.Want(len(pods) == replicas, "there are %d pods", len(pods))
		}
	}
	f.Eventually("the first version", allRun(before))

	patch := fmt.Sprintf(`{"spec":{"template":{"spec":{"containers":[{"name":"app","image":%q}]}}}}`, after)
	_, err = deployments.Patch(f.Ctx, "web", types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{})
	f.Must(err)
	f.Eventually("the second version alone", allRun(after))
}

// runJob waits until so many pods of this spec have succeeded, wherever the scheduler put them, and returns them.
func (f *fixture) runJob(completions int32, spec v1.PodSpec) []v1.Pod {
	f.Helper()
	spec.RestartPolicy = v1.RestartPolicyNever
	jobs := client.BatchV1().Jobs(f.NS)
	_, err := jobs.Create(f.Ctx, &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: "job"},
		Spec:       batchv1.JobSpec{Completions: &completions, Parallelism: new(int32(2)), BackoffLimit: new(int32(0)), Template: v1.PodTemplateSpec{Spec: spec}},
	}, metav1.CreateOptions{})
	f.Must(err)
	f.Eventually("the Job to complete", func() error {
		job, err := jobs.Get(f.Ctx, "job", metav1.GetOptions{})
		f.Must(err)
		return labtest.Want(job.Status.CompletionTime != nil && job.Status.Succeeded == completions, "its status is %+v", job.Status)
	})
	pods := f.List()
	f.Must(labtest.Want(len(pods) == int(completions), "the Job has %d pods, want %d", len(pods), completions))
	return pods
}

func TestJobRunsToCompletion(t *testing.T) {
	f := parallel(t)
	pods := f.runJob(3, v1.PodSpec{Containers: []v1.Container{labtest.Shell("app", "echo result >/dev/termination-log; hostname")}})
	for _, pod := range pods {
		if end := labtest.StatusOf(&pod, "app").State.Terminated; end == nil || end.Reason != "Completed" || end.Message != "result\n" {
			t.Errorf("pod %s ended with %v, want Completed and its message", pod.Name, end)
		}
		if got := f.Logs(pod.Name, v1.PodLogOptions{}); got != pod.Name+"\n" {
			t.Errorf("pod %s logged %q, want its name", pod.Name, got)
		}
	}
}

func TestCrashingContainerBacksOffAndRunsAgain(t *testing.T) {
	f := parallel(t)
	f.Create(labtest.NewPod("crash", node1, labtest.Shell("app", "exit 3")))

	first := f.AwaitWaiting("crash", "app", "CrashLoopBackOff")
	if last := first.LastTerminationState.Terminated; last == nil || last.ExitCode != 3 || last.Reason != "Error" {
		t.Errorf("the last state is %v, want Error with code 3", last)
	}
	f.AwaitEvent("crash", "BackOff", "restarting failed container")
	pod := f.Await("crash", "has run again", func(p *v1.Pod) bool { return labtest.StatusOf(p, "app").RestartCount > first.RestartCount })
	if pod.Status.Phase != v1.PodRunning {
		t.Errorf("the phase is %s, want Running", pod.Status.Phase)
	}
}

func TestEphemeralContainerSeesItsTarget(t *testing.T) {
	f := parallel(t)
	pod := f.Start(labtest.NewPod("target", node1, labtest.Shell("app", ": marker; "+labtest.Idle)))

	debugger := labtest.Shell("debugger", "cat /proc/1/cmdline; exit 4")
	f.Eventually("the ephemeral container to be accepted", func() error {
		edited := f.Get(pod.Name)
		edited.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon(debugger), TargetContainerName: "app"}}
		_, err := f.Pods.UpdateEphemeralContainers(f.Ctx, pod.Name, edited, metav1.UpdateOptions{})
		return err
	})
	f.Await(pod.Name, "has run the debugger", func(p *v1.Pod) bool {
		end := labtest.StatusOf(p, "debugger").State.Terminated
		return end != nil && end.ExitCode == 4
	})
	if got := f.Logs(pod.Name, v1.PodLogOptions{Container: "debugger"}); !strings.Contains(got, "marker") {
		t.Errorf("the debugger's PID 1 is %q, want the app", got)
	}
	f.AssertUndisturbed(pod)
}
