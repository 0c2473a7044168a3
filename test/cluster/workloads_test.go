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
)

func TestRollingUpdateReplacesEveryPod(t *testing.T) {
	f := parallel(t)
	const replicas, before, after = 3, "registry.k8s.io/e2e-test-images/nginx:1.14-4", "registry.k8s.io/e2e-test-images/nginx:1.15-4"
	labels := map[string]string{"app": "web"}
	deployments := client.AppsV1().Deployments(f.ns)
	_, err := deployments.Create(f.ctx, &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(replicas)), Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: v1.PodSpec{
				TerminationGracePeriodSeconds: new(int64(5)),
				Containers:                    []v1.Container{{Name: "app", Image: before, ReadinessProbe: httpProbe(80)}},
			}},
		},
	}, metav1.CreateOptions{})
	f.must(err)
	allRun := func(image string) func() error {
		return func() error {
			pods := f.list()
			for _, pod := range pods {
				if got := statusOf(&pod, "app").Image; got != image || !isReady(&pod) {
					return fmt.Errorf("pod %s runs %q, and Ready is %t", pod.Name, got, isReady(&pod))
				}
			}
			return want(len(pods) == replicas, "there are %d pods", len(pods))
		}
	}
	f.eventually("the first version", allRun(before))

	patch := fmt.Sprintf(`{"spec":{"template":{"spec":{"containers":[{"name":"app","image":%q}]}}}}`, after)
	_, err = deployments.Patch(f.ctx, "web", types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{})
	f.must(err)
	f.eventually("the second version alone", allRun(after))
}

// runJob waits until so many pods of this spec have succeeded, wherever the scheduler put them.
func (f *fixture) runJob(completions int32, spec v1.PodSpec) {
	f.Helper()
	spec.RestartPolicy = v1.RestartPolicyNever
	jobs := client.BatchV1().Jobs(f.ns)
	_, err := jobs.Create(f.ctx, &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: "job"},
		Spec:       batchv1.JobSpec{Completions: &completions, Parallelism: new(int32(2)), BackoffLimit: new(int32(0)), Template: v1.PodTemplateSpec{Spec: spec}},
	}, metav1.CreateOptions{})
	f.must(err)
	f.eventually("the Job to complete", func() error {
		job, err := jobs.Get(f.ctx, "job", metav1.GetOptions{})
		f.must(err)
		return want(job.Status.CompletionTime != nil && job.Status.Succeeded == completions, "its status is %+v", job.Status)
	})
}

func TestJobRunsToCompletion(t *testing.T) {
	f := parallel(t)
	f.runJob(3, v1.PodSpec{Containers: []v1.Container{shell("app", "echo result >/dev/termination-log; hostname")}})
	for _, pod := range f.list() {
		if end := statusOf(&pod, "app").State.Terminated; end == nil || end.Reason != "Completed" || end.Message != "result\n" {
			t.Errorf("pod %s ended with %v, want Completed and its message", pod.Name, end)
		}
		if got := f.logs(pod.Name, v1.PodLogOptions{}); got != pod.Name+"\n" {
			t.Errorf("pod %s logged %q, want its name", pod.Name, got)
		}
	}
}

func TestCrashingContainerBacksOffAndRunsAgain(t *testing.T) {
	f := parallel(t)
	f.create(newPod("crash", node1, shell("app", "exit 3")))

	first := f.awaitWaiting("crash", "app", "CrashLoopBackOff")
	if last := first.LastTerminationState.Terminated; last == nil || last.ExitCode != 3 || last.Reason != "Error" {
		t.Errorf("the last state is %v, want Error with code 3", last)
	}
	f.awaitEvent("crash", "BackOff", "restarting failed container")
	pod := f.await("crash", "has run again", func(p *v1.Pod) bool { return statusOf(p, "app").RestartCount > first.RestartCount })
	if pod.Status.Phase != v1.PodRunning {
		t.Errorf("the phase is %s, want Running", pod.Status.Phase)
	}
}

func TestEphemeralContainerSeesItsTarget(t *testing.T) {
	f := parallel(t)
	pod := f.start(newPod("target", node1, shell("app", ": marker; "+idle)))

	debugger := shell("debugger", "cat /proc/1/cmdline; exit 4")
	f.eventually("the ephemeral container to be accepted", func() error {
		edited := f.get(pod.Name)
		edited.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon(debugger), TargetContainerName: "app"}}
		_, err := f.pods.UpdateEphemeralContainers(f.ctx, pod.Name, edited, metav1.UpdateOptions{})
		return err
	})
	f.await(pod.Name, "has run the debugger", func(p *v1.Pod) bool {
		end := statusOf(p, "debugger").State.Terminated
		return end != nil && end.ExitCode == 4
	})
	if got := f.logs(pod.Name, v1.PodLogOptions{Container: "debugger"}); !strings.Contains(got, "marker") {
		t.Errorf("the debugger's PID 1 is %q, want the app", got)
	}
	f.assertUndisturbed(pod)
}
