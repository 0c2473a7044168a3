package server

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/cgroup"
	"keelson/agent/stats"
	"keelson/cri"
	"keelson/volumes"
)

// BenchmarkScrape makes one round of a monitoring stack's requests to a node of 100 pods, whose
// cgroups and processes are real. Its figure is cpu-ms/op, which includes the kernel and the client.
// Rounds are seconds apart, so give their number: -benchtime 5x.
func BenchmarkScrape(b *testing.B) {
	if os.Geteuid() != 0 || cgroup.IsV2() {
		b.Skip("making cgroups below this process's own needs root and cgroup v1")
	}
	node := newBusyNode(b, 100)
	usage := stats.New(stats.Options{
		NodeName: "n1", HostRoot: node.root, RootDir: node.root, PodLogsDir: node.root, VolumePeriod: time.Minute,
		Pool: node, Runtime: node, Node: func() *v1.Node { return &v1.Node{} },
		Volumes: func(types.UID) []volumes.Usage { return nil },
		Tree:    func(context.Context) (stats.Tree, error) { return node, nil },
	})
	go func() { _ = usage.Run(b.Context()) }()
	registry := prometheus.NewRegistry()
	registry.MustRegister(usage.Collector())
	// These stand for the agent's other series.
	others := prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: "kubelet_other_duration_seconds"}, []string{"operation_type"})
	for i := range 60 {
		others.WithLabelValues(fmt.Sprint("operation_", i)).Observe(0.1)
	}
	registry.MustRegister(others)
	options := testOptions(testConfig(b.TempDir()), &fakeNode{})
	options.Metrics, options.Usage = registry, usage
	s, err := New(options)
	must(b, err)
	api := &fakeAPI{}
	s.auth.tokenReviews, s.auth.accessReviews = api, api
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(b, err)
	go func() { _ = s.ports()[0].serve(b.Context(), listener) }()

	client := &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, ForceAttemptHTTP2: true}
	round := func() (size int64) {
		for _, path := range []string{"/metrics/resource", "/metrics/cadvisor", "/metrics", "/metrics/probes"} {
			request, err := http.NewRequestWithContext(b.Context(), http.MethodGet, "https://"+listener.Addr().String()+path, nil)
			must(b, err)
			request.Header = http.Header{"Authorization": {"Bearer get:metrics"}, "Accept-Encoding": {"gzip"}}
			reply, err := client.RoundTrip(request)
			must(b, err)
			n, err := io.Copy(io.Discard, reply.Body)
			if size += n; err != nil || reply.StatusCode != http.StatusOK {
				b.Fatalf("%s: %s, %v", path, reply.Status, err)
			}
			must(b, reply.Body.Close())
		}
		return size
	}
	round()
	for _, load := range []string{"idle", "busy"} {
		b.Run(load, func(b *testing.B) {
			// No round may share a reading with the one before.
			pause := func() {
				if load == "busy" {
					for _, wake := range node.containers {
						wake()
					}
				}
				time.Sleep(3 * time.Second)
			}
			pause()
			size := round()
			var used time.Duration
			b.ReportAllocs()
			for b.Loop() {
				pause()
				before := cpuTime(b)
				round()
				used += cpuTime(b) - before
			}
			b.ReportMetric(used.Seconds()*1000/float64(b.N), "cpu-ms/op")
			b.ReportMetric(float64(size), "sent-B/op")
			b.ReportMetric(0, "ns/op")
		})
	}
}

func cpuTime(b *testing.B) time.Duration {
	var used syscall.Rusage
	must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &used))
	return time.Duration(used.Utime.Nano() + used.Stime.Nano())
}

// A busyNode has its pods' cgroups below this process's own, and links to them under root.
type busyNode struct {
	b      *testing.B
	root   string
	mounts []string
	pods   []*v1.Pod
	runs   map[types.UID][]*cri.Container
	// Each of containers makes one run for a moment.
	containers []func()
}

func newBusyNode(b *testing.B, pods int) *busyNode {
	n := &busyNode{b: b, root: b.TempDir(), runs: map[types.UID][]*cri.Container{}}
	must(b, os.Symlink("/proc", n.root+"/proc"))
	own, err := os.ReadFile("/proc/self/cgroup")
	must(b, err)
	for _, line := range regexp.MustCompile(`:(cpu|cpuacct|cpu,cpuacct|memory|pids|blkio):(.*)`).FindAllStringSubmatch(string(own), -1) {
		top, mount := filepath.Join("/sys/fs/cgroup", line[1], line[2], fmt.Sprint("keelson-bench-", os.Getpid())), filepath.Join(n.root, "sys/fs/cgroup", line[1])
		makeCgroup(b, top)
		must(b, os.MkdirAll(mount, 0o755))
		files, err := os.ReadDir(top)
		must(b, err)
		for _, file := range files {
			must(b, os.Symlink(filepath.Join(top, file.Name()), filepath.Join(mount, file.Name())))
		}
		must(b, os.Symlink(top, mount+"/kubepods"))
		makeCgroup(b, top+"/besteffort")
		n.mounts = append(n.mounts, mount)
	}
	for i := range pods {
		name := fmt.Sprint("web-6d4cf56db6-", 10000+i)
		pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(digest(name)[:36])}}
		pod.Status.ContainerStatuses = []v1.ContainerStatus{{
			Name: "app", Image: "registry.example/shop/web:1.2.3", ContainerID: "containerd://" + digest(name),
			State: v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: metav1.Now()}},
		}}
		for _, mount := range n.mounts {
			makeCgroup(b, mount+n.Parent(pod))
		}
		sandbox, _ := n.SandboxID(pod.UID)
		n.run(b, n.Parent(pod)+"/"+sandbox, syscall.CLONE_NEWNET, "ip link add eth0 type veth peer name veth0")
		n.containers = append(n.containers, n.run(b, n.Parent(pod)+"/"+digest(name), 0, ":"))
		logs := filepath.Join(n.root, "shop_"+name+"_"+string(pod.UID), "app")
		must(b, os.MkdirAll(logs, 0o755))
		must(b, os.WriteFile(logs+"/0.log", nil, 0o600))
		n.pods = append(n.pods, pod)
		n.runs[pod.UID] = []*cri.Container{{
			ID: digest(name), Name: "app", Image: pod.Status.ContainerStatuses[0].Image,
			State: rt.ContainerState_CONTAINER_RUNNING, StartedAt: time.Now(), LogPath: logs + "/0.log",
		}}
	}
	return n
}

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

func makeCgroup(b *testing.B, dir string) {
	must(b, os.Mkdir(dir, 0o755))
	b.Cleanup(func() { must(b, os.Remove(dir)) })
}

// run starts a process in a new cgroup. It runs a command there, and then waits to be woken.
func (n *busyNode) run(b *testing.B, path string, namespaces uintptr, command string) (wake func()) {
	for _, mount := range n.mounts {
		makeCgroup(b, mount+path)
	}
	process := exec.Command("sh", "-c", "read _; "+command+"; exec cat")
	process.SysProcAttr = &syscall.SysProcAttr{Cloneflags: namespaces}
	in, err := process.StdinPipe()
	must(b, err)
	out, err := process.StdoutPipe()
	must(b, err)
	must(b, process.Start())
	b.Cleanup(func() { _, _ = in.Close(), process.Wait() })
	for _, mount := range n.mounts {
		must(b, os.WriteFile(mount+path+"/cgroup.procs", fmt.Append(nil, process.Process.Pid), 0))
	}
	_, err = io.WriteString(in, "\n")
	must(b, err)
	wake = func() {
		_, err := io.WriteString(in, "\n")
		must(b, err)
		_, err = out.Read(make([]byte, 1))
		must(b, err)
	}
	wake()
	return wake
}

func (n *busyNode) Pods() []*v1.Pod { return n.pods }

func (n *busyNode) Containers(uid types.UID) []*cri.Container { return n.runs[uid] }

func (*busyNode) ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error) {
	return &rt.ContainerStatusResponse{}, nil
}

func (*busyNode) SandboxID(uid types.UID) (string, bool) { return digest(string(uid)), true }

func (*busyNode) Parent(pod *v1.Pod) string { return "/kubepods/besteffort/pod" + string(pod.UID) }

func (*busyNode) QOSCgroups() []string { return []string{"/kubepods", "/kubepods/besteffort"} }

func (*busyNode) PodSandboxStatus(context.Context, *rt.PodSandboxStatusRequest, ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error) {
	return &rt.PodSandboxStatusResponse{Info: map[string]string{"info": `{"image":"registry.k8s.io/pause:3.10"}`}}, nil
}

func (n *busyNode) ImageFsInfo(context.Context, *rt.ImageFsInfoRequest, ...grpc.CallOption) (*rt.ImageFsInfoResponse, error) {
	return &rt.ImageFsInfoResponse{ImageFilesystems: []*rt.FilesystemUsage{{FsId: &rt.FilesystemIdentifier{Mountpoint: n.root}}}}, nil
}

func (n *busyNode) ContainerStats(_ context.Context, in *rt.ContainerStatsRequest, _ ...grpc.CallOption) (*rt.ContainerStatsResponse, error) {
	n.b.Errorf("the runtime was asked about container %s, which has a cgroup", in.GetContainerId())
	return &rt.ContainerStatsResponse{}, nil
}

func (*busyNode) ListContainerStats(context.Context, *rt.ListContainerStatsRequest, ...grpc.CallOption) (*rt.ListContainerStatsResponse, error) {
	return &rt.ListContainerStatsResponse{}, nil
}
