package stats

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/cri"
	"keelson/volumes"
)

func TestARecountLeavesOutOnlyExitedInstances(t *testing.T) {
	for file, want := range map[string]uint64{
		"overlayfs/upper/file": 0, "logs/shop_web_u1/done/0.log": 0, "kubelet/pods/u1/containers/done/1": 0,
		"logs/shop_web_u1/app/0.log": 1, "kubelet/pods/u1/etc-hosts": 1,
	} {
		w := newFixture(t, layouts()[0])
		w.unshown = []*cri.Container{{ID: "uncounted", SandboxID: "s1", Name: "done", State: rt.ContainerState_CONTAINER_EXITED}}
		w.info = `{"snapshotter": "overlayfs", "snapshotKey": "upper"}`
		w.write("", map[string]string{file: strings.Repeat("x", mebi)})
		all := *w.measured().EphemeralStorage.UsedBytes
		live, err := w.Recount(t.Context(), w.running[0], func(statsapi.PodStats) bool { return false })
		must(t, err)
		if got := *live.EphemeralStorage.UsedBytes; all/mebi != 1 || got/mebi != want {
			t.Errorf("with 1 MiB in %s, %d of %d bytes are held against the pod, want %d MiB", file, got, all, want)
		}
	}
}

func TestARecountCountsAFileThatWasWalkedAndThenDeletedOnce(t *testing.T) {
	const volume = "kubelet/pods/u1/volumes/kubernetes.io~empty-dir/scratch"
	for dir, mount := range map[string]string{volume: "/" + volume + " /data rw - ext4", "overlayfs/upper": "/ / rw - overlay"} {
		w := newFixture(t, layouts()[0])
		w.setPods(webPod("uncounted"))
		w.cgroup(w.pod + "/uncounted")
		w.info = `{"snapshotter": "overlayfs", "snapshotKey": "upper"}`
		w.volumes = []volumes.Usage{{Name: "scratch", Ephemeral: true, Dir: filepath.Join(w.root, volume)}}
		w.write(volume, map[string]string{"empty": ""})
		w.write(dir, map[string]string{"file": strings.Repeat("x", 2*mebi), "other": strings.Repeat("x", mebi)})
		file, err := os.Open(filepath.Join(w.root, dir, "file"))
		must(t, err)
		var stat unix.Statx_t
		must(t, unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &stat))
		w.write("proc/42", map[string]string{"mountinfo": fmt.Sprintf("%d 1 8:0 %s none rw\n", stat.Mnt_id, mount)})
		must(t, os.Symlink("/proc/self/fd", w.root+"/proc/42/fd"))
		w.measured()

		// Only the search is newer than the deletion.
		must(t, os.Remove(file.Name()))
		m := w.node.Load()
		for _, search := range w.targets(m, w.locate(m, w.running), deletedFiles) {
			_, err := search.measure(t.Context())
			must(t, err)
		}
		last, err := w.Pods(t.Context(), w.running)
		must(t, err)
		recounted, err := w.Recount(t.Context(), w.running[0], func(s statsapi.PodStats) bool { return *s.EphemeralStorage.UsedBytes > 4*mebi })
		must(t, err)
		if was, is := *last[0].EphemeralStorage.UsedBytes/mebi, *recounted.EphemeralStorage.UsedBytes/mebi; was != 5 || is != 3 {
			t.Errorf("in %s, the last figures have %d MiB and the recount %d, want 5 and 3", dir, was, is)
		}
		must(t, file.Close())
	}
}
