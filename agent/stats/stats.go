// Package stats reports the resource usage of the node and its pods, for eviction and for /stats/summary,
// /metrics/resource and /metrics/cadvisor. It reads cgroup files on request, and measures disk usage in
// the background only while requests come. Stock's counterparts are cAdvisor and the stats provider.
package stats

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/agent/cgroup"
	"keelson/cri"
	"keelson/internal/gates"
	"keelson/internal/kernelfile"
	"keelson/internal/wake"
	"keelson/volumes"
)

// Pool is the pods of this node, each with its current status. A pod that
// changes is replaced, never edited.
type Pool interface {
	Pods() []*v1.Pod
	SandboxID(uid types.UID) (string, bool)
	// Containers returns all of a pod's container instances in the runtime, the newest first, whatever its status says.
	Containers(uid types.UID) []*cri.Container
}

// Runtime is the part of CRI that supplies what cgroup files do not.
type Runtime interface {
	ContainerStats(context.Context, *rt.ContainerStatsRequest, ...grpc.CallOption) (*rt.ContainerStatsResponse, error)
	ListContainerStats(context.Context, *rt.ListContainerStatsRequest, ...grpc.CallOption) (*rt.ListContainerStatsResponse, error)
	ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error)
	PodSandboxStatus(context.Context, *rt.PodSandboxStatusRequest, ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error)
	ImageFsInfo(context.Context, *rt.ImageFsInfoRequest, ...grpc.CallOption) (*rt.ImageFsInfoResponse, error)
}

// Tree says where the cgroups of pods are. Both results are empty without cgroupsPerQOS.
type Tree interface {
	Parent(pod *v1.Pod) string
	QOSCgroups() []string
}

// Options are the settings and the dependencies of Stats.
type Options struct {
	NodeName, RootDir, PodLogsDir string
	// HostRoot is the folder that holds /proc and /sys.
	HostRoot string
	// RuntimeCgroup and SystemCgroup are reported as system containers, if set.
	RuntimeCgroup, SystemCgroup string
	// VolumePeriod is how long a volume's usage is cached. If it is negative, HTTP requests measure no volumes.
	VolumePeriod time.Duration
	Gates        gates.Set

	Pool    Pool
	Runtime Runtime
	Node    func() *v1.Node
	Volumes func(types.UID) []volumes.Usage
	// UpperDir returns the folder of one of containerd's snapshots, or "" if it has none.
	UpperDir func(ctx context.Context, snapshotter, key string) (string, error)
	// Tree waits until the cgroups are set up.
	Tree func(context.Context) (Tree, error)
}

// Stats reports the usage of the node and its pods.
type Stats struct {
	options    Options
	proc       string
	disk       *diskCache
	node       atomic.Pointer[nodeCgroups]
	stores     atomic.Pointer[runtimeStores]
	pauseImage atomic.Pointer[string] // the image of sandboxes
	started    time.Time
	requested  wake.Signal

	mu   sync.Mutex
	pods map[types.UID]*podCgroups
	// requestedKinds is what the next refresh must measure. refreshed is closed when that refresh ends.
	requestedKinds diskKind
	refreshed      chan struct{}
	lastRequest    map[diskKind]time.Time
}

// New returns a Stats that has read nothing yet.
func New(o Options) *Stats {
	return &Stats{
		options: o, proc: filepath.Join(o.HostRoot, "proc"), disk: &diskCache{entries: map[diskKey]*diskEntry{}}, started: time.Now(),
		requested: wake.New(), pods: map[types.UID]*podCgroups{}, refreshed: make(chan struct{}), lastRequest: map[diskKind]time.Time{},
	}
}

// nodeCgroups are the cgroups that belong to no single pod.
type nodeCgroups struct {
	*cgroup.StatsReader
	tree Tree
	// pods is kubepods, or the root without cgroupsPerQOS.
	root, pods *cgroupInfo
	// system lists the system containers. all lists every cgroup above once.
	system []containerCgroup
	all    []*cgroupInfo
}

// cgroups returns the node's cgroups. The first call waits until the tree is set up.
func (s *Stats) cgroups(ctx context.Context) (*nodeCgroups, error) {
	if n := s.node.Load(); n != nil {
		return n, nil
	}
	tree, err := s.options.Tree(ctx)
	if err != nil {
		return nil, fmt.Errorf("wait for the container runtime and the pods' cgroups: %w", err)
	}
	reader, err := cgroup.NewStatsReader(s.options.HostRoot)
	if err != nil {
		return nil, err
	}
	n, booted := &nodeCgroups{StatsReader: reader, tree: tree}, s.bootTime()
	at := func(path string) *cgroupInfo {
		if i := slices.IndexFunc(n.all, func(c *cgroupInfo) bool { return c.path == path }); i >= 0 {
			return n.all[i]
		}
		n.all = append(n.all, newCgroupInfo(path, booted, false))
		return n.all[len(n.all)-1]
	}
	n.root = at("/")
	n.pods = n.root
	for i, path := range tree.QOSCgroups() {
		if p := at(path); i == 0 {
			n.pods = p
		}
	}
	own, err := reader.Self()
	if err != nil {
		slog.Warn("The agent's own usage will not be reported", "err", err)
	}
	for _, system := range [][2]string{
		{statsapi.SystemContainerKubelet, own}, {statsapi.SystemContainerRuntime, s.options.RuntimeCgroup},
		{statsapi.SystemContainerMisc, s.options.SystemCgroup}, {statsapi.SystemContainerPods, n.pods.path},
	} {
		if system[1] != "" {
			n.system = append(n.system, containerCgroup{name: system[0], cgroupInfo: at(filepath.Join("/", system[1]))})
		}
	}
	s.node.CompareAndSwap(nil, n)
	return s.node.Load(), nil
}

// Memory returns the memory usage of the machine, and of all pods together. The two are the same
// without cgroupsPerQOS. Both have AvailableBytes.
func (s *Stats) Memory(ctx context.Context) (node, pods *statsapi.MemoryStats, err error) {
	n, err := s.cgroups(ctx)
	if err != nil {
		return nil, nil, err
	}
	var r kernelfile.Reader
	defer r.Close()
	root, err := n.read(&r, n.root, readOptions{})
	if err != nil {
		return nil, nil, fmt.Errorf("read the node's memory: %w", err)
	}
	all, err := n.read(&r, n.pods, readOptions{})
	if err != nil {
		return nil, nil, fmt.Errorf("read the pods' memory: %w", err)
	}
	all.limits.Memory = cmp.Or(all.limits.Memory, root.limits.Memory)
	s.excludeHugePages(&root)
	return root.memory(), all.memory(), nil
}

// MemoryCgroups returns the folders that Memory reads.
func (s *Stats) MemoryCgroups(ctx context.Context) (node, pods string, err error) {
	n, err := s.cgroups(ctx)
	if err != nil {
		return "", "", err
	}
	return n.MemoryDir(n.root.path), n.MemoryDir(n.pods.path), nil
}

// Pods returns an entry for each pod, in order, with current cgroup usage and cached disk usage. An unknown value
// is nil. It waits for neither the runtime nor a mount. Disk usage is split as addDisk describes for eviction.
func (s *Stats) Pods(ctx context.Context, pods []*v1.Pod) ([]statsapi.PodStats, error) {
	n, err := s.cgroups(ctx)
	if err != nil {
		return nil, err
	}
	var r kernelfile.Reader
	defer r.Close()
	all := make([]statsapi.PodStats, len(pods))
	for i, pod := range s.locate(n, pods) {
		all[i] = n.readPod(&r, pod, readOptions{metrics: cgroup.Processes}).summary()
		s.addDisk(&all[i], pod, nil, nil, true, s.withDeleted(pod.files.deletedUsage()))
	}
	return all, nil
}
