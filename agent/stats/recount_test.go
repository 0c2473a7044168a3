package stats

import (
	"strings"
	"testing"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
)

func TestARecountLeavesOutOnlyWhatEndedRunsHold(t *testing.T) {
	for file, want := range map[string]uint64{
		"overlayfs/upper/file": 0, "logs/shop_web_u1/done/0.log": 0, "kubelet/pods/u1/containers/done/1": 0,
		"logs/shop_web_u1/app/0.log": 1, "kubelet/pods/u1/etc-hosts": 1,
	} {
		w := newWorld(t, layouts()[0])
		w.unshown = []*cri.Container{{ID: "uncounted", SandboxID: "s1", Name: "done", State: rt.ContainerState_CONTAINER_EXITED}}
		w.info = `{"snapshotter": "overlayfs", "snapshotKey": "upper"}`
		w.write("", map[string]string{file: strings.Repeat("x", mebi)})
		all := *w.measured().EphemeralStorage.UsedBytes
		live, err := w.Recount(t.Context(), w.running[0])
		must(t, err)
		if got := *live.EphemeralStorage.UsedBytes; all/mebi != 1 || got/mebi != want {
			t.Errorf("with 1 MiB in %s, %d of %d bytes are held against the pod, want %d MiB", file, got, all, want)
		}
	}
}
