package volumes

import (
	"errors"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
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
	if f.check(s, nil); len(f.refreshes) != 1 {
		t.Fatal("the pod was not woken for a device that has grown")
	}
	f.start(pod)
	var stat unix.Statfs_t
	must(t, errors.Join(ready.upkeep.wait(t.Context()), unix.Statfs(dir, &stat)))
	if size := stat.Blocks * uint64(stat.Bsize) >> 20; size < 560 || f.claim.Status.Capacity.Storage().String() != "640Mi" {
		t.Errorf("the file system has %d MiB, and the claim says %v", size, f.claim.Status.Capacity.Storage())
	}
	if f.check(s, nil); len(f.refreshes) != 1 {
		t.Error("the pod was woken again")
	}
	f.remove("a")
}
