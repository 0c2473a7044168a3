package volumes

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func withSubPath(pod *v1.Pod, path string) *v1.Pod {
	pod = pod.DeepCopy()
	pod.Spec.Containers[0].VolumeMounts[0].SubPath = path
	return pod
}

func TestSubPathExprExpandsOrRefuses(t *testing.T) {
	env := map[string]string{"POD": "web", "EMPTY": "", "UP": "..", "ROOT": "/etc"}
	for expression, want := range map[string]string{
		"logs/$(POD)/$(POD)": "logs/web/web", "$$(POD)": "$(POD)", "a$b$": "a$b$", "$(POD": "$(POD", "a..b": "a..b",
		"$(EMPTY)": "", "$(UNSET)/x": "", "a/$(UP)": "", "$(ROOT)": "",
	} {
		if got, err := subPathOf(&v1.VolumeMount{SubPathExpr: expression}, env); got != want || (err != nil) != (want == "") {
			t.Errorf("%s = %q, %v; want %q", expression, got, err, want)
		}
	}
}

func TestAConfigMapSubPathIsBoundAgainAfterAChange(t *testing.T) {
	f, pod := newFixture(t), withSubPath(configMapPod(), "key")
	wantText(t, f.start(pod), "one")
	f.config = map[string]string{"key": "two"}
	f.start(pod)
	wantText(t, f.root+"/pods/a/volume-subpaths/data/app/0", "two")
	f.config = map[string]string{"key": "three"}
	_, err := f.Sync(t.Context(), pod)
	must(t, err)
	f.remove("a")
}

func TestAMissingSubPathGetsTheVolumesModeAndStaysPinned(t *testing.T) {
	f, pod := newFixture(t), emptyDirPod()
	pod.Spec.SecurityContext.FSGroup = new(int64(2000))
	dir, outside := f.start(pod), t.TempDir()
	bound := f.start(withSubPath(pod, "x/y"))
	wantAccess(t, bound, "dgrwxrwxrwx 0:2000")
	write(t, dir+"/x/y/file", "inside")
	write(t, outside+"/y/file", "outside")
	must(t, errors.Join(os.Rename(dir+"/x", dir+"/moved"), os.Symlink(outside, dir+"/x")))
	wantText(t, bound+"/file", "inside")

	must(t, errors.Join(os.Symlink("..", dir+"/up"), os.RemoveAll(dir+"/moved")))
	for _, path := range []string{"x/y", "x/new", "up"} {
		f.wantFailure(withSubPath(pod, path), "failed to prepare subPath")
	}
	wantAbsent(t, outside+"/new")
	f.remove("a")
	wantText(t, outside+"/y/file", "outside")
}

func TestAHostPathSubPathMayUseAbsoluteLinksThatStayInside(t *testing.T) {
	f, host := newFixture(t), t.TempDir()
	write(t, host+"/run/file", "kept")
	must(t, errors.Join(os.Symlink(host+"/run", host+"/in"), os.Symlink(t.TempDir(), host+"/out")))
	pod := podWith("a", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: host}})
	f.wantFailure(withSubPath(pod, "out"), "outside the volume")
	wantText(t, f.start(withSubPath(pod, "in"))+"/file", "kept")
	f.remove("a")
	wantText(t, host+"/run/file", "kept")
}

func TestASubPathExprCannotOutgrowAPath(t *testing.T) {
	mount := &v1.VolumeMount{SubPathExpr: strings.Repeat("$(A)", 100)}
	if path, err := subPathOf(mount, map[string]string{"A": strings.Repeat("a", 100)}); err == nil || !strings.Contains(err.Error(), "more than 4096 bytes") {
		t.Errorf("got %d bytes and %v, want a refusal", len(path), err)
	}
}

func TestASubPathAtAnAutomountPointGetsWhatItMounts(t *testing.T) {
	f := newFixture(t)
	host := f.root + "/host"
	must(t, os.Mkdir(host, 0o755))
	// The kernel's debugfs has an automount point that needs no daemon.
	var stat unix.Statx_t
	if unix.Mount("none", host, "debugfs", 0, "") != nil ||
		unix.Statx(unix.AT_FDCWD, host+"/tracing", unix.AT_NO_AUTOMOUNT, 0, &stat) != nil || stat.Attributes&unix.STATX_ATTR_AUTOMOUNT == 0 {
		t.Skip("needs debugfs with its automount point for tracefs")
	}
	pod := podWith("a", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: host}})
	pod.Spec.Containers[0].VolumeMounts[0].SubPath = "tracing"
	// A bound automount point would mount for itself when entered, so ask the mount table.
	target := f.start(pod)
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(target))
	if err != nil || len(mounts) != 1 || mounts[0].FSType != "tracefs" {
		t.Errorf("%s is not a mount of tracefs (%v)", target, err)
	}
}

func TestCopiesForSubPathsAreBoundedByThePodsMemoryLimit(t *testing.T) {
	// It has 16 copies, so an equal share would be half of the largest key.
	smallPod := func(items ...v1.KeyToPath) *v1.Pod {
		pod := withSubPath(configMapPod(items...), dataLink)
		pod.Spec.Resources = &v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceMemory: resource.MustParse("8Mi")}}
		for i := range 15 {
			pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: fmt.Sprint(i), VolumeMounts: pod.Spec.Containers[0].VolumeMounts})
		}
		return pod
	}
	repeat := func(key string, n int) (items []v1.KeyToPath) {
		for i := range n {
			items = append(items, v1.KeyToPath{Key: key, Path: fmt.Sprint(i)})
		}
		return items
	}
	f := newFixture(t)
	f.config = map[string]string{"big": strings.Repeat("x", 1<<20), "tiny": "x"}
	var stat unix.Statfs_t
	must(t, unix.Statfs(f.start(smallPod()), &stat))
	if size := int64(stat.Blocks) * int64(stat.Bsize); size != minCopyLimit {
		t.Errorf("the copy is on a tmpfs of %d bytes, want %d", size, minCopyLimit)
	}
	for _, items := range [][]v1.KeyToPath{repeat("big", 5), repeat("tiny", 1100)} {
		f.remove("a")
		f.wantFailure(smallPod(items...), "copies for subPaths")
	}
}

func TestASubPathWhoseMountHasGoneStaleIsBoundAgain(t *testing.T) {
	f, pod := newFixture(t), withSubPath(podWith("a", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}), "part")
	target := f.start(pod)
	write(t, target+"/rows", "kept")
	// A FUSE mount whose server is gone fails every call, as a stale NFS mount does.
	server, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if err != nil {
		t.Skip("needs FUSE:", err)
	}
	must(t, unix.Unmount(target, 0))
	err = unix.Mount("gone", target, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", server.Fd()))
	must(t, errors.Join(err, server.Close()))
	if _, err := os.Stat(target); !errors.Is(err, unix.ENOTCONN) {
		t.Fatalf("the mount is not stale: %v", err)
	}
	wantText(t, f.start(pod)+"/rows", "kept")
	f.remove("a")
}
