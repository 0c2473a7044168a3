package volumes

import (
	"context"
	"errors"
	"os"
	"testing"
	"testing/synctest"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/internal/safepath"
)

func emptyDirPod() *v1.Pod {
	return podWith("a", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
}

func TestAnEmptyDirKeepsThePodsChangesAcrossARestart(t *testing.T) {
	f, pod := newFixture(t), emptyDirPod()
	dir := f.start(pod)
	wantAccess(t, dir, "drwxrwxrwx 0:0")
	must(t, os.Chmod(dir, 0o700))
	f.restart()
	wantAccess(t, f.start(pod), "drwx------ 0:0")
}

func TestAMemoryEmptyDirHasItsSize(t *testing.T) {
	f := newFixture(t)
	dir := f.start(podWith("a", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: "Memory", SizeLimit: new(resource.MustParse("10Mi"))}}))
	var stat unix.Statfs_t
	must(t, unix.Statfs(dir, &stat))
	if stat.Type != unix.TMPFS_MAGIC || stat.Blocks*uint64(stat.Bsize) != 10<<20 {
		t.Errorf("got %+v, want a tmpfs of 10 MiB", stat)
	}
	f.remove("a")
}

func TestTmpfsSizeIsTheLeastBound(t *testing.T) {
	memory := func(amount string) v1.ResourceList { return v1.ResourceList{"memory": resource.MustParse(amount)} }
	for _, c := range []struct {
		containers []string
		volume     string
		want       int64
	}{
		{[]string{"0"}, "0", 1000},
		{[]string{"100", "200"}, "0", 300},
		{[]string{"100", "0"}, "0", 1000},
		{[]string{"100"}, "50", 50},
		{[]string{"5000"}, "2000", 1000},
	} {
		pod := &v1.Pod{}
		for _, limit := range c.containers {
			pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Resources: v1.ResourceRequirements{Limits: memory(limit)}})
		}
		if got := tmpfsSize(pod, new(resource.MustParse(c.volume)), memory("1000")); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestHugePageSizeMustBeRequestedAndUnambiguous(t *testing.T) {
	pod, amount := emptyDirPod(), resource.MustParse("1Gi")
	pod.Spec.Containers[0].Resources.Requests = v1.ResourceList{"hugepages-2Mi": amount, "hugepages-1Gi": amount}
	for medium, want := range map[v1.StorageMedium]int64{"HugePages-2Mi": 2 << 20, "HugePages-16Mi": 0, "HugePages": 0} {
		if got, err := hugePageSize(pod, medium); got != want || (err != nil) != (want == 0) {
			t.Errorf("%s = %d, %v; want %d", medium, got, err, want)
		}
	}
}

func TestHostPathTypesAreCheckedOrMade(t *testing.T) {
	dir := t.TempDir()
	for _, c := range []struct {
		path, pathType string
		ok             bool
	}{
		{"/absent", "", true}, {"/absent", "Directory", false}, {"/../x", "", false},
		{"/a/b", "DirectoryOrCreate", true}, {"/a/b", "Directory", true}, {"/a/b", "FileOrCreate", false},
		{"/a/f", "FileOrCreate", true}, {"/a/f", "File", true}, {"/no/f", "FileOrCreate", false},
		{"/a/f", "Socket", false}, {"/a/f", "CharDevice", false}, {"/a/f", "BlockDevice", false},
	} {
		_, err := hostPathVolume("data", &v1.HostPathVolumeSource{Path: dir + c.path, Type: new(v1.HostPathType(c.pathType))})
		if (err == nil) != c.ok {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestAnUnsupportedKindIsNamedOnlyIfAContainerUsesIt(t *testing.T) {
	f, pod := newFixture(t), emptyDirPod()
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "share", VolumeSource: v1.VolumeSource{FC: &v1.FCVolumeSource{}}})
	f.start(pod)
	pod.Spec.Containers[0].VolumeMounts[0].Name = "share"
	f.wantFailure(pod, "does not support fc volumes")
}

func TestReleaseSparesWhatIsBehindAMount(t *testing.T) {
	for _, medium := range []v1.StorageMedium{"", "Memory"} {
		f, host := newFixture(t), t.TempDir()
		must(t, errors.Join(unix.Mount("tmpfs", host, "tmpfs", 0, ""), unix.Mount("", host, "", unix.MS_SHARED, "")))
		t.Cleanup(func() { must(t, safepath.Unmount(host)) })
		must(t, errors.Join(os.Mkdir(host+"/disk", 0o755), unix.Mount("tmpfs", host+"/disk", "tmpfs", 0, "")))
		write(t, host+"/disk/file", "kept")

		dir := f.start(podWith("a", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: medium}}))
		must(t, errors.Join(os.Mkdir(dir+"/host", 0o755), unix.Mount(host, dir+"/host", "", unix.MS_BIND|unix.MS_REC, "")))
		f.remove("a")
		wantText(t, host+"/disk/file", "kept")
	}
}

func TestMountsThatOthersOwnAreLeftWithTheirRecords(t *testing.T) {
	f, disk := newFixture(t), t.TempDir()
	write(t, disk+"/file", "kept")
	csi := f.root + "/pods/a/volumes/kubernetes.io~csi/pv"
	write(t, csi+"/vol_data.json", "{}")
	for _, target := range []string{csi + "/mount", f.root + "/pods/a/containers/app"} {
		must(t, errors.Join(os.MkdirAll(target, 0o755), bindOnce(disk, target)))
		if err := f.RemovePodDir("a"); err == nil {
			t.Errorf("the folder was removed with %s mounted", target)
		}
		wantText(t, target+"/file", "kept")
		if target == csi+"/mount" {
			wantText(t, csi+"/vol_data.json", "{}")
		}
		must(t, safepath.Unmount(target))
	}
	if err := f.RemovePodDir(".."); err == nil {
		t.Error("a UID of .. was accepted")
	}
	f.remove("a")
}

func TestAStuckOperationFreesItsCallerAndIsNotRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, stuck := &volumeState{busy: semaphore.NewWeighted(1)}, make(chan struct{})
		began := make(chan struct{}, 3)
		operation := func() error { began <- struct{}{}; <-stuck; return nil }
		for range 2 {
			if err := s.run(t.Context(), operation); !errors.Is(err, context.DeadlineExceeded) || len(began) != 1 {
				t.Errorf("got %v after %d starts", err, len(began))
			}
		}
		close(stuck)
		must(t, s.run(t.Context(), operation))
	})
}
