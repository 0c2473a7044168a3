package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/bench/apipods"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	mebi = 1 << 20
	// span is how many seconds a load that is a rate lasts.
	span = 10
)

// A load is something that a pod controls, at ten times what real pods bring or at the API's limit.
type load struct {
	name string
	// prepare runs before the agent does, and may be nil.
	prepare func(*trial, context.Context) error
	// apply fails unless it sees that the agent did the work. It removes its pods.
	apply func(*trial, context.Context) error
}

func loads() []load {
	return []load{
		{"files", (*trial).makeManyFiles, (*trial).ownMeasureAndDelete},
		{"logs", nil, (*trial).printFastAndLong},
		{"restarts", nil, (*trial).restart},
		{"edits", nil, (*trial).edit},
		{"exec", nil, (*trial).probe},
		// It comes last because an agent that cannot delete the tree would go on trying.
		{"depth", (*trial).makeDeepTree, (*trial).ownMeasureAndDelete},
	}
}

func shell(name, script string) v1.Container {
	return v1.Container{Name: name, Image: lab.Busybox, Command: []string{"sh", "-c", script}}
}

func (t *trial) pod(containers ...v1.Container) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: t.name},
		Spec:       v1.PodSpec{NodeName: t.node.Name, Containers: containers, TerminationGracePeriodSeconds: new(int64(1))},
	}
}

func (t *trial) limited(ctx context.Context, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, t.waitTimeout)
	defer cancel()
	return do(ctx)
}

// during creates a pod, waits until it has begun, does something with it, and removes it.
func (t *trial) during(ctx context.Context, pod *v1.Pod, do func(context.Context) error) error {
	if _, err := t.api.Cluster.Client.CoreV1().Pods(apipods.Namespace).Create(ctx, pod, metav1.CreateOptions{}); err != nil {
		return err
	}
	err := t.limited(ctx, func(ctx context.Context) error {
		return t.api.Await(ctx, "Running", []*v1.Pod{pod}, func(now *v1.Pod) bool { return now != nil && now.Status.Phase == v1.PodRunning })
	})
	if err == nil {
		err = t.limited(ctx, do)
	}
	return errors.Join(err, t.limited(ctx, func(ctx context.Context) error { return t.api.Remove(ctx, pod) }))
}

// printFastAndLong prints 10 MiB a second in short lines, and then as much in lines of 10 MiB, under the
// longest names that fit a log's folder. One reader follows, and another asks for the tail each second.
func (t *trial) printFastAndLong(ctx context.Context) error {
	pod := t.pod(shell(strings.Repeat("c", 63), fmt.Sprintf(`sleep 1
for i in $(seq %[1]d); do yes %[3]s | head -c %[2]d & sleep 1; wait; done
for i in $(seq %[1]d); do (head -c %[2]d /dev/zero; echo) & sleep 1; wait; done`, span*3/4, 10*mebi, strings.Repeat("x", 127))))
	pod.Name += strings.Repeat("p", 200-len(pod.Name))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	read := func(ctx context.Context, options v1.PodLogOptions) (int64, error) {
		stream, err := t.api.Cluster.Client.CoreV1().Pods(apipods.Namespace).GetLogs(pod.Name, &options).Stream(ctx)
		if err != nil {
			return 0, err
		}
		defer func() { _ = stream.Close() }()
		return io.Copy(io.Discard, stream)
	}
	return t.during(ctx, pod, func(ctx context.Context) error {
		go func() {
			for labtest.Sleep(ctx, time.Second) == nil {
				_, _ = read(ctx, v1.PodLogOptions{TailLines: new(int64(1))}) // The follower shows that logs can be read.
			}
		}()
		// What was printed and rotated before the follower came cannot reach it.
		const printed = 2 * (span * 3 / 4) * 10 * mebi
		got, err := read(ctx, v1.PodLogOptions{Follow: true})
		if err == nil && got < printed*3/4 {
			err = fmt.Errorf("the follower got %d of %d MiB", got/mebi, printed/mebi)
		}
		return err
	})
}

// restart has ten containers fail as soon as they start, each with a termination message of 10 MiB, half of them in their logs.
func (t *trial) restart(ctx context.Context) error {
	pod := t.pod()
	for i := range 10 {
		c := shell(fmt.Sprint("app-", i), fmt.Sprintf("head -c %d /dev/zero | tr '\\0' x >%s; exit 1", 10*mebi, []string{"/dev/termination-log", "&1"}[i%2]))
		c.TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
		pod.Spec.Containers = append(pod.Spec.Containers, c)
	}
	return t.during(ctx, pod, func(ctx context.Context) error {
		return t.api.Await(ctx, "restarted twice", []*v1.Pod{pod}, func(now *v1.Pod) bool {
			for _, s := range now.Status.ContainerStatuses {
				if s.RestartCount < 2 {
					return false
				}
			}
			return true
		})
	})
}

// edit changes 200 KiB of a pod's annotations and a ConfigMap of 1,000 keys and 1 MB, each ten times a
// second. The pod mounts both.
func (t *trial) edit(ctx context.Context) error {
	core := t.api.Cluster.Client.CoreV1()
	settings := &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: t.name}, Data: map[string]string{}}
	for i := range 1000 {
		settings.Data[fmt.Sprint("key-", i)] = strings.Repeat("x", 1000)
	}
	if _, err := core.ConfigMaps(apipods.Namespace).Create(ctx, settings, metav1.CreateOptions{}); err != nil {
		return err
	}
	pod := t.pod(shell("app", "until grep -q last /settings/key-0 && grep -q '^edit=.last' /own/annotations; do sleep 0.2; done"))
	pod.Annotations = map[string]string{"ballast": strings.Repeat("x", 200<<10)}
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	mount(pod, "settings", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: t.name}}})
	mount(pod, "own", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{
		Items: []v1.DownwardAPIVolumeFile{{Path: "annotations", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.annotations"}}},
	}})
	write := func(ctx context.Context, value string) error {
		_, mapErr := core.ConfigMaps(apipods.Namespace).Patch(ctx, t.name, types.MergePatchType, fmt.Appendf(nil, `{"data": {"key-0": %q}}`, value), metav1.PatchOptions{})
		_, podErr := core.Pods(apipods.Namespace).Patch(ctx, t.name, types.MergePatchType, fmt.Appendf(nil, `{"metadata": {"annotations": {"edit": %q}}}`, value), metav1.PatchOptions{})
		return errors.Join(mapErr, podErr)
	}
	return t.during(ctx, pod, func(ctx context.Context) error {
		beat := time.NewTicker(time.Second / 10)
		defer beat.Stop()
		for i := range 10 * span {
			<-beat.C
			if err := write(ctx, fmt.Sprint(i)); err != nil {
				return err
			}
		}
		// Stock looks at a ConfigMap when the pod changes, so the last edit is repeated.
		var again int
		return t.poll(ctx, "the pod to read the last edits", func(ctx context.Context) bool {
			again++
			return write(ctx, fmt.Sprint("last-", again)) == nil && t.api.Latest(pod).Status.Phase == v1.PodSucceeded
		})
	})
}

func mount(pod *v1.Pod, name string, source v1.VolumeSource) {
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
	app := &pod.Spec.Containers[0]
	app.VolumeMounts = append(app.VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
}

// probe has two commands print 10 MiB each, once a second. One of them fails.
func (t *trial) probe(ctx context.Context) error {
	command := func(then string) *v1.Probe {
		script := fmt.Sprintf("head -c %d /dev/zero; %s", 10*mebi, then)
		return &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 30, ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"sh", "-c", script}}}}
	}
	app := shell("app", fmt.Sprintf("touch /live /ready; until [ $(wc -l </live) -ge %[1]d -a $(wc -l </ready) -ge %[1]d ]; do sleep 0.5; done", span))
	app.LivenessProbe, app.ReadinessProbe = command("echo >>/live"), command("echo >>/ready; exit 1")
	pod := t.pod(app)
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	return t.during(ctx, pod, func(ctx context.Context) error {
		return t.api.Await(ctx, "probed", []*v1.Pod{pod}, func(now *v1.Pod) bool { return now.Status.Phase == v1.PodSucceeded })
	})
}
