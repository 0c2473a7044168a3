package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/bench/apipods"
	"keelson/test/harness/labtest"
)

// editSamples is how many pods each have their ConfigMap edited.
const editSamples = 3

func settingsOf(pod *v1.Pod, value string) *v1.ConfigMap {
	return &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Data: map[string]string{"key": value}}
}

// beginEdit starts pods that each mount a ConfigMap, and edits those. It returns the wait for the last file.
func (c *candidate) beginEdit(ctx context.Context) (func() error, error) {
	var readers []*v1.Pod
	for range editSamples {
		pod := c.plainPod()
		pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "settings", MountPath: "/settings"}}
		pod.Spec.Volumes = []v1.Volume{{Name: "settings", VolumeSource: v1.VolumeSource{
			ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: pod.Name}},
		}}}
		if _, err := c.api.Cluster.Client.CoreV1().ConfigMaps(apipods.Namespace).Create(ctx, settingsOf(pod, "old"), metav1.CreateOptions{}); err != nil {
			return nil, err
		}
		readers = append(readers, pod)
	}
	if err := c.start(ctx, none, readers...); err != nil {
		return nil, err
	}
	err := labtest.Sleep(ctx, settle)
	var edits errgroup.Group
	for _, reader := range readers {
		edits.Go(func() error {
			return c.time(ctx, edit, func(ctx context.Context) error { return c.edit(ctx, reader) })
		})
		err = errors.Join(err, labtest.Sleep(ctx, 200*time.Millisecond))
	}
	return func() error {
		if err := edits.Wait(); err != nil {
			return err
		}
		return c.remove(ctx, none, readers...)
	}, err
}

func (c *candidate) edit(ctx context.Context, reader *v1.Pod) error {
	began := time.Now()
	file := c.node.Path(fmt.Sprintf("/var/lib/kubelet/pods/%s/volumes/kubernetes.io~configmap/settings/key", c.api.Latest(reader).UID))
	if _, err := c.api.Cluster.Client.CoreV1().ConfigMaps(apipods.Namespace).Update(ctx, settingsOf(reader, "new"), metav1.UpdateOptions{}); err != nil {
		return err
	}
	for {
		// A read can fail at the instant of the swap.
		text, readErr := os.ReadFile(file)
		if string(text) == "new" {
			return nil
		}
		// This errs by a hundredth, and does not weigh on what is timed meanwhile.
		if err := labtest.Sleep(ctx, max(time.Since(began)/100, time.Millisecond)); err != nil {
			return fmt.Errorf("wait for a ConfigMap edit: %w", errors.Join(err, readErr))
		}
	}
}
