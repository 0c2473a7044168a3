package csi

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
)

// A fakeNode keeps the last report of volumes in use.
type fakeNode struct {
	Node
	inUse []v1.UniqueVolumeName
}

func (l *fakeNode) SetVolumesInUse(names []v1.UniqueVolumeName) { l.inUse = names }

func TestAHungUnstageHoldsItsVolumeButNotItsPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node, volume := &fakeNode{}, volumeID{"driver", "handle"}
		v := New(Options{RootDir: t.TempDir(), Node: node, Metrics: prometheus.NewRegistry(), Observe: func(string, string, bool, time.Time, error) {}})
		v.drivers[volume.driver] = []*driver{{name: volume.driver}}
		v.tracker.startReporting(&v1.Node{})
		v.tracker.addPodMount(podMount{pod: "a", name: "pv"}, volume, false, "")
		v.tracker.setAttachable(volume, true)
		v.tracker.setGlobalMount(globalMount{volumeID: volume}, globalMountState{})
		answer, err := v.lockVolume(t.Context(), volume)
		if err != nil {
			t.Fatal(err)
		}
		began := time.Now()
		if err := v.TearDown(t.Context(), "a"); err != nil || time.Since(began) != unstageWait {
			t.Errorf("Release gave %v after %s", err, time.Since(began))
		}
		if !slices.Contains(node.inUse, volume.uniqueName()) {
			t.Error("the volume may be detached while it is staged")
		}
		answer()
		if synctest.Wait(); len(node.inUse) > 0 {
			t.Errorf("%s is still in use after its unstage", node.inUse)
		}
	})
}
