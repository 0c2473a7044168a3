package volumes

import (
	"errors"
	"os"
	"os/exec"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/internal/inotify"
)

// It uses XFS, which unlike ext4 grows without CAP_SYS_RESOURCE.
func TestALocalDevicesFileSystemFollowsItsPersistentVolume(t *testing.T) {
	f, pod, image := newFixture(t), claimPod("a", 0), t.TempDir()+"/image"
	if _, err := exec.LookPath("mkfs.xfs"); err != nil {
		t.Skip("needs mkfs.xfs")
	}
	write(t, image, "")
	must(t, os.Truncate(image, 320<<20))
	device := attachLoop(t, image)
	f.bindLocal(device)
	f.pv.Spec.Local.FSType = new("xfs")
	f.pv.Spec.Capacity = v1.ResourceList{v1.ResourceStorage: resource.MustParse("320Mi")}
	f.claim.Status.Capacity = f.pv.Spec.Capacity.DeepCopy()
	dir := f.start(pod)

	must(t, errors.Join(os.Truncate(image, 640<<20), exec.Command("losetup", "--set-capacity", device).Run()))
	f.pv.Spec.Capacity[v1.ResourceStorage] = resource.MustParse("640Mi")
	s, ready := f.find("a", "data")
	if f.check(s, &inotify.Watcher[*volumeState]{}); len(f.refreshes) != 1 {
		t.Fatal("the pod was not woken for a device that has grown")
	}
	f.start(pod)
	var stat unix.Statfs_t
	must(t, errors.Join(ready.resync.wait(t.Context()), unix.Statfs(dir, &stat)))
	if size := stat.Blocks * uint64(stat.Bsize) >> 20; size < 560 || f.claim.Status.Capacity.Storage().String() != "640Mi" {
		t.Errorf("the file system has %d MiB, and the claim says %v", size, f.claim.Status.Capacity.Storage())
	}
	if f.check(s, &inotify.Watcher[*volumeState]{}); len(f.refreshes) != 1 {
		t.Error("the pod was woken again")
	}
	f.remove("a")
}

func TestACapacityRaisedAfterARestartIsRecordedWhenThePodIsAnnotated(t *testing.T) {
	f, pod := newFixture(t), claimPod("a", 0)
	f.bindLocal(t.TempDir())
	f.pv.Spec.Capacity = v1.ResourceList{v1.ResourceStorage: resource.MustParse("1Gi")}
	f.claim.Status.Capacity = f.pv.Spec.Capacity.DeepCopy()
	f.start(pod)
	f.restart()
	f.start(pod)
	f.pv.Spec.Capacity[v1.ResourceStorage] = resource.MustParse("2Gi")
	pod = pod.DeepCopy()
	pod.Annotations = map[string]string{"expand": "now"}
	f.start(pod)
	_, ready := f.find("a", "data")
	must(t, ready.resync.wait(t.Context()))
	if got := f.claim.Status.Capacity.Storage().String(); got != "2Gi" {
		t.Errorf("the claim says %s, want 2Gi", got)
	}
}

func TestALocalVolumeIsReadAgainEveryFiveMinutes(t *testing.T) {
	f, pod := newFixture(t), claimPod("a", 0)
	f.bindLocal(t.TempDir())
	f.pv.Spec.Capacity = v1.ResourceList{v1.ResourceStorage: resource.MustParse("1Gi")}
	f.claim.Status.Capacity = f.pv.Spec.Capacity.DeepCopy()
	f.start(pod)
	f.restart()
	f.start(pod)
	_, ready := f.find("a", "data")
	for _, size := range []string{"2Gi", "3Gi"} {
		if wait := time.Until(ready.resync.next()); wait > 5*time.Minute {
			t.Fatalf("it is next read in %s", wait)
		}
		f.pv.Spec.Capacity[v1.ResourceStorage] = resource.MustParse(size)
		ready.resync.due.Store(new(time.Now()))
		f.start(pod)
		must(t, ready.resync.wait(t.Context()))
		if got := f.claim.Status.Capacity.Storage().String(); got != size {
			t.Errorf("the claim says %s, want %s", got, size)
		}
	}
}
