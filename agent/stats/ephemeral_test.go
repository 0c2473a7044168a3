package stats

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/cri"
	"keelson/volumes"
)

const mebi = 1 << 20

// measured returns the pod's usage, after checking that its parts add up.
func (w *fixture) measured() statsapi.PodStats {
	w.t.Helper()
	must(w.t, w.MeasureDisk(w.t.Context(), pool{w}.Pods()))
	all, err := w.Pods(w.t.Context(), pool{w}.Pods())
	must(w.t, err)
	var parts *statsapi.FsStats
	for _, c := range all[0].Containers {
		parts = addUsage(addUsage(parts, c.Rootfs), c.Logs)
	}
	for _, v := range all[0].VolumeStats {
		parts = addUsage(parts, &v.FsStats)
	}
	if whole := *all[0].EphemeralStorage.UsedBytes; *parts.UsedBytes != whole {
		w.t.Errorf("the parts add up to %d of %d bytes", *parts.UsedBytes, whole)
	}
	return all[0]
}

func TestEveryFileOfAPodCountsOnce(t *testing.T) {
	for _, file := range []string{
		"kubelet/pods/u1/etc-hosts", "kubelet/pods/u1/containers/app/1", "kubelet/pods/u1/containers/done/1",
		"logs/shop_web_u1/app/0.log.20260101-000000.gz", "logs/shop_web_u1/done/0.log",
		"runtime/s1/resolv.conf", "runtime/c1/volumes/v/file", "overlayfs/upper/file",
	} {
		w := newFixture(t, layouts()[0])
		if strings.HasPrefix(file, "runtime") && !onDisk(w.root) {
			continue
		}
		w.unshown = []*cri.Container{{ID: "uncounted", SandboxID: "s1", Name: "done", State: rt.ContainerState_CONTAINER_EXITED}}
		w.info = fmt.Sprintf(`{"snapshotter": "overlayfs", "snapshotKey": "upper", "runtimeSpec": {"mounts": [
			{"source": "proc"}, {"source": "%[1]s/host"}, {"source": "%[1]s/runtime/s1/resolv.conf"}, {"source": "%[1]s/runtime/c1/volumes/v"}]}}`, w.root)
		w.write("", map[string]string{file: strings.Repeat("x", mebi), "host/file": strings.Repeat("x", mebi)})
		if got := *w.measured().EphemeralStorage.UsedBytes; got/mebi != 1 {
			t.Errorf("with 1 MiB in %s, the pod uses %d bytes", file, got)
		}
	}
}

func TestAContainerThatNoStatusShowsIsMeasured(t *testing.T) {
	w := newFixture(t, layouts()[0])
	w.unshown = []*cri.Container{
		{ID: "hooked", Name: "done", State: rt.ContainerState_CONTAINER_RUNNING}, {ID: "before", Name: "app", State: rt.ContainerState_CONTAINER_EXITED},
	}
	var got []string
	for _, c := range w.measured().Containers {
		got = append(got, fmt.Sprint(c.Name, "=", *c.Rootfs.UsedBytes))
	}
	if want := "app=700 done=700 =700"; strings.Join(got, " ") != want {
		t.Errorf("the layers are %q, want %s", got, want)
	}
}

func TestALongWalkCountsBeforeItEnds(t *testing.T) {
	w := newFixture(t, layouts()[0])
	dir := filepath.Join(w.root, "volume")
	w.write("volume", map[string]string{"0": strings.Repeat("x", mebi)})
	for i := range progressEvery + progressEvery/8 {
		must(t, os.Link(dir+"/0", dir+"/"+strconv.Itoa(i+1)))
	}
	k := diskKey{"u1", localVolume, "scratch"}
	w.disk.entries[k] = &diskEntry{}
	// The result is dropped, as if the walk were still under way.
	_, err := w.walkTrees(t.Context(), &podDiskState{walks: make(chan struct{}, 1)}, k, dir)
	must(t, err)
	if got := w.disk.get(k); got == nil || *got.UsedBytes < mebi/2 {
		t.Errorf("the volume's figures are %+v", got)
	}
}

func TestADeletedFileCountsOnceWhileItIsOpenOnALocalVolume(t *testing.T) {
	w := newFixture(t, layouts()[0])
	const volume = "kubelet/pods/u1/volumes/kubernetes.io~empty-dir/scratch"
	w.write(volume, map[string]string{"file": strings.Repeat("x", mebi)})
	w.volumes = []volumes.Usage{{Name: "scratch", Ephemeral: true, Dir: filepath.Join(w.root, volume)}}
	file, err := os.Open(filepath.Join(w.root, volume, "file"))
	must(t, err)
	defer func() { _ = file.Close() }()
	must(t, os.Remove(file.Name()))
	var stat unix.Statx_t
	must(t, unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &stat))
	// Both of the container's processes have this one's descriptors.
	w.write("proc/43", map[string]string{"mountinfo": ""})
	must(t, os.Symlink("/proc/self/fd", w.root+"/proc/42/fd"))
	must(t, os.Symlink("/proc/self/fd", w.root+"/proc/43/fd"))
	for mounted, want := range map[string]uint64{"/" + volume: 1, "/" + volume + "/part": 1, "/" + volume + "2": 0, "/mnt/claimed": 0} {
		w.write("proc/42", map[string]string{"mountinfo": fmt.Sprintf("%d 1 8:0 %s /data rw - ext4 /dev/sda rw\n", stat.Mnt_id, mounted)})
		if got := *w.measured().VolumeStats[0].UsedBytes; got/mebi != want {
			t.Errorf("with the file in %s, the volume holds %d bytes, want %d MiB", mounted, got, want)
		}
	}
}
