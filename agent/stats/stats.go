// Package stats owns the figures of what the node and its pods use, and the
// routes that serve them. It reads cgroup files when it is asked, and measures
// disks in the background for as long as someone asks.
package stats

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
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
	"keelson/internal/kernelfile"
	"keelson/internal/wake"
	"keelson/volumes"
)

// Pool is the pods of this node, each with its current status. A pod that
// changes is replaced, never edited.
type Pool interface {
	Pods() []*v1.Pod
	SandboxID(uid types.UID) (string, bool)
	// Containers returns all that the runtime holds of a pod, the newest first, whatever its status says.
	Containers(uid types.UID) []*cri.Container
}

// Runtime is the part of CRI that knows what cgroups do not.
type Runtime interface {
	ContainerStats(context.Context, *rt.ContainerStatsRequest, ...grpc.CallOption) (*rt.ContainerStatsResponse, error)
	ListContainerStats(context.Context, *rt.ListContainerStatsRequest, ...grpc.CallOption) (*rt.ListContainerStatsResponse, error)
	ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error)
	PodSandboxStatus(context.Context, *rt.PodSandboxStatusRequest, ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error)
	ImageFsInfo(context.Context, *rt.ImageFsInfoRequest, ...grpc.CallOption) (*rt.ImageFsInfoResponse, error)
}

// Tree says where the cgroups of pods are. Both answers are empty if pods have none.
type Tree interface {
	Parent(pod *v1.Pod) string
	Tiers() []string
}

// Options are the sources of the figures.
type Options struct {
	NodeName, RootDir, PodLogsDir string
	// HostRoot is the folder that holds /proc and /sys.
	HostRoot string
	// RuntimeCgroup and SystemCgroup are reported as system containers, if set.
	RuntimeCgroup, SystemCgroup string
	// VolumePeriod is how long a volume's figures last. If negative, requests measure no volumes.
	VolumePeriod time.Duration

	Pool    Pool
	Runtime Runtime
	Node    func() *v1.Node
	Volumes func(types.UID) []volumes.Usage
	// UpperDir returns the folder of one of containerd's snapshots, or "" if it has none.
	UpperDir func(ctx context.Context, snapshotter, key string) (string, error)
	// Tree waits until the cgroups are set up.
	Tree func(context.Context) (Tree, error)
}

// Stats answers for the usage of the node and its pods.
type Stats struct {
	options  Options
	proc     string
	disk     *disk
	machine  atomic.Pointer[machine]
	stores   atomic.Pointer[stores]
	sandbox  atomic.Pointer[string] // the image of sandboxes
	started  time.Time
	demand   demand
	newAsker wake.Signal

	mu   sync.Mutex
	pods map[types.UID]*podPlaces
}

// New returns a Stats that has read nothing yet.
func New(o Options) *Stats {
	return &Stats{
		options: o, proc: filepath.Join(o.HostRoot, "proc"), disk: newDisk(), started: time.Now(),
		demand:   demand{served: make(chan struct{}), asked: map[kind]time.Time{}},
		newAsker: wake.New(), pods: map[types.UID]*podPlaces{},
	}
}

// A machine is the cgroups that belong to no pod.
type machine struct {
	*cgroup.Meter
	tree Tree
	// pods is the root if pods have no cgroup of their own.
	root, pods *place
	// system has the system containers, and all every cgroup once.
	system []namedPlace
	all    []*place
}

type namedPlace struct {
	name string
	*place
}

// cgroups waits until the tree is set up.
func (s *Stats) cgroups(ctx context.Context) (*machine, error) {
	if m := s.machine.Load(); m != nil {
		return m, nil
	}
	tree, err := s.options.Tree(ctx)
	if err != nil {
		return nil, fmt.Errorf("wait for the container runtime and the pods' cgroups: %w", err)
	}
	meter, err := cgroup.NewMeter(s.options.HostRoot)
	if err != nil {
		return nil, err
	}
	m, booted := &machine{Meter: meter, tree: tree}, s.bootTime()
	at := func(path string) *place {
		for _, p := range m.all {
			if p.path == path {
				return p
			}
		}
		p := newPlace(path, booted, false)
		m.all = append(m.all, p)
		return p
	}
	m.root = at("/")
	m.pods = m.root
	for i, tier := range tree.Tiers() {
		if p := at(tier); i == 0 {
			m.pods = p
		}
	}
	own, err := meter.Own()
	if err != nil {
		slog.Warn("The agent's own usage will not be reported", "err", err)
	}
	for _, system := range [][2]string{
		{statsapi.SystemContainerKubelet, own}, {statsapi.SystemContainerRuntime, s.options.RuntimeCgroup},
		{statsapi.SystemContainerMisc, s.options.SystemCgroup}, {statsapi.SystemContainerPods, m.pods.path},
	} {
		if system[1] != "" {
			m.system = append(m.system, namedPlace{system[0], at(filepath.Join("/", system[1]))})
		}
	}
	s.machine.CompareAndSwap(nil, m)
	return s.machine.Load(), nil
}

// Memory returns the memory of the machine, and of all pods together. The two are
// alike if pods have no cgroups of their own. Both have AvailableBytes.
func (s *Stats) Memory(ctx context.Context) (node, pods *statsapi.MemoryStats, err error) {
	m, err := s.cgroups(ctx)
	if err != nil {
		return nil, nil, err
	}
	var r kernelfile.Reader
	defer r.Close()
	root, err := m.read(&r, m.root, need{})
	if err != nil {
		return nil, nil, fmt.Errorf("read the node's memory: %w", err)
	}
	all, err := m.read(&r, m.pods, need{})
	if err != nil {
		return nil, nil, fmt.Errorf("read the pods' memory: %w", err)
	}
	if all.bounds.Memory == 0 {
		all.bounds.Memory = root.bounds.Memory
	}
	return root.memory(), all.memory(), nil
}

// MemoryCgroups returns the folders that Memory reads.
func (s *Stats) MemoryCgroups(ctx context.Context) (node, pods string, err error) {
	m, err := s.cgroups(ctx)
	if err != nil {
		return "", "", err
	}
	return m.MemoryDir(m.root.path), m.MemoryDir(m.pods.path), nil
}

// Pods returns an entry for each pod, in order: its cgroups' figures as they are now,
// and its disks' as last measured. A figure that is unknown is nil. It waits for
// neither the runtime nor a mount. The disks' figures are split as addDisk says for eviction.
func (s *Stats) Pods(ctx context.Context, pods []*v1.Pod) ([]statsapi.PodStats, error) {
	m, err := s.cgroups(ctx)
	if err != nil {
		return nil, err
	}
	var r kernelfile.Reader
	defer r.Close()
	all := make([]statsapi.PodStats, len(pods))
	for i, pod := range s.locate(m, pods) {
		all[i] = m.readPod(&r, pod, need{detail: cgroup.Processes}).summary()
		s.addDisk(&all[i], pod, nil, nil, true)
	}
	return all, nil
}
