package eviction

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

const mi = 1 << 20

func uint64Ptr(n int64) *uint64 { return new(uint64(n)) }

func newPod(name string, priority int32, request int64) *v1.Pod {
	quantity := *resource.NewQuantity(request, resource.BinarySI)
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(name)},
		Spec: v1.PodSpec{
			Priority: &priority,
			Volumes:  []v1.Volume{{Name: "scratch", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}},
			Containers: []v1.Container{{Name: "app", Resources: v1.ResourceRequirements{
				Requests: v1.ResourceList{v1.ResourceMemory: quantity, v1.ResourceEphemeralStorage: quantity},
			}}},
		},
	}
}

// A use is what a pod has. Each MiB of a file is also one inode.
type use struct{ memory, layer, logs, volume, processes int64 }

func (u use) stats(uid types.UID) statsapi.PodStats {
	files := func(n int64) *statsapi.FsStats {
		return &statsapi.FsStats{Time: metav1.Now(), UsedBytes: uint64Ptr(n), InodesUsed: uint64Ptr(n / mi)}
	}
	memory := &statsapi.MemoryStats{WorkingSetBytes: uint64Ptr(u.memory), UsageBytes: uint64Ptr(u.memory)}
	return statsapi.PodStats{
		PodRef: statsapi.PodReference{UID: string(uid)}, Memory: memory,
		Containers:       []statsapi.ContainerStats{{Name: "app", Memory: memory, Rootfs: files(u.layer), Logs: files(u.logs)}},
		VolumeStats:      []statsapi.VolumeStats{{Name: "scratch", FsStats: *files(u.volume)}},
		EphemeralStorage: files(u.layer + u.logs + u.volume), ProcessStats: &statsapi.ProcessStats{ProcessCount: uint64Ptr(u.processes)},
	}
}

func disk(available int64) *statsapi.FsStats {
	return &statsapi.FsStats{AvailableBytes: uint64Ptr(available), CapacityBytes: uint64Ptr(1000 * mi), InodesFree: uint64Ptr(900), Inodes: uint64Ptr(1000)}
}

func TestBadSettingsNameTheField(t *testing.T) {
	one := func(signal, text string) map[string]string { return map[string]string{signal: text} }
	for want, settings := range map[string]Settings{
		"evictionSoftGracePeriod: memory.available": {Soft: one("memory.available", "1Gi")},
		"evictionSoftGracePeriod.pid.available":     {SoftGracePeriod: one("pid.available", "-1s")},
		"evictionMinimumReclaim.nodefs.available":   {MinimumReclaim: one("nodefs.available", "120%")},
		"evictionHard.memory: unknown signal":       {Hard: one("memory", "1Gi")},
	} {
		if _, err := settings.thresholds(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestContainerFSTakesTheThresholdOfItsDisk(t *testing.T) {
	configured, err := Settings{Hard: map[string]string{
		"nodefs.available": "1Mi", "imagefs.available": "2Mi", "containerfs.available": "3Mi", "nodefs.inodesFree": "100%",
	}}.thresholds()
	if err != nil {
		t.Fatal(err)
	}
	a, b := disk(0), disk(0)
	for layout, test := range map[string]struct {
		all  observations
		want int64
	}{"one disk": {diskObservations(a, a, a), mi}, "runtime apart": {diskObservations(a, b, b), 2 * mi}, "images apart": {diskObservations(a, b, a), mi}} {
		got := applicable(configured, test.all)
		if len(got) != 3 || !slices.Contains(got, threshold{signal: ContainerFS, level: amount{fixed: test.want}}) {
			t.Errorf("%s: got %+v", layout, got)
		}
	}
}

func TestRanking(t *testing.T) {
	pods := []*v1.Pod{newPod("within", -5, 500*mi), newPod("important", 9, 0), newPod("small", 0, 0), newPod("large", 0, 100*mi), newPod("unstarted", 0, 0)}
	stats := []statsapi.PodStats{
		use{memory: 400 * mi, layer: 400 * mi, processes: 1}.stats("within"),
		use{memory: 900 * mi, layer: 900 * mi, logs: mi, processes: 90}.stats("important"),
		use{memory: 20 * mi, layer: mi, volume: 20 * mi, processes: 9}.stats("small"),
		use{memory: 200 * mi, layer: 200 * mi, processes: 2}.stats("large"),
	}
	a, b := disk(0), disk(0)
	for _, test := range []struct {
		signal Signal
		all    observations
		want   string
	}{
		{Memory, nil, "large small important within unstarted"},
		{PIDs, nil, "within small large unstarted important"},
		{NodeFS, diskObservations(a, a, a), "large small important within unstarted"},
		{NodeFS, diskObservations(a, b, b), "small important within unstarted large"},
		{ImageFS, diskObservations(a, b, b), "large small important within unstarted"},
		{ImageFS, diskObservations(a, b, a), "within small unstarted large important"},
		{NodeInodes, diskObservations(a, a, a), "within large small important unstarted"},
	} {
		var names []string
		for _, c := range rank(test.signal, test.all[test.signal], pods, stats) {
			names = append(names, c.pod.Name)
		}
		if got := strings.Join(names, " "); got != test.want {
			t.Errorf("%s %+v: got %s, want %s", test.signal, test.all[test.signal], got, test.want)
		}
	}
}

func TestMessageGivesUsageAndTheReasonForTheRank(t *testing.T) {
	c := metThreshold{threshold: threshold{signal: Memory, level: amount{fixed: 100 * mi}}, observation: observation{available: 60 * mi, capacity: 1024 * mi}}
	message, annotations := evictionMessage(c, rank(Memory, c.observation,
		[]*v1.Pod{newPod("hog", 0, 10*mi), newPod("quiet", 0, 0)}, []statsapi.PodStats{use{memory: 800 * mi}.stats("hog"), use{memory: mi}.stats("quiet")}))
	want := "The node was low on resource: memory. Threshold quantity: 100Mi, available: 60Mi. " +
		"Container app was using 800Mi, request is 10Mi, has larger consumption of memory. " +
		"Signal memory.available, with a capacity of 1Gi, fell below its hard threshold. This pod was chosen because " +
		"it used 800Mi against a request of 10Mi, and was furthest above its request among the pods of the lowest priority (0)."
	if message != want {
		t.Errorf("got  %s\nwant %s", message, want)
	}
	if got := fmt.Sprint(annotations); got != "map[offending_containers:app offending_containers_usage:800Mi starved_resource:memory]" {
		t.Errorf("annotations: %s", got)
	}
}

func TestCacheCountsAsAvailable(t *testing.T) {
	// 990 of 1000 MiB are charged, and 50 of them are inactive cache.
	stats := &statsapi.MemoryStats{AvailableBytes: uint64Ptr(60 * mi), WorkingSetBytes: uint64Ptr(940 * mi), UsageBytes: uint64Ptr(990 * mi)}
	v2 := func(active, mapped int64) string {
		return fmt.Sprintf("anon 1\nfile_mapped %d\ninactive_file %d\nactive_file %d\n", mapped*mi, 50*mi, active*mi)
	}
	for name, test := range map[string]struct {
		stat string
		want int64
	}{
		"no file":          {"", 60},
		"anonymous":        {v2(0, 0), 60},
		"active cache":     {v2(800, 20), 840},
		"programs alone":   {v2(20, 30), 60},
		"a large mapping":  {v2(800, 800), 760},
		"v1 takes totals ": {fmt.Sprintf("mapped_file 0\ninactive_file 0\nactive_file 0\ntotal_mapped_file %d\ntotal_inactive_file %d\ntotal_active_file %d\n", 20*mi, 50*mi, 800*mi), 840},
	} {
		if got := memoryObservation(stats, []byte(test.stat)); got.available != test.want*mi || got.capacity != 1000*mi {
			t.Errorf("%s: got %+v, want %d MiB available", name, got, test.want)
		}
	}
}

func TestStorageLimits(t *testing.T) {
	pod := newPod("p", 0, 0)
	limits := v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceEphemeralStorage: resource.MustParse("10Mi")}}
	pod.Spec.Containers = []v1.Container{{Name: "app", Resources: limits}, {Name: "other", Resources: limits}}
	pod.Spec.Volumes[0].EmptyDir.SizeLimit = new(resource.MustParse("15Mi"))
	for _, test := range []struct {
		use
		sharedImageFS bool
		want          string
	}{
		{use{layer: 10 * mi, volume: 10 * mi}, true, ""},
		{use{volume: 16 * mi}, true, `Usage of EmptyDir volume "scratch" exceeds the limit "15Mi". It used 16Mi.`},
		{use{layer: 9 * mi, volume: 12 * mi}, true, "Pod ephemeral local storage usage exceeds the total limit of containers 20Mi. It used 21Mi."},
		{use{layer: 9 * mi, logs: 2 * mi}, true, `Container app exceeded its local ephemeral storage limit "10Mi". It used 11Mi.`},
		{use{layer: 9 * mi, logs: 2 * mi}, false, ""},
	} {
		if _, got := overLimit(pod, test.stats("p"), test.sharedImageFS); got != test.want {
			t.Errorf("%+v: got %q", test, got)
		}
	}
}

func TestIntervalShrinksNearAThreshold(t *testing.T) {
	m := &monitor{minInterval: 50 * time.Millisecond, pressureInterval: time.Second}
	thresholds := []threshold{{signal: Memory, level: amount{fixed: 100 * mi}}}
	for available, want := range map[int64]time.Duration{1 << 40: maxInterval, 2148 * mi: time.Second, 101 * mi: m.minInterval, 99 * mi: m.pressureInterval} {
		now := snapshot{thresholds: thresholds, observations: observations{Memory: {available: available}}}
		now.met = thresholdsMet(thresholds, now.observations, nil, time.Time{})
		if got := m.interval(now, func(threshold) bool { return false }); got != want {
			t.Errorf("with %d available: got %s, want %s", available, got, want)
		}
	}
}

func TestASoftThresholdNeverKillsOutright(t *testing.T) {
	for most, want := range map[time.Duration]time.Duration{0: time.Second, 5 * time.Second: 5 * time.Second, time.Hour: 30 * time.Second, -1: 30 * time.Second} {
		if got := gracePeriod(threshold{signal: Memory, grace: time.Minute}, newPod("p", 0, 0), most); got != want {
			t.Errorf("at most %s: got %s, want %s", most, got, want)
		}
	}
}

func TestNoPodIsNamedForADiskWithoutStats(t *testing.T) {
	pods, stats := []*v1.Pod{newPod("p", 0, 0)}, []statsapi.PodStats{use{}.stats("p")}
	stats[0].EphemeralStorage.UsedBytes = nil
	for signal, want := range map[Signal]string{NodeFS: "", NodeInodes: "", Memory: "shop/p", PIDs: "shop/p"} {
		if got, why := nextToEvict(signal, observation{}, pods, stats); got != want || why == "" {
			t.Errorf("%s: got %q, because %q", signal, got, why)
		}
	}
}
