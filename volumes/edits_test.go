package volumes

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

func TestSubPathsKeepOneWholeVersionThroughEdits(t *testing.T) {
	f := newFixture(t)
	pod := configMapPod(v1.KeyToPath{Key: "key", Path: "conf/a"}, v1.KeyToPath{Key: "key", Path: "conf/b"}, v1.KeyToPath{Key: "key", Path: "top"})
	pod.Spec.SecurityContext.FSGroup = new(int64(2000))
	whole := pod.Spec.Containers[0].VolumeMounts[0]
	for _, path := range []string{"conf", "top", "..data/conf/b", "absent"} {
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, v1.VolumeMount{Name: "data", MountPath: "/" + path, SubPath: path})
	}
	pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: "other", VolumeMounts: []v1.VolumeMount{whole}})
	f.start(pod)
	for _, version := range []string{"one", "two", "three"} {
		paths := f.mustMount(pod)
		f.config = map[string]string{"key": map[string]string{"one": "two", "two": "three"}[version]}
		f.restart()
		_, err := f.Sync(t.Context(), pod)
		must(t, err)
		for _, path := range []string{paths[1] + "/a", paths[1] + "/b", paths[2], paths[3]} {
			wantText(t, path, version)
			wantAccess(t, path, "-rw-r--r-- 0:2000")
		}
		wantAccess(t, paths[4], "dgrwxrwxrwx 0:2000")
		if err := os.Remove(paths[1] + "/a"); !errors.Is(err, unix.EROFS) {
			t.Errorf("removing a file of the copy gives %v", err)
		}
		// The runtime mounts a path in this way, which the kernel refuses for a deleted file.
		must(t, errors.Join(unix.Mount(paths[2], paths[3], "", unix.MS_BIND, ""), unix.Unmount(paths[3], 0)))
		versions, globErr := filepath.Glob(paths[0] + "/..2*")
		mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(f.root))
		if err := errors.Join(globErr, err); err != nil || len(versions) != 1 || len(mounts) != 4 {
			t.Errorf("there are %d versions and %d mounts (%v), want one, and one for each subPath", len(versions), len(mounts), err)
		}
	}
	f.remove("a")
}

func TestAKeyThatASubPathLackedAppearsLater(t *testing.T) {
	f, pod := newFixture(t), withSubPath(configMapPod(), "late")
	f.start(pod)
	f.config = map[string]string{"late": "here"}
	wantText(t, f.start(pod), "here")
	wantText(t, f.root+"/pods/a/volumes/kubernetes.io~configmap/data/late", "here")
}

func TestAnEphemeralContainerDoesNotTakeTheTokenFromItsOwner(t *testing.T) {
	f, pod := newFixture(t), tokenPod()
	pod.Spec.Volumes[0].Projected.DefaultMode = new(int32(0o400))
	pod.Spec.Containers[0].SecurityContext = &v1.SecurityContext{RunAsUser: new(int64(1000))}
	f.start(pod)
	pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug"}}}
	f.token = "two"
	token := f.start(pod) + "/token"
	wantAccess(t, token, "-rw------- 1000:0")

	// This is how an earlier agent may have left it.
	must(t, errors.Join(os.Chown(token, 0, 0), os.Chmod(token, 0o400)))
	f.restart()
	wantAccess(t, f.start(pod)+"/token", "-rw------- 1000:0")
}

func TestAVolumeKeepsItsImmutableObject(t *testing.T) {
	f, pod := newFixture(t), configMapPod()
	f.immutable = true
	f.start(pod)
	f.config = map[string]string{"key": "made again"}
	wantText(t, f.start(pod)+"/key", "one")
	pod = configMapPod()
	pod.UID = "b"
	wantText(t, f.start(pod)+"/key", "made again")
}

func TestAFloodOfEditsIsWrittenAtABoundedRateAndTheLastArrives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, pod := newFixture(t), configMapPod()
		dir := f.start(pod)
		var versions []string
		var next time.Time
		for i := range 200 {
			time.Sleep(10 * time.Millisecond)
			f.config = map[string]string{"key": fmt.Sprint(i)}
			var err error
			next, err = f.Sync(t.Context(), pod)
			version, linkErr := os.Readlink(dir + "/..data")
			must(t, errors.Join(err, linkErr))
			versions = append(versions, version)
		}
		if n := len(slices.Compact(versions)); n > refreshBurst+2 {
			t.Errorf("%d versions were written in two seconds", n)
		}
		for ; !next.IsZero(); next, _ = f.Sync(t.Context(), pod) {
			time.Sleep(time.Until(next))
		}
		wantText(t, dir+"/key", "199")
	})
}

func TestEmptyAndDeepFilesAreBoundedToo(t *testing.T) {
	f := newFixture(t)
	f.wantFailure(configMapPod(v1.KeyToPath{Key: "key", Path: strings.Repeat("a/", maxDepth) + "key"}), "more than 128 elements")
	pod := configMapPod()
	pod.Spec.Volumes = append(pod.Spec.Volumes, make([]v1.Volume, 1023)...)
	for i := range 1000 {
		f.config[fmt.Sprint(i)] = ""
	}
	f.wantFailure(pod, "512 MiB")
}
