package eviction

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/wake"
)

// A machine has 1000 MiB of memory, as much disk, and 1000 PIDs.
type machine struct {
	sync.Mutex
	pods []*v1.Pod
	uses map[types.UID]use
	// ended is the disk usage of a pod's exited containers. Those of the pod "unreported" cannot be removed.
	ended    map[types.UID]int64
	images   int64
	pressure map[v1.NodeConditionType]bool
	evicted  []string
	orders   []Request
	measured []string
	stored   v1.Node
	settled  chan struct{}
	// synced is when the runtime first measures the layer of the pod "unsynced".
	synced  time.Time
	cgroups string
	// Faults: pods never die; they die and are never released; the disk never answers.
	hungRuntime, hungUnmount, hungDisk bool
}

func newMachine(t *testing.T) *machine {
	m := &machine{uses: map[types.UID]use{}, settled: make(chan struct{}), cgroups: t.TempDir()}
	close(m.settled)
	return m
}

func (m *machine) with(do func()) {
	m.Lock()
	defer m.Unlock()
	do()
}

func (m *machine) add(pod *v1.Pod, u use) {
	m.with(func() { m.pods, m.uses[pod.UID] = append(m.pods, pod), u })
}

func (m *machine) total() (all use) {
	m.with(func() {
		all.layer = m.images
		for _, u := range m.uses {
			all.memory, all.layer, all.processes = all.memory+u.memory, all.layer+u.layer+u.volume, all.processes+u.processes
		}
	})
	return all
}

func (m *machine) Memory(context.Context) (_, _ *statsapi.MemoryStats, _ error) {
	used := m.total().memory
	return &statsapi.MemoryStats{AvailableBytes: uint64Ptr(1000*mi - used), WorkingSetBytes: uint64Ptr(used), UsageBytes: uint64Ptr(used)}, nil, nil
}

func (m *machine) MemoryCgroups(context.Context) (_, _ string, _ error) { return m.cgroups, "", nil }

func (m *machine) Filesystems(context.Context) (_, _, _ *statsapi.FsStats, _ error) {
	fs := disk(1000*mi - m.total().layer)
	return fs, fs, fs, nil
}

func (m *machine) Rlimit() (*statsapi.RlimitStats, error) {
	return &statsapi.RlimitStats{MaxPID: new(int64(1000)), NumOfRunningProcesses: new(m.total().processes)}, nil
}

func (m *machine) Pods(_ context.Context, pods []*v1.Pod) (stats []statsapi.PodStats, _ error) {
	for _, pod := range pods {
		m.with(func() {
			stats = append(stats, m.uses[pod.UID].stats(pod.UID))
			*stats[len(stats)-1].EphemeralStorage.UsedBytes += uint64(m.ended[pod.UID])
		})
		if pod.Name == "unsynced" && time.Now().Before(m.synced) {
			stats[len(stats)-1].Containers[0].Rootfs = &statsapi.FsStats{}
		}
	}
	return stats, nil
}

func (m *machine) MeasureDisk(ctx context.Context, pods []*v1.Pod) error {
	for _, pod := range pods {
		m.with(func() { m.measured = append(m.measured, pod.Name) })
	}
	return m.RemoveTerminatedContainers(ctx)
}

func (m *machine) RefreshDisk(ctx context.Context, pods []*v1.Pod) error {
	return m.MeasureDisk(ctx, pods)
}

func (m *machine) Recount(_ context.Context, pod *v1.Pod, _ func(statsapi.PodStats) bool) (stats statsapi.PodStats, _ error) {
	m.with(func() { stats = m.uses[pod.UID].stats(pod.UID) })
	return stats, nil
}

func (m *machine) RemoveExitedContainers(_ context.Context, uid types.UID) error {
	if uid != "unreported" {
		m.with(func() { delete(m.ended, uid) })
	}
	return nil
}

func (m *machine) Active() (pods []*v1.Pod) {
	m.with(func() { pods = slices.Clone(m.pods) })
	return pods
}

func (m *machine) Synced() <-chan struct{} { return m.settled }

func (m *machine) RemoveTerminatedContainers(ctx context.Context) error {
	if m.hungDisk {
		<-ctx.Done()
	}
	return ctx.Err()
}

func (m *machine) evict(ctx context.Context, uid types.UID, order Request) error {
	m.with(func() { m.evicted, m.orders = append(m.evicted, string(uid)), append(m.orders, order) })
	if wake.Sleep(ctx, order.Grace+300*time.Millisecond, nil) && !m.hungRuntime {
		m.with(func() { delete(m.uses, uid) })
	}
	if m.hungRuntime || m.hungUnmount {
		<-ctx.Done()
		return ctx.Err()
	}
	m.with(func() { m.pods = slices.DeleteFunc(m.pods, func(p *v1.Pod) bool { return p.UID == uid }) })
	return nil
}

func (m *machine) start(t *testing.T, settings Settings) *Evictor {
	settings.Hard = map[string]string{"memory.available": "100Mi", "nodefs.available": "10%", "pid.available": "100"}
	settings.TransitionPeriod = time.Minute
	e, err := New(settings, Node{
		Stats: m, Pods: m, Evict: m.evict, Warn: func(_, _ string) {},
		PodCgroup: func(_ context.Context, pod *v1.Pod) string { return pod.Name },
		PingRuntime: func(ctx context.Context) error {
			if m.hungRuntime {
				<-ctx.Done()
			}
			return ctx.Err()
		},
		RemoveImages: func(context.Context) error {
			// The runtime frees the space later.
			time.AfterFunc(time.Second, func() { m.with(func() { m.images = 0 }) })
			return nil
		},
		WaitForNode: func(ctx context.Context) *v1.Node {
			wake.Sleep(ctx, time.Second, nil)
			return &m.stored
		},
		SetPressure: func(p map[v1.NodeConditionType]bool) { m.with(func() { m.pressure = p }) },
	}, prometheus.NewRegistry())
	if err != nil {
		t.Fatal(err)
	}
	done := make(chan error)
	go func() { done <- e.Run(t.Context()) }()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	return e
}

// after lets time pass, and checks who has been evicted and which conditions are true.
func (m *machine) after(t *testing.T, d time.Duration, evicted string, conditions ...v1.NodeConditionType) {
	t.Helper()
	time.Sleep(d)
	synctest.Wait()
	m.Lock()
	defer m.Unlock()
	if got := strings.Join(m.evicted, " "); got != evicted {
		t.Fatalf("evicted %q, want %q", got, evicted)
	}
	for _, condition := range []v1.NodeConditionType{v1.NodeMemoryPressure, v1.NodeDiskPressure, v1.NodePIDPressure} {
		if m.pressure[condition] != slices.Contains(conditions, condition) {
			t.Fatalf("conditions are %v, want %v", m.pressure, conditions)
		}
	}
}

func onMachine(t *testing.T, test func(*testing.T, *machine)) {
	synctest.Test(t, func(t *testing.T) { test(t, newMachine(t)) })
}

func TestEachPressureEvictsOnePodAndClears(t *testing.T) {
	for condition, hog := range map[v1.NodeConditionType]use{
		v1.NodeMemoryPressure: {memory: 950 * mi}, v1.NodeDiskPressure: {layer: 950 * mi}, v1.NodePIDPressure: {processes: 950},
	} {
		onMachine(t, func(t *testing.T, m *machine) {
			m.add(newPod("quiet", 0, 0), use{memory: mi, layer: mi, processes: 1})
			m.start(t, Settings{})
			m.after(t, time.Minute, "")
			m.add(newPod("hog", 0, 0), hog)
			m.after(t, 5*time.Second, "hog", condition)
			m.after(t, 50*time.Second, "hog", condition)
			m.after(t, 15*time.Second, "hog")
		})
	}
}

func TestMinimumReclaimGoesOnAndSparesCriticalPods(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.add(newPod("critical", 2_000_000_000, 0), use{memory: 650 * mi})
		for name, size := range map[string]int64{"a": 150, "b": 100, "c": 10} {
			m.add(newPod(name, 0, 0), use{memory: size * mi})
		}
		m.start(t, Settings{MinimumReclaim: map[string]string{"memory.available": "200Mi"}})
		m.after(t, 200*time.Millisecond, "a", v1.NodeMemoryPressure)
		m.after(t, 10*time.Second, "a b", v1.NodeMemoryPressure)
		m.with(func() { m.uses["critical"] = use{memory: 980 * mi} })
		m.after(t, time.Hour, "a b c", v1.NodeMemoryPressure)
	})
}

func TestSoftThresholdGivesTimeUntilAHardOneIsMet(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.add(newPod("quiet", 0, 0), use{memory: mi})
		m.add(newPod("hog", 0, 0), use{memory: 800 * mi})
		m.start(t, Settings{
			Soft: map[string]string{"memory.available": "30%"}, SoftGracePeriod: map[string]string{"memory.available": "20s"},
			MaxPodGracePeriod: 15 * time.Second,
		})
		m.after(t, 19*time.Second, "", v1.NodeMemoryPressure)
		m.after(t, 5*time.Second, "hog", v1.NodeMemoryPressure)
		m.with(func() { m.uses["hog"] = use{memory: 950 * mi} })
		m.after(t, 20*time.Second, "hog hog", v1.NodeMemoryPressure)
		if m.orders[0].Grace != 15*time.Second || m.orders[1].Grace != 0 || !m.orders[0].Disruption {
			t.Errorf("orders: %+v", m.orders)
		}
	})
}

func TestImagesGoBeforeAnyPod(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.images = 500 * mi
		m.add(newPod("app", 0, 0), use{layer: 450 * mi})
		m.start(t, Settings{})
		m.after(t, time.Second/2, "", v1.NodeDiskPressure)
		m.after(t, 2*time.Minute, "")
	})
}

func TestMemoryWaitsForNeitherADiskNorAnUnmount(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.hungDisk, m.hungUnmount = true, true
		m.add(newPod("first", 0, 0), use{memory: 950 * mi, layer: 950 * mi})
		m.start(t, Settings{})
		m.after(t, 2*time.Second, "first", v1.NodeMemoryPressure, v1.NodeDiskPressure)
		m.add(newPod("second", 0, 0), use{memory: 950 * mi})
		m.after(t, time.Second, "first second", v1.NodeMemoryPressure, v1.NodeDiskPressure)
	})
}

func TestSlowKillEvictsNoSecondPod(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.hungRuntime = true
		m.add(newPod("quiet", 0, 0), use{memory: mi})
		m.add(newPod("hog", 0, 0), use{memory: 950 * mi})
		m.start(t, Settings{})
		m.after(t, time.Hour, "hog", v1.NodeMemoryPressure)
	})
}

func TestUnreleasedMemoryDoesNotDelayEvictingAGrowingPod(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.hungRuntime = true
		m.add(newPod("quiet", 0, 0), use{memory: mi})
		m.add(newPod("first", 0, 0), use{memory: 910 * mi})
		m.start(t, Settings{})
		m.after(t, 3*time.Second, "first", v1.NodeMemoryPressure)
		m.add(newPod("second", 0, 0), use{memory: 50 * mi})
		m.after(t, time.Second, "first second", v1.NodeMemoryPressure)
		m.after(t, time.Hour, "first second", v1.NodeMemoryPressure)
	})
}

func TestFullDiskEvictsNoPodWhileTheRuntimeHangs(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.hungRuntime = true
		m.add(newPod("hog", 0, 0), use{layer: 950 * mi})
		m.start(t, Settings{})
		m.after(t, time.Hour, "", v1.NodeDiskPressure)
	})
}

func TestAPodThatHasEndedIsNeitherEvictedNorNext(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.hungUnmount = true
		done := newPod("done", -1, 0)
		done.Status.Phase = v1.PodSucceeded
		m.add(done, use{})
		m.add(newPod("hog", 0, 0), use{processes: 950})
		e := m.start(t, Settings{})
		m.after(t, 5*time.Second, "hog", v1.NodePIDPressure)
		if got := e.Explain(t.Context())[0].String(); !strings.HasSuffix(got, "; no pod can be evicted") {
			t.Errorf("got %s", got)
		}
	})
}

func TestOnlyThePodThatCausesEveryPressureIsEvicted(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.add(newPod("quiet", 0, 0), use{memory: mi, layer: mi, processes: 1})
		m.add(newPod("hog", 0, 0), use{memory: 950 * mi, layer: 950 * mi, processes: 950})
		m.start(t, Settings{})
		m.after(t, 2*time.Minute, "hog")
	})
}

func TestAPodIsNotRankedByItsCache(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		dir := m.cgroups + "/reader"
		if err := errors.Join(os.Mkdir(dir, 0o755), os.WriteFile(dir+"/memory.stat", fmt.Appendln(nil, "active_file", 500*mi), 0o644)); err != nil {
			t.Fatal(err)
		}
		m.add(newPod("reader", 0, 0), use{memory: 550 * mi})
		m.add(newPod("hog", 0, 0), use{memory: 400 * mi})
		m.start(t, Settings{})
		m.after(t, 2*time.Minute, "hog")
	})
}

func TestDiskEvictionWaitsForFreshLayerStats(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.synced = time.Now().Add(9 * time.Second)
		m.add(newPod("quiet", 0, 0), use{layer: mi})
		m.add(newPod("unsynced", 0, 0), use{layer: 950 * mi})
		m.start(t, Settings{})
		m.after(t, 11*time.Second, "unsynced", v1.NodeDiskPressure)
	})
}

func TestNobodyIsEvictedUntilAllPodsAreKnown(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.settled = make(chan struct{})
		m.add(newPod("hog", 0, 0), use{memory: 950 * mi})
		m.start(t, Settings{})
		m.after(t, time.Minute, "", v1.NodeMemoryPressure)
		close(m.settled)
		m.after(t, 2*time.Second, "hog", v1.NodeMemoryPressure)
	})
}

func TestARestartKeepsAConditionForItsTransitionPeriod(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.stored.Status.Conditions = []v1.NodeCondition{{Type: v1.NodeDiskPressure, Status: v1.ConditionTrue}}
		m.start(t, Settings{})
		m.after(t, time.Second/2, "")
		m.with(func() {
			if m.pressure != nil {
				t.Errorf("reported %v before the stored conditions were known", m.pressure)
			}
		})
		m.after(t, time.Minute, "", v1.NodeDiskPressure)
		m.after(t, 3*time.Second, "")
	})
}

func TestOnlyPodsWithALimitAreMeasured(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		limited := newPod("limited", 0, 0)
		limited.Spec.Volumes[0].EmptyDir.SizeLimit = new(resource.MustParse("5Mi"))
		m.add(limited, use{volume: 6 * mi})
		m.add(newPod("free", 0, 0), use{volume: 60 * mi})
		e := m.start(t, Settings{StorageLimits: true})
		m.after(t, time.Minute, "limited")
		if !slices.Equal(m.measured, []string{"limited"}) || m.orders[0].Disruption {
			t.Errorf("measured %v; orders %+v", m.measured, m.orders)
		}
		want := "nodefs.available: 940Mi of 1000Mi; hard threshold 100Mi, 860159Ki to spare; next is shop/free, because it was the only pod that could be evicted; it used 60Mi"
		if got := e.Explain(t.Context())[1].String(); !strings.HasPrefix(got, want) {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	})
}

func TestExitedContainersAreRemovedBeforeTheirPodIsEvicted(t *testing.T) {
	onMachine(t, func(t *testing.T, m *machine) {
		m.ended = map[types.UID]int64{}
		for name, layer := range map[string]int64{"within": 3, "restarted": 6, "unreported": 6, "over": 11} {
			pod := newPod(name, 0, 0)
			pod.Spec.Containers[0].Resources.Limits = v1.ResourceList{v1.ResourceEphemeralStorage: resource.MustParse("10Mi")}
			m.add(pod, use{layer: layer * mi})
			m.ended[pod.UID] = 6 * mi
		}
		m.start(t, Settings{StorageLimits: true})
		m.after(t, time.Minute, "over")
		m.with(func() {
			if m.ended["restarted"] != 0 || m.ended["within"] == 0 {
				t.Errorf("ended runs hold %v, want those of restarted gone and those of within kept", m.ended)
			}
		})
	})
}
