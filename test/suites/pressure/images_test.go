package pressure

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

// leaveImage puts an unused image on the node. Packed and unpacked, it takes twice its size.
func (f *fixture) leaveImage(name string, size int64) (image string) {
	f.Helper()
	ballast := filepath.Join(f.TempDir(), "ballast")
	f.Must(os.WriteFile(ballast, make([]byte, size), 0o644))
	_, err := cluster.PushImage(name+":1", registry.Config{}, registry.Layer{"ballast": {Source: ballast}})
	f.Must(err)
	pod := f.pod("user", labtest.Idle)
	image = "registry.lab/" + name + ":1"
	pod.Spec.Containers[0].Image = image
	f.Start(pod)
	f.awaitImage(image, true)
	f.Delete(pod.Name, 1)
	f.AwaitGone(pod.Name)
	f.Eventually("the image's container to go", func() error {
		_, containers := f.InRuntime(f.node, pod)
		return labtest.Want(len(containers) == 0, "%d are left", len(containers))
	})
	return image
}

func (f *fixture) awaitImage(name string, present bool) {
	f.Helper()
	f.Eventually("the Node's list of images", func() error {
		images := f.stored().Status.Images
		listed := slices.ContainsFunc(images, func(i v1.ContainerImage) bool { return slices.Contains(i.Names, name) })
		return labtest.Want(listed == present, "want %s present: %t, and it has %v", name, present, images)
	})
}

func TestUnusedImagesGoBeforeAnyPod(t *testing.T) {
	f := begin(t, usual)
	image := f.leaveImage("large", 80*mi)
	writer := f.Start(f.pod("writer", then("fallocate -l 170M /scratch/file")))
	f.awaitCondition(v1.NodeDiskPressure, v1.ConditionTrue)
	f.awaitImage(image, false)
	f.awaitCondition(v1.NodeDiskPressure, v1.ConditionFalse)
	f.awaitImage(lab.Pause, true)
	f.awaitImage(lab.Busybox, true)
	f.assertSpared(writer)
}

func TestImagesAreCollectedAboveTheHighThreshold(t *testing.T) {
	f := begin(t, usual)
	image := f.leaveImage("medium", 20*mi)
	f.Must(f.node.Stop(f.Ctx))
	f.start(usual + "imageGCHighThresholdPercent: 5\nimageGCLowThresholdPercent: 1")
	f.awaitImage(image, false)
	f.awaitImage(lab.Pause, true)
	f.awaitImage(lab.Busybox, true)
	f.assertSpared()
}
