package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"keelson/test/lab"
)

// patience limits each wait.
const patience = 3 * time.Minute

// newPod describes an ordinary pod, with its network and its token, that is bound to the node.
func (b *bench) newPod() *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("pod-", b.names.Add(1))},
		Spec:       v1.PodSpec{NodeName: b.node.Name, Containers: []v1.Container{{Name: "app", Image: lab.Pause}}},
	}
}

// timeUntil returns the time from the start of a request until a watch of the pod shows its outcome.
func (b *bench) timeUntil(ctx context.Context, name string, request func() error, outcome func(watch.Event) bool) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	w, err := b.api.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + name, ResourceVersion: "0"})
	if err != nil {
		return 0, err
	}
	defer w.Stop()
	began := time.Now()
	if err := request(); err != nil {
		return 0, err
	}
	for event := range w.ResultChan() {
		if outcome(event) {
			return time.Since(began), nil
		}
	}
	return 0, cmp.Or(ctx.Err(), errors.New("the watch ended"))
}

func (b *bench) start(ctx context.Context, pod *v1.Pod) (created *v1.Pod, took time.Duration, err error) {
	took, err = b.timeUntil(ctx, pod.Name, func() (err error) {
		created, err = b.api.Create(ctx, pod, metav1.CreateOptions{})
		return err
	}, func(event watch.Event) bool {
		seen, ok := event.Object.(*v1.Pod)
		return ok && slices.ContainsFunc(seen.Status.Conditions, func(c v1.PodCondition) bool {
			return c.Type == v1.PodReady && c.Status == v1.ConditionTrue
		})
	})
	if err != nil {
		return nil, 0, fmt.Errorf("start pod %s: %w", pod.Name, err)
	}
	return created, took, nil
}

func (b *bench) remove(ctx context.Context, pod *v1.Pod) (time.Duration, error) {
	took, err := b.timeUntil(ctx, pod.Name,
		func() error { return b.api.Delete(ctx, pod.Name, metav1.DeleteOptions{}) },
		func(event watch.Event) bool { return event.Type == watch.Deleted })
	if err != nil {
		return 0, fmt.Errorf("delete pod %s: %w", pod.Name, err)
	}
	return took, nil
}

func settingsOf(pod *v1.Pod, value string) *v1.ConfigMap {
	return &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Data: map[string]string{"key": value}}
}

// startReader starts a pod that mounts a ConfigMap of its own name, and lets the agent come to rest.
func (b *bench) startReader(ctx context.Context) (*v1.Pod, error) {
	pod := b.newPod()
	if _, err := b.cluster.Client.CoreV1().ConfigMaps(namespace).Create(ctx, settingsOf(pod, "old"), metav1.CreateOptions{}); err != nil {
		return nil, err
	}
	pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "settings", MountPath: "/settings"}}
	pod.Spec.Volumes = []v1.Volume{{Name: "settings", VolumeSource: v1.VolumeSource{
		ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: pod.Name}},
	}}}
	pod, _, err := b.start(ctx, pod)
	if err != nil {
		return nil, err
	}
	return pod, sleep(ctx, rest)
}

func (b *bench) timeEdit(ctx context.Context, reader *v1.Pod, into *figures) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	file := b.node.Path(fmt.Sprintf("/var/lib/kubelet/pods/%s/volumes/kubernetes.io~configmap/settings/key", reader.UID))
	began := time.Now()
	if _, err := b.cluster.Client.CoreV1().ConfigMaps(namespace).Update(ctx, settingsOf(reader, "new"), metav1.UpdateOptions{}); err != nil {
		return err
	}
	for {
		// A read can fail at the instant of the swap.
		text, readErr := os.ReadFile(file)
		waited := time.Since(began)
		if string(text) == "new" {
			into.edit = append(into.edit, waited.Seconds())
			return nil
		}
		// This errs by a hundredth, and does not weigh on what is timed meanwhile.
		if err := sleep(ctx, max(waited/100, time.Millisecond)); err != nil {
			return fmt.Errorf("wait for a ConfigMap edit: %w", errors.Join(err, readErr))
		}
	}
}
