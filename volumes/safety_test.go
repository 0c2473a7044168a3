package volumes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/safepath"
	"keelson/volumes/internal/disk"
)

// blockPod makes the volume a raw one, and returns a pod that takes it.
func (c *cluster) blockPod(uid types.UID) *v1.Pod {
	write(c.t, c.data+"/rows", "kept")
	c.pv.Spec.VolumeMode = new(v1.PersistentVolumeBlock)
	pod := claimPod(uid, 0)
	pod.Spec.Containers[0] = v1.Container{Name: "app", VolumeDevices: []v1.VolumeDevice{{Name: "data", DevicePath: "/dev/data"}}}
	return pod
}

func TestAVolumeStaysInUseWhileItIsMountedElsewhere(t *testing.T) {
	c, backup := newCluster(newFixture(t)), t.TempDir()
	must(t, disk.Bind(c.start(claimPod("a", 0)), backup))
	must(t, c.RemovePodDir("a"))
	c.wantCalls("Stage", "Publish", "Unpublish")
	c.until("the volume was still in use", func() bool { return len(c.node.Status.VolumesInUse) == 1 })
	must(t, safepath.Unmount(backup))
	close(c.settled)
	c.wantClean()
	c.wantCalls("Unstage")
}

func TestAVolumeWithCorruptVolDataIsStillUnstaged(t *testing.T) {
	c := newCluster(newFixture(t))
	c.start(claimPod("a", 0))
	records, err := filepath.Glob(c.root + "/plugins/kubernetes.io/csi/*/*/vol_data.json")
	must(t, errors.Join(err, os.Truncate(records[0], 0)))
	c.boot()
	c.register()
	c.wantClean("a")
	c.wantCalls("Stage", "Publish", "Unpublish", "Unstage")
}

func TestARawVolumeWithCorruptVolDataKeepsItsDriversFiles(t *testing.T) {
	c := newCluster(newFixture(t))
	c.start(c.blockPod("a"))
	devices := c.root + "/plugins/kubernetes.io/csi/volumeDevices"
	must(t, errors.Join(safepath.Unmount(devices+"/staging/pv"), os.Truncate(devices+"/pv/data/vol_data.json", 0)))
	write(t, devices+"/staging/pv/session", "the driver's")
	c.boot()
	wantText(t, devices+"/staging/pv/session", "the driver's")
}

// An ephemeral container can ask for a volume that its running pod has not had so far.
func TestARunningPodIsNotGivenAVolumeThatWasNeverMounted(t *testing.T) {
	c, pod := newCluster(newFixture(t)), claimPod("a", 0)
	write(t, c.data+"/rows", "kept")
	pod.Status.ContainerStatuses = []v1.ContainerStatus{{State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}}
	c.edit(func() { c.failures["Publish"] = status.Error(codes.DeadlineExceeded, "slow") })
	c.wantFailure(pod, "slow")
	c.wantFailure(pod, "slow")
	c.edit(func() { clear(c.failures) })
	wantText(t, c.start(pod)+"/rows", "kept")
}

func TestAnInlineVolumeCannotTakeThePlaceOfAPersistentOne(t *testing.T) {
	c, pod := newCluster(newFixture(t)), claimPod("a", 0)
	c.edit(func() {
		c.settings.VolumeLifecycleModes = append(c.settings.VolumeLifecycleModes, storagev1.VolumeLifecycleEphemeral)
	})
	c.edit(func() { c.failures["Publish"] = status.Error(codes.Internal, "no luck") })
	c.wantFailure(pod, "no luck")
	pod.Spec.Volumes[0] = v1.Volume{Name: "pv", VolumeSource: v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: driverName}}}
	pod.Spec.Containers[0].VolumeMounts[0].Name = "pv"
	c.wantFailure(pod, "is taken by the volume "+uniqueName)
	c.wantClean("a")
}

func TestARawVolumeWaitsForAnEarlierOneOfItsName(t *testing.T) {
	c := newCluster(newFixture(t))
	c.start(c.blockPod("a"))
	c.pv.Spec.CSI = &v1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: "other"}
	c.wantFailure(c.blockPod("b"), "an earlier volume of this name")
	c.wantClean("b", "a")
}

func TestMappingARawVolumeRecordsAnEvent(t *testing.T) {
	c := newCluster(newFixture(t))
	pod := c.blockPod("a")
	c.edit(func() { c.failures["Publish"] = status.Error(codes.Internal, "no luck") })
	_, err := c.tryStart(pod)
	if failed, ok := errors.AsType[*Error](err); !ok || !failed.Device || len(c.normalEvents) > 0 {
		t.Errorf("got %v and %d events, want only a failure to map", err, len(c.normalEvents))
	}
	c.edit(func() { clear(c.failures) })
	c.start(pod)
	if c.start(pod); len(c.normalEvents) != 1 || <-c.normalEvents != "SuccessfulMountVolume" {
		t.Error("want one SuccessfulMountVolume event")
	}
}

func TestAHungDriverDoesNotKeepTheAgentFromStopping(t *testing.T) {
	c := newCluster(newFixture(t))
	c.start(claimPod("a", 0))
	ctx, stop := context.WithCancel(t.Context())
	thaw := make(chan struct{})
	c.edit(func() { c.onCall = func() { stop(); <-thaw } })
	if err := c.TearDown(ctx, "a"); !strings.Contains(fmt.Sprint(err), "canceled") {
		t.Errorf("got %v, want a cancellation", err)
	}
	close(thaw)
	c.wantClean("a")
}
