package volumes

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// bindLocal binds the claim to a local volume.
func (f *fixture) bindLocal(path string) {
	f.claim = &v1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{UID: "claim"},
		Spec:       v1.PersistentVolumeClaimSpec{VolumeName: "pv"}, Status: v1.PersistentVolumeClaimStatus{Phase: v1.ClaimBound},
	}
	f.pv = &v1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}, Spec: v1.PersistentVolumeSpec{
		ClaimRef:               &v1.ObjectReference{UID: "claim"},
		PersistentVolumeSource: v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: path}},
	}}
}

func claimPod(uid types.UID, group int64) *v1.Pod {
	pod := podWith(uid, v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "db"}})
	pod.Spec.SecurityContext.FSGroup = &group
	return pod
}

func TestAClaimIsUsedOnlyAsItIsBound(t *testing.T) {
	for want, spoil := range map[string]func(*fixture, *v1.Pod){
		"PVC shop/db is not bound":  func(f *fixture, _ *v1.Pod) { f.claim.Status.Phase = v1.ClaimPending },
		"is being deleted":          func(f *fixture, _ *v1.Pod) { f.claim.DeletionTimestamp = new(metav1.Now()) },
		"pv is not bound to PVC":    func(f *fixture, _ *v1.Pod) { f.pv.Spec.ClaimRef.UID = "other" },
		"specified in volumeMounts": func(f *fixture, _ *v1.Pod) { f.pv.Spec.VolumeMode = new(v1.PersistentVolumeBlock) },
		"use the CSI driver iscsi.csi.k8s.io": func(f *fixture, _ *v1.Pod) {
			f.pv.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{ISCSI: &v1.ISCSIPersistentVolumeSource{}}
		},
		"shop/a-data was not created for pod": func(_ *fixture, pod *v1.Pod) {
			pod.Spec.Volumes[0].VolumeSource = v1.VolumeSource{Ephemeral: &v1.EphemeralVolumeSource{}}
		},
		"NodeAffinity check failed": func(f *fixture, _ *v1.Pod) {
			f.pv.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{
				{MatchExpressions: []v1.NodeSelectorRequirement{{Key: "disk", Operator: v1.NodeSelectorOpExists}}},
			}}}
		},
	} {
		f, pod := newFixture(t), claimPod("a", 0)
		f.bindLocal(t.TempDir())
		spoil(f, pod)
		f.wantFailure(pod, want)
	}
}

func TestFSGroupSparesLinkTargetsRunningPodsAndMatchingRoots(t *testing.T) {
	f, disk, outside := newFixture(t), t.TempDir(), t.TempDir()+"/file"
	write(t, disk+"/db/rows", "kept")
	write(t, outside, "")
	must(t, os.Symlink(outside, disk+"/link"))
	f.bindLocal(disk)
	f.pv.Annotations = map[string]string{groupAnnotation: "77"}

	first := claimPod("a", 2000)
	wantAccess(t, f.start(first)+"/db/rows", "-rw-rw---- 0:2000")
	wantAccess(t, outside, "-rw------- 0:0")
	if got := f.SupplementalGroups(first); !slices.Equal(got, []int64{77}) {
		t.Errorf("supplemental groups are %v", got)
	}
	wantAccess(t, f.start(claimPod("b", 3000))+"/db/rows", "-rw-rw---- 0:2000")
	if len(f.warnings) != 1 {
		t.Errorf("%d warnings about the other group, want one", len(f.warnings))
	}
	f.remove("a", "b")

	must(t, os.Chmod(disk+"/db/rows", 0o600))
	for _, c := range []struct {
		group int64
		want  string
	}{{2000, "-rw------- 0:2000"}, {3000, "-rw-rw---- 0:3000"}} {
		pod := claimPod("c", c.group)
		pod.Spec.SecurityContext.FSGroupChangePolicy = new(v1.FSGroupChangeOnRootMismatch)
		wantAccess(t, f.start(pod)+"/db/rows", c.want)
		f.remove("c")
	}
	wantText(t, disk+"/db/rows", "kept")
}

func TestAReadOnlyClaimCannotBeWritten(t *testing.T) {
	f, pod := newFixture(t), claimPod("a", 2000)
	f.bindLocal(t.TempDir())
	pod.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
	if err := os.WriteFile(f.start(pod)+"/file", nil, 0o600); !errors.Is(err, unix.EROFS) {
		t.Errorf("got %v, want a read-only file system", err)
	}
	f.remove("a")
}

// attachLoop returns a loop device over a file.
func attachLoop(t *testing.T, path string) string {
	out, err := exec.Command("losetup", "--find", "--show", path).Output()
	if err != nil {
		t.Skipf("needs losetup and a free loop device: %v", err)
	}
	device := strings.TrimSpace(string(out))
	t.Cleanup(func() {
		backing, _ := os.ReadFile("/sys/block/" + strings.TrimPrefix(device, "/dev/") + "/loop/backing_file")
		if strings.TrimSpace(string(backing)) == path {
			must(t, exec.Command("losetup", "--detach", device).Run())
		}
	})
	return device
}

func blankDevice(t *testing.T) string {
	image := t.TempDir() + "/image"
	write(t, image, "")
	must(t, os.Truncate(image, 16<<20))
	return attachLoop(t, image)
}

func TestALocalDeviceIsFormattedOnceAndStagedUntilItsLastPodGoes(t *testing.T) {
	f := newFixture(t)
	if _, err := exec.LookPath("mkfs.ext4"); err != nil {
		t.Skip("needs mkfs.ext4")
	}
	f.bindLocal(blankDevice(t))
	write(t, f.start(claimPod("a", 0))+"/rows", "kept")
	f.start(claimPod("b", 0))
	must(t, f.RemovePodDir("a"))
	wantText(t, f.root+"/plugins/kubernetes.io/local-volume/mounts/pv/rows", "kept")
	f.remove("b")
	wantText(t, f.start(claimPod("c", 0))+"/rows", "kept")
	f.remove("c")
}

func TestARawDeviceIsLinkedAndReleasedWithStocksLoopDevice(t *testing.T) {
	f, pod := newFixture(t), claimPod("a", 0)
	f.bindLocal(blankDevice(t))
	f.pv.Spec.VolumeMode = new(v1.PersistentVolumeBlock)
	pod.Spec.Containers[0] = v1.Container{Name: "app", VolumeDevices: []v1.VolumeDevice{{Name: "data", DevicePath: "/dev/data"}}}
	if target, err := os.Readlink(f.start(pod)); target != f.pv.Spec.Local.Path {
		t.Errorf("the link leads to %q (%v)", target, err)
	}
	records := f.root + "/plugins/kubernetes.io~local-volume/volumeDevices/pv"
	attachLoop(t, records+"/a")
	f.remove("a")
	wantAbsent(t, records)
	// The kernel detaches a loop device only when its last reader, such as udev, has closed it.
	if out, _ := exec.Command("losetup", "--noheadings", "--output", "AUTOCLEAR", "--associated", f.pv.Spec.Local.Path).Output(); strings.Contains(string(out), "0") {
		t.Error("the loop device over the record is still attached")
	}
}

func TestAPodKeepsItsVolumeWhenTheNodeNoLongerMatches(t *testing.T) {
	f := newFixture(t)
	f.bindLocal(t.TempDir())
	f.start(claimPod("a", 0))
	f.pv.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{
		{MatchExpressions: []v1.NodeSelectorRequirement{{Key: "disk", Operator: v1.NodeSelectorOpExists}}},
	}}}
	f.restart()
	f.start(claimPod("a", 0))
	f.wantFailure(claimPod("b", 0), "NodeAffinity check failed")
}

func TestAClaimRecordKeepsItsFormat(t *testing.T) {
	path := filepath.Join(t.TempDir(), "data")
	must(t, writeClaimRecord(path, &mountedVolume{
		Claim: "c", Name: "n", Path: "/p", Mounts: []string{"/m"}, Device: true, ReadOnly: true, Relabel: true, OnHost: true, Group: new(int64(7)), ephemeral: true,
	}))
	wantText(t, path, `{"claim":"c","name":"n","path":"/p","mounts":["/m"],"device":true,"readOnly":true,"relabel":true,"onHost":true,"group":7}`)
}
