package stats

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
	"keelson/volumes"
)

// A layout is where a kind of node keeps the cgroups of pod shop/web.
type layout struct {
	name                      string
	v2                        bool
	all, pod, sandbox, within string
}

func layouts() []layout {
	const slice = "/kubepods.slice/kubepods-podu1.slice"
	return []layout{
		{"v1 cgroupfs", false, "/kubepods", "/kubepods/podu1", "/kubepods/podu1/s1", "/kubepods/podu1/c1"},
		{"v2 containerd", true, "/kubepods.slice", slice, slice + "/cri-containerd-s1.scope", slice + "/cri-containerd-c1.scope"},
		{"v2 CRI-O without a sandbox process", true, "/kubepods.slice", slice, "", slice + "/crio-c1.scope"},
		{"v1 without cgroupsPerQOS", false, "", "", "/k8s.io/s1", "/k8s.io/c1"},
	}
}

// A fixture is a machine's files, its pods and its runtime.
type fixture struct {
	*Stats
	layout
	t       *testing.T
	root    string
	calls   atomic.Int32
	mu      sync.Mutex
	running []*v1.Pod
	volumes []volumes.Usage
	unshown []*cri.Container
	// info is the verbose status of every container.
	info string
	// sandboxDetails is that of every sandbox.
	sandboxDetails string
}

func newFixture(t *testing.T, l layout) *fixture {
	w := &fixture{layout: l, t: t, root: t.TempDir(), running: []*v1.Pod{webPod("c1")}, sandboxDetails: `{"image":"pause:3"}`}
	w.write("proc", map[string]string{
		"meminfo": "MemTotal:       1000 kB\nSwapTotal:  8 kB\nSwapFree:   6 kB\n", "stat": "cpu 1 2\nbtime 1000\n", "loadavg": "0.1 0.2 0.3 2/77 900\n",
		"sys/kernel/pid_max": "4000\n", "sys/kernel/threads-max": "3000\n", "self/cgroup": "4:memory:/agent\n0::/agent\n",
		"42/net/dev": "Inter-| Receive\n face |bytes\n    lo: 9 9 0 0 0 0 0 0 9 9 0 0 0 0 0 0\n  eth0:1000 10 1 2 0 0 0 0 2000 20 3 4 0 0 0 0\n" +
			" a\"\\b: 5 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0\n \xff: 5 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0\n",
	})
	w.write("sys/dev/block/8:0", map[string]string{"uevent": "MAJOR=8\nDEVNAME=sda\nDEVTYPE=disk\n"})
	w.write("kubelet/pods/u1", map[string]string{"etc-hosts": "hosts"})
	for _, path := range []string{"/", "/agent", l.all, l.pod, l.sandbox, l.within} {
		if path != "" {
			w.cgroup(path)
		}
	}
	w.Stats = New(Options{
		NodeName: "node", HostRoot: w.root, RootDir: filepath.Join(w.root, "kubelet"), PodLogsDir: filepath.Join(w.root, "logs"), VolumePeriod: time.Minute,
		Pool: pool{w}, Runtime: w, Node: func() *v1.Node { return &v1.Node{} },
		Volumes: func(types.UID) []volumes.Usage { return w.volumes },
		UpperDir: func(_ context.Context, snapshotter, key string) (string, error) {
			return filepath.Join(w.root, snapshotter, key), nil
		},
		Tree: func(context.Context) (Tree, error) { return l, nil },
	})
	return w
}

func (w *fixture) run() {
	var running sync.WaitGroup
	running.Go(func() { _ = w.Run(w.t.Context()) })
	w.t.Cleanup(running.Wait)
}

func webPod(containerID string) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "u1"},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "app"}, {Name: "done"}}},
		Status: v1.PodStatus{Phase: v1.PodRunning, ContainerStatuses: []v1.ContainerStatus{
			{Name: "app", Image: "web:1", ContainerID: "containerd://" + containerID, State: v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: metav1.Unix(2000, 0)}}},
			{Name: "done", ContainerID: "containerd://c0", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}},
		}},
	}
}

// cgroup writes the same usage in the files of both cgroup versions.
func (w *fixture) cgroup(path string) {
	const mount = "sys/fs/cgroup"
	if !w.v2 {
		w.write(mount+"/memory"+path, map[string]string{
			"memory.stat":           "rss 1\ninactive_file 1\npgfault 7\ntotal_cache 4000\ntotal_rss 5000\ntotal_swap 64\ntotal_pgfault 70\ntotal_inactive_file 3000\n",
			"memory.usage_in_bytes": "9000\n", "memory.limit_in_bytes": "10000\n", "memory.memsw.limit_in_bytes": "9223372036854771712\n",
			"memory.oom_control": "oom_kill_disable 0\noom_kill 2\n", "cgroup.procs": "42\n43\n",
		})
		w.write(mount+"/cpu,cpuacct"+path, map[string]string{
			"cpuacct.usage": "2500000000\n", "cpuacct.stat": "user 200\nsystem 50\n", "cpu.cfs_quota_us": "50000\n", "cpu.cfs_period_us": "100000\n",
			"cpu.stat": "nr_periods 30\nnr_throttled 6\nthrottled_time 500000000\n", "cgroup.procs": "",
		})
		w.write(mount+"/blkio"+path, map[string]string{
			"cgroup.procs":                              "",
			"blkio.throttle.io_serviced_recursive":      "8:0 Read 3\n8:0 Write 4\n8:0 Total 7\nTotal 7\n",
			"blkio.throttle.io_service_bytes_recursive": "8:0 Read 300\n8:0 Write 400\nTotal 700\n",
		})
		return
	}
	w.write(mount+path, map[string]string{
		"cgroup.controllers": "cpu memory io pids\n", "memory.stat": "anon 5000\nfile 4000\nfile_dirty 1\ninactive_file 3000\npgfault 7\n",
		"cpu.stat":     "usage_usec 2500000\nuser_usec 2000000\nsystem_usec 500000\nnr_periods 30\nnr_throttled 6\nthrottled_usec 500000\n",
		"io.stat":      "7:0 \n8:0 rbytes=300 wbytes=400 rios=3 wios=4 dbytes=0 dios=0\n",
		"cpu.pressure": "some avg10=1.50 avg60=0.00 avg300=0.00 total=3000000\nfull avg10=0.00 avg60=0.00 avg300=0.25 total=1000000\n",
	})
	if path != "/" { // The machine's root has none of these.
		w.write(mount+path, map[string]string{
			"memory.current": "9000\n", "memory.max": "10000\n", "memory.swap.current": "64\n", "memory.swap.max": "max\n",
			"memory.events": "max 1\noom 1\noom_kill 2\n", "cpu.max": "50000 100000\n", "cgroup.procs": "", "container/cgroup.procs": "42\n43\n",
		})
	}
}

func (w *fixture) write(dir string, files map[string]string) {
	for name, text := range files {
		path := filepath.Join(w.root, dir, name)
		must(w.t, os.MkdirAll(filepath.Dir(path), 0o755))
		must(w.t, os.WriteFile(path, []byte(text), 0o644))
	}
}

func (l layout) Parent(*v1.Pod) string { return l.pod }

func (l layout) QOSCgroups() []string { return strings.Fields(l.all) }

type pool struct{ w *fixture }

func (p pool) Pods() []*v1.Pod {
	p.w.mu.Lock()
	defer p.w.mu.Unlock()
	return p.w.running
}

func (pool) SandboxID(types.UID) (string, bool) { return "s1", true }

// Containers goes by the pod's status, and adds what a status does not show.
func (p pool) Containers(uid types.UID) (held []*cri.Container) {
	for _, pod := range p.Pods() {
		for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
			if running := status.State.Running; running != nil && pod.UID == uid {
				held = append(held, &cri.Container{
					ID: strings.TrimPrefix(status.ContainerID, "containerd://"), SandboxID: "s1", Name: status.Name, Image: status.Image,
					State: rt.ContainerState_CONTAINER_RUNNING, StartedAt: running.StartedAt.Time,
				})
			}
		}
	}
	return append(held, p.w.unshown...)
}

func (w *fixture) setPods(pods ...*v1.Pod) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.running = pods
}

// ContainerStats knows the usage of container "vm" alone, and the layer of any.
func (w *fixture) ContainerStats(_ context.Context, in *rt.ContainerStatsRequest, _ ...grpc.CallOption) (*rt.ContainerStatsResponse, error) {
	w.calls.Add(1)
	stats := &rt.ContainerStats{WritableLayer: &rt.FilesystemUsage{UsedBytes: &rt.UInt64Value{Value: 700}, InodesUsed: &rt.UInt64Value{Value: 1}}}
	if in.GetContainerId() == "uncounted" {
		stats.WritableLayer = &rt.FilesystemUsage{UsedBytes: &rt.UInt64Value{}}
	}
	if in.GetContainerId() == "vm" {
		stats.Cpu = &rt.CpuUsage{Timestamp: 3000e9, UsageCoreNanoSeconds: &rt.UInt64Value{Value: 4e9}}
		stats.Memory = &rt.MemoryUsage{WorkingSetBytes: &rt.UInt64Value{Value: 123}}
	}
	return &rt.ContainerStatsResponse{Stats: stats}, nil
}

func (w *fixture) ListContainerStats(ctx context.Context, in *rt.ListContainerStatsRequest, _ ...grpc.CallOption) (*rt.ListContainerStatsResponse, error) {
	one, err := w.ContainerStats(ctx, &rt.ContainerStatsRequest{ContainerId: in.GetFilter().GetId()})
	return &rt.ListContainerStatsResponse{Stats: []*rt.ContainerStats{one.GetStats()}}, err
}

func (w *fixture) ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error) {
	return &rt.ContainerStatusResponse{Info: map[string]string{"info": w.info}}, nil
}

func (w *fixture) PodSandboxStatus(context.Context, *rt.PodSandboxStatusRequest, ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error) {
	return &rt.PodSandboxStatusResponse{
		Status: &rt.PodSandboxStatus{Metadata: &rt.PodSandboxMetadata{Attempt: 2}}, Info: map[string]string{"info": w.sandboxDetails},
	}, nil
}

func (w *fixture) ImageFsInfo(context.Context, *rt.ImageFsInfoRequest, ...grpc.CallOption) (*rt.ImageFsInfoResponse, error) {
	return &rt.ImageFsInfoResponse{ImageFilesystems: []*rt.FilesystemUsage{{FsId: &rt.FilesystemIdentifier{Mountpoint: w.root}, UsedBytes: &rt.UInt64Value{Value: 800}}}}, nil
}

// scrape returns a route's text, once Prometheus's own parser has accepted it.
func (w *fixture) scrape(write func(context.Context, io.Writer) error) string {
	w.t.Helper()
	var text bytes.Buffer
	must(w.t, write(w.t.Context(), &text))
	parser := expfmt.NewTextParser(model.LegacyValidation)
	_, err := parser.TextToMetricFamilies(bytes.NewReader(text.Bytes()))
	must(w.t, err)
	seen := map[string]bool{}
	for line := range strings.Lines(text.String()) {
		series, _, _ := strings.Cut(line, "} ")
		if seen[series] {
			w.t.Errorf("%s comes twice", series)
		}
		seen[series] = true
	}
	return text.String()
}

func wantIn(t *testing.T, text string, fragments ...string) {
	t.Helper()
	for _, fragment := range fragments {
		if !strings.Contains(text, fragment) {
			t.Errorf("%s is missing from:\n%.3000s", fragment, text)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
