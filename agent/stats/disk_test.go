package stats

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"keelson/volumes"
)

func sized(bytes uint64) func(context.Context) (statsapi.FsStats, error) {
	return func(context.Context) (statsapi.FsStats, error) { return statsapi.FsStats{UsedBytes: &bytes}, nil }
}

func TestAWalkCountsHardLinksOnceAndFollowsNoSymlink(t *testing.T) {
	w := newFixture(t, layouts()[0])
	big := strings.Repeat("x", 1<<16)
	w.write("", map[string]string{"volume/deep/file": big, "outside/file": big})
	dir := filepath.Join(w.root, "volume")
	before, err := walkFiles(t.Context(), dir)
	must(t, err)
	must(t, os.Link(dir+"/deep/file", dir+"/second"))
	must(t, os.Link(dir+"/deep/file", dir+"/third"))
	must(t, os.Symlink("../outside", dir+"/away"))
	after, err := walkFiles(t.Context(), dir)
	must(t, err)
	if *before.InodesUsed != 1 || *after.InodesUsed != 2 || *after.UsedBytes != *before.UsedBytes {
		t.Errorf("%d bytes in %d inodes became %d in %d", *before.UsedBytes, *before.InodesUsed, *after.UsedBytes, *after.InodesUsed)
	}
	if _, err := walkFiles(t.Context(), dir+"/away"); err == nil {
		t.Error("a folder that was replaced by a link was walked")
	}
}

func TestEphemeralStorageIsLayersLogsLocalVolumesAndHosts(t *testing.T) {
	w := newFixture(t, layouts()[0])
	w.write("logs/shop_web_u1", map[string]string{"app/0.log": "line\n", "app/1.log": "line\n"})
	w.volumes = []volumes.Usage{{Name: "scratch", Ephemeral: true, Measure: sized(50)}, {Name: "data", Claim: "db", Measure: sized(1e9)}}
	w.run()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(w.Collector())
	w.disk.refresh(t.Context(), []target{{volumeKey("u1", w.volumes[1]), sized(1e9)}}, func(diskKind) time.Duration { return 0 })
	must(t, w.MeasureDisk(t.Context(), pool{w}.Pods()))

	all, err := w.Pods(t.Context(), pool{w}.Pods())
	must(t, err)
	pod, hosts := all[0], *w.disk.get(diskKey{"u1", hostsFile, "etc-hosts"}).UsedBytes
	logged := pod.Containers[0].Logs
	if got := *pod.EphemeralStorage.UsedBytes; got != 700+*logged.UsedBytes+50+hosts || *logged.InodesUsed != 2 || pod.VolumeStats[1].PVCRef.Name != "db" {
		t.Errorf("ephemeral storage is %d in %+v", got, pod)
	}
	families, err := registry.Gather()
	must(t, err)
	got := map[string]float64{}
	for _, family := range families {
		got[family.GetName()] = family.GetMetric()[0].GetGauge().GetValue()
	}
	if got["kubelet_volume_stats_used_bytes"] != 1e9 || got["kubelet_running_pods"] != 1 || got["kubelet_node_name"] != 1 {
		t.Errorf("/metrics has %v", got)
	}
}

func TestAHungVolumeHasOneCallAndHoldsUpNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newFixture(t, layouts()[0])
		var stuck atomic.Int32
		thaw := make(chan struct{})
		defer close(thaw)
		w.volumes = []volumes.Usage{{Name: "good", Ephemeral: true, Measure: sized(50)}, {Name: "dead", Ephemeral: true, Measure: func(context.Context) (statsapi.FsStats, error) {
			stuck.Add(1)
			<-thaw
			return statsapi.FsStats{}, nil
		}}}
		began := time.Now()
		for range 3 {
			must(t, w.RefreshDisk(t.Context(), pool{w}.Pods()))
			synctest.Wait()
		}
		all, err := w.Pods(t.Context(), pool{w}.Pods())
		must(t, err)
		if took := time.Since(began); stuck.Load() != 1 || took != measureWait || len(all[0].VolumeStats) != 1 {
			t.Errorf("%d calls are stuck after %v, and the volumes are %+v", stuck.Load(), took, all[0].VolumeStats)
		}
	})
}

func TestDisksAreMeasuredOnlyWhileSomeoneAsks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newFixture(t, layouts()[0])
		w.run()
		after := func(pause time.Duration, brief bool, calls int32) {
			t.Helper()
			time.Sleep(pause)
			summary, err := w.Summary(t.Context(), brief)
			must(t, err)
			synctest.Wait()
			if layer := summary.Pods[0].Containers[0].Rootfs; w.calls.Load() != calls || !brief && ptr.Deref(layer.UsedBytes, 0) != 700 {
				t.Errorf("the runtime was asked %d times, want %d; the layer is %+v", w.calls.Load(), calls, layer)
			}
		}
		after(time.Hour, true, 0)
		after(0, false, 1)
		after(containerPeriod/2, false, 1)
		after(containerPeriod/2, false, 2)
		after(time.Hour, true, 2)
	})
}

func TestASlowWalkIsAwaitedForAnEvictionAndThrottledOtherwise(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newFixture(t, layouts()[0])
		var walks atomic.Uint64
		w.volumes = []volumes.Usage{{Name: "scratch", Ephemeral: true, Measure: func(ctx context.Context) (statsapi.FsStats, error) {
			time.Sleep(20 * time.Second)
			return sized(walks.Add(1))(ctx)
		}}}
		pods, k := pool{w}.Pods(), volumeKey("u1", w.volumes[0])
		must(t, w.MeasureDisk(t.Context(), pods))
		if w.disk.get(k) == nil {
			t.Error("the volume has no figures, so its pod would seem to use nothing")
		}
		for range 9 {
			time.Sleep(10 * time.Second)
			must(t, w.RefreshDisk(t.Context(), pods))
		}
		if got := walks.Load(); got != 2 {
			t.Errorf("%d walks, want 2", got)
		}
		must(t, w.MeasureDisk(t.Context(), pods))
		if got := *w.disk.get(k).UsedBytes; got != 3 {
			t.Errorf("an eviction would go by walk %d, want a third", got)
		}
	})
}

func TestSubvolumesOfOneBtrfsAreOneFileSystem(t *testing.T) {
	on := func(device uint64, btrfs bool, id int32) filesystem {
		info := unix.Statfs_t{Fsid: unix.Fsid{Val: [2]int32{id, int32(device)}}}
		if btrfs {
			info.Type = unix.BTRFS_SUPER_MAGIC
		}
		return filesystem{device: device, btrfsID: btrfsID(&info)}
	}
	if !on(1, true, 7).sameAs(on(2, true, 7)) || on(1, true, 7).sameAs(on(2, true, 8)) || on(1, false, 7).sameAs(on(2, false, 7)) {
		t.Error("want two devices to be one file system only within one btrfs")
	}
}
