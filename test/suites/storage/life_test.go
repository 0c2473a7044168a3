package storage

import (
	"regexp"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/csi/loop"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

func TestVolumeIsInUseFromBeforeItsStageUntilAfterItsUnstage(t *testing.T) {
	f := parallel(t)
	v := f.provision(files("data"))
	attaching := f.hold(v, "ControllerPublishVolume", loop.After)
	staging, unstaging := f.hold(v, stage, loop.Before), f.hold(v, unstage, loop.After)
	f.use(v, user("user", node1, v))

	f.awaitReached(attaching)
	f.Throughout(time.Second, func() error {
		return labtest.Want(!staging.Reached(), "it is staged before its VolumeAttachment says attached")
	})
	f.Must(attaching.Release())

	f.awaitReached(staging)
	f.Must(labtest.Want(f.inUse(node1, v), "it is staged before the Node reports it in use"))
	f.Must(staging.Release())
	f.awaitMounted(v)

	f.deleteUsers(v, 5)
	f.awaitReached(unstaging)
	f.Throughout(time.Second, func() error {
		return labtest.Want(f.inUse(node1, v), "the Node gave it up before NodeUnstageVolume returned")
	})
	f.Must(unstaging.Release())
	f.awaitReleased(v)
}

func TestPodsThatShareAVolumeShareItsStage(t *testing.T) {
	f := parallel(t)
	v := f.provision(files("data"))
	f.use(v, user("first", node1, v))
	first := f.awaitMounted(v)

	reader := labtest.NewPod("reader", node1, labtest.Shell("app", labtest.Idle))
	reader.Spec.Volumes = []v1.Volume{v.Source()}
	reader.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
	reader.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: v.Claim, MountPath: "/data"}, {Name: v.Claim, MountPath: "/mark", SubPath: "mark"}}
	reader = f.Await(f.use(v, reader).Name, "is Ready", labtest.IsReady)
	f.Delete(first.Name, 5)
	f.AwaitGone(first.Name)

	f.Must(f.Prints(reader, "cat /mark; touch /data/new 2>/dev/null || echo refused", "first\nrefused")())
	f.assertCalls(v, stage, 1)
	f.assertCalls(v, unstage, 0)
	f.release(v)
}

func TestSummaryHasTheDriversMeasureOfAVolume(t *testing.T) {
	f := parallel(t)
	v := f.provision(files("data"))
	f.use(v, user("user", node1, v))
	f.awaitMounted(v)
	if size := *f.awaitStats(node1, v.Claim).CapacityBytes; size < 8<<20 || size > 16<<20 {
		t.Errorf("a volume of 16 MiB has a capacity of %d bytes", size)
	}
	f.release(v)
}

func TestImageVolumeShowsTheImagesFilesReadOnly(t *testing.T) {
	f := parallel(t)
	_, err := cluster.PushImage("storage/model:1", registry.Config{}, registry.Layer{"model/weights": {Text: "heavy\n"}})
	f.Must(err)
	app := labtest.Shell("app", labtest.Idle)
	app.VolumeMounts = []v1.VolumeMount{{Name: "model", MountPath: "/whole"}, {Name: "model", MountPath: "/part", SubPath: "model"}}
	pod := labtest.NewPod("user", node1, app)
	pod.Spec.Volumes = []v1.Volume{{Name: "model", VolumeSource: v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: "registry.lab/storage/model:1"}}}}
	pod = f.Start(pod)
	f.Must(f.Prints(pod, "cat /whole/model/weights /part/weights; touch /whole/new 2>/dev/null || echo refused", "heavy\nheavy\nrefused")())
}

func TestUnsupportedKindIsNamedWithItsCSIDriver(t *testing.T) {
	f := parallel(t)
	app := labtest.Shell("app", labtest.Idle)
	app.VolumeMounts = []v1.VolumeMount{{Name: "disk", MountPath: "/data"}}
	pod := labtest.NewPod("user", node1, app)
	pod.Spec.Volumes = []v1.Volume{{Name: "disk", VolumeSource: v1.VolumeSource{
		ISCSI: &v1.ISCSIVolumeSource{TargetPortal: "127.0.0.1:3260", IQN: "iqn.2001-04.test.keelson:disk"},
	}}}
	message := f.AwaitEvent(f.Create(pod).Name, "FailedMount", "").Message
	if !regexp.MustCompile(`(?i)\biscsi\b.*\bcsi\b`).MatchString(message) {
		t.Errorf("the event says %q, want the kind and then the CSI driver to use", message)
	}
}
