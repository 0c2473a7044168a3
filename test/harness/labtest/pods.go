package labtest

import (
	"context"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
)

// Idle is a script that does nothing until it is told to stop.
const Idle = "trap 'exit 0' TERM; sleep 3600 & wait"

func Shell(name, script string) v1.Container {
	return v1.Container{Name: name, Image: lab.Busybox, Command: []string{"sh", "-c", script}}
}

// ExecProbe has a timeout that a loaded machine meets.
func ExecProbe(script string) *v1.Probe {
	return &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"sh", "-c", script}}},
		PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 1,
	}
}

// NewPod describes a pod that is bound to a node.
func NewPod(name string, node *lab.Node, containers ...v1.Container) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       v1.PodSpec{NodeName: node.Name, Containers: containers, TerminationGracePeriodSeconds: new(int64(5))},
	}
}

func (f *Fixture) Create(pod *v1.Pod) *v1.Pod {
	f.Helper()
	created, err := f.Pods.Create(f.Ctx, pod, metav1.CreateOptions{})
	f.Must(err)
	return created
}

// Start creates a pod and waits until it is Ready.
func (f *Fixture) Start(pod *v1.Pod) *v1.Pod {
	f.Helper()
	return f.Await(f.Create(pod).Name, "is Ready", IsReady)
}

func (f *Fixture) Get(name string) *v1.Pod {
	f.Helper()
	pod, err := f.Pods.Get(f.Ctx, name, metav1.GetOptions{})
	f.Must(err)
	return pod
}

func (f *Fixture) List() []v1.Pod {
	f.Helper()
	pods, err := f.Pods.List(f.Ctx, metav1.ListOptions{})
	f.Must(err)
	return pods.Items
}

func (f *Fixture) Delete(name string, graceSeconds int64) {
	f.Helper()
	f.Must(f.Pods.Delete(f.Ctx, name, *metav1.NewDeleteOptions(graceSeconds)))
}

// Await returns the first version of a pod, from now on, that meets a condition.
func (f *Fixture) Await(name, what string, met func(*v1.Pod) bool) *v1.Pod {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.Ctx, f.WaitTimeout)
	defer cancel()
	for ctx.Err() == nil { // the server may end a watch
		w, err := f.Pods.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + name})
		f.Must(err)
		for event := range w.ResultChan() {
			if pod, ok := event.Object.(*v1.Pod); ok && met(pod) {
				w.Stop()
				return pod
			}
		}
	}
	f.Fatalf("waited %v until pod %s %s", f.WaitTimeout, name, what)
	return nil
}

// AwaitEnd waits for a pod's terminal phase, which must be this one.
func (f *Fixture) AwaitEnd(name string, phase v1.PodPhase) *v1.Pod {
	f.Helper()
	pod := f.Await(name, "has ended", func(p *v1.Pod) bool { return p.Status.Phase == v1.PodSucceeded || p.Status.Phase == v1.PodFailed })
	if pod.Status.Phase != phase {
		f.Fatalf("pod %s is %s (%s %s), want %s", name, pod.Status.Phase, pod.Status.Reason, pod.Status.Message, phase)
	}
	return pod
}

// AwaitWaiting waits until a container waits for one of the reasons.
func (f *Fixture) AwaitWaiting(pod, container string, reasons ...string) v1.ContainerStatus {
	f.Helper()
	return StatusOf(f.Await(pod, "waits with "+strings.Join(reasons, " or "), func(p *v1.Pod) bool {
		waiting := StatusOf(p, container).State.Waiting
		return waiting != nil && slices.Contains(reasons, waiting.Reason)
	}), container)
}

func (f *Fixture) AwaitGone(name string) {
	f.Helper()
	f.Eventually("pod "+name+" to go", func() error {
		_, err := f.Pods.Get(f.Ctx, name, metav1.GetOptions{})
		return Want(apierrors.IsNotFound(err), "it is still there (error: %v)", err)
	})
}

func (f *Fixture) Logs(pod string, options v1.PodLogOptions) string {
	f.Helper()
	text, err := f.Pods.GetLogs(pod, &options).DoRaw(f.Ctx)
	if err != nil {
		f.Fatalf("read the logs of pod %s: %v: %s", pod, err, text)
	}
	return string(text)
}

func IsReady(pod *v1.Pod) bool { return HasCondition(pod, v1.PodReady) }

func HasCondition(pod *v1.Pod, kind v1.PodConditionType) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == kind && c.Status == v1.ConditionTrue })
}

// StatusOf returns the status of a container of any kind, or the zero value.
func StatusOf(pod *v1.Pod, container string) v1.ContainerStatus {
	for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
		if s.Name == container {
			return s
		}
	}
	return v1.ContainerStatus{}
}

// Restarted is met by a Ready pod whose container has been restarted so many times.
func Restarted(container string, times int32) func(*v1.Pod) bool {
	return func(pod *v1.Pod) bool { return IsReady(pod) && StatusOf(pod, container).RestartCount == times }
}

// AssertUndisturbed checks that every version of a pod since before was Ready, with the same containers. An API
// server that has restarted has lost those versions: then the last must have been Ready since the same time.
func (f *Fixture) AssertUndisturbed(before *v1.Pod) {
	f.Helper()
	last := f.Get(before.Name)
	ctx, cancel := context.WithTimeout(f.Ctx, f.WaitTimeout)
	defer cancel()
	w, err := f.Pods.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + before.Name, ResourceVersion: before.ResourceVersion})
	f.Must(err)
	defer w.Stop()
	for pod := before; pod.ResourceVersion != last.ResourceVersion; {
		event := <-w.ResultChan()
		var ok bool
		if pod, ok = event.Object.(*v1.Pod); !ok {
			if !apierrors.IsResourceExpired(apierrors.FromObject(event.Object)) {
				f.Fatalf("the history of pod %s ends early: %v", before.Name, event.Object)
			}
			if pod = last; !readySince(pod).Equal(readySince(before)) {
				f.Fatalf("pod %s was Ready since %s, and now has %+v", pod.Name, readySince(before), pod.Status)
			}
		}
		if pod.UID != before.UID || !IsReady(pod) {
			f.Fatalf("pod %s was replaced or turned unready: %+v", pod.Name, pod.Status)
		}
		for _, was := range slices.Concat(before.Status.InitContainerStatuses, before.Status.ContainerStatuses) {
			if is := StatusOf(pod, was.Name); is.ContainerID != was.ContainerID || is.RestartCount != was.RestartCount {
				f.Fatalf("container %s went from %s with %d restarts to %s with %d", was.Name, was.ContainerID, was.RestartCount, is.ContainerID, is.RestartCount)
			}
		}
	}
}

func readySince(pod *v1.Pod) time.Time {
	for _, c := range pod.Status.Conditions {
		if c.Type == v1.PodReady {
			return c.LastTransitionTime.Time
		}
	}
	return time.Time{}
}
