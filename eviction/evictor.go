// Package eviction keeps a node from running out of memory, disk, inodes and PIDs.
// It owns the thresholds, the pressure conditions, the choice of a pod to evict,
// and pods' storage limits.
//
// Memory, disks, PIDs and limits each have a loop, so that none waits for another.
package eviction

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/wake"
)

// Reason is the reason in an evicted pod's status and event.
const Reason = "Evicted"

const (
	// releaseTimeout is how long, past its grace period, an evicted pod holds up the next.
	releaseTimeout = 30 * time.Second
	statsTimeout   = 5 * time.Second
	diskTimeout    = 2 * time.Minute
)

// Stats measures the node and its pods.
type Stats interface {
	Memory(ctx context.Context) (node, pods *statsapi.MemoryStats, err error)
	// MemoryCgroups returns the folders of the cgroups that Memory reads.
	MemoryCgroups(ctx context.Context) (node, pods string, err error)
	// Filesystems returns the same pointer where two are one file system.
	Filesystems(ctx context.Context) (nodefs, imagefs, containerfs *statsapi.FsStats, err error)
	Rlimit() (*statsapi.RlimitStats, error)
	// Pods returns an entry for each pod, in order. It is quick: its disk figures are as last measured.
	// The files that belong to no running container are those of a last container, which has no name.
	Pods(ctx context.Context, pods []*v1.Pod) ([]statsapi.PodStats, error)
	// MeasureDisk waits even for a large volume. RefreshDisk does not, and walks one less often.
	MeasureDisk(ctx context.Context, pods []*v1.Pod) error
	RefreshDisk(ctx context.Context, pods []*v1.Pod) error
	// Recount returns a pod's disk figures without what its ended runs hold. If over holds
	// only with its deleted files, they are measured again, so that no file counts twice.
	Recount(ctx context.Context, pod *v1.Pod, over func(statsapi.PodStats) bool) (statsapi.PodStats, error)
}

// Pods are the node's pods.
type Pods interface {
	// Active returns those that hold resources.
	Active() []*v1.Pod
	// Settled is closed once Active is complete.
	Settled() <-chan struct{}
	// RemoveDead removes the dead containers that no status needs.
	RemoveDead(ctx context.Context) error
	// RemoveEnded removes those of a live pod's ended runs that can safely go.
	RemoveEnded(ctx context.Context, uid types.UID) error
}

// An Order says how to evict a pod.
type Order struct {
	Message string
	// Disruption is set if the node is the cause, and not the pod's own limit.
	Disruption  bool
	Grace       time.Duration
	Annotations map[string]string
}

// A Node is what an Evictor watches and acts on.
type Node struct {
	Stats Stats
	Pods  Pods
	// PodCgroup returns a pod's cgroup below the node's, or "" if it has none.
	PodCgroup func(ctx context.Context, pod *v1.Pod) string
	// Evict returns when the pod has released what it held.
	Evict        func(ctx context.Context, uid types.UID, order Order) error
	RemoveImages func(ctx context.Context) error
	// PingRuntime fails if the container runtime does not answer.
	PingRuntime func(ctx context.Context) error
	// Stored waits for the Node as the API has it, and returns nil if ctx ends first.
	Stored func(ctx context.Context) *v1.Node
	// SetPressure is given the conditions that are known so far. It must not block.
	SetPressure func(map[v1.NodeConditionType]bool)
	// Warn records an event about the node.
	Warn func(reason, message string)
}

// An Evictor watches one node.
type Evictor struct {
	settings   Settings
	thresholds []threshold
	node       Node
	evictions  *prometheus.CounterVec
	watches    []*watch
	running    sync.WaitGroup

	mu       sync.Mutex
	pressure map[v1.NodeConditionType]bool
	// inherited is set once the conditions of the agent's last run are known.
	inherited bool
	// victims are the active pods that have been evicted, and begun counts all evictions.
	victims map[types.UID]*victim
	begun   int
}

// New returns an Evictor, or says which setting is wrong.
func New(settings Settings, node Node, metrics prometheus.Registerer) (*Evictor, error) {
	thresholds, err := settings.thresholds()
	if err != nil {
		return nil, err
	}
	e := &Evictor{
		settings: settings, thresholds: thresholds, node: node,
		pressure: map[v1.NodeConditionType]bool{}, victims: map[types.UID]*victim{},
		evictions: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "kubelet_evictions", Help: "Pods evicted, by the signal or limit that caused it.",
		}, []string{"eviction_signal"}),
	}
	e.watches = []*watch{
		{condition: v1.NodeMemoryPressure, read: e.readMemory, relieve: e.relieveMemory, fastest: 50 * time.Millisecond, pressed: time.Second},
		{condition: v1.NodeDiskPressure, read: e.readDisks, relieve: e.relieveDisk, fastest: 2 * time.Second, pressed: 10 * time.Second},
		{condition: v1.NodePIDPressure, read: e.readPIDs, relieve: e.relievePIDs, fastest: time.Second, pressed: time.Second},
	}
	for _, w := range e.watches {
		w.wake = wake.New()
	}
	e.watches[0].alarms = &alarms{folders: node.Stats.MemoryCgroups, ring: e.watches[0].wake}
	return e, metrics.Register(e.evictions)
}

// Run works until ctx ends.
func (e *Evictor) Run(ctx context.Context) error {
	for _, w := range e.watches {
		e.running.Go(func() { e.follow(ctx, w) })
	}
	if e.settings.StorageLimits {
		e.running.Go(func() { e.enforceLimits(ctx) })
	}
	if stored := e.node.Stored(ctx); stored != nil {
		e.inherit(stored)
	}
	e.running.Wait()
	return nil
}

// inherit starts a transition period for each condition that the last run left true.
func (e *Evictor) inherit(stored *v1.Node) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.inherited = true
	for _, w := range e.watches {
		if slices.ContainsFunc(stored.Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == w.condition && c.Status == v1.ConditionTrue
		}) {
			w.lastMet = time.Now()
		}
		w.wake.Send()
	}
}

// report publishes a condition. It is not called false until the stored one is known. The caller holds the lock.
func (e *Evictor) report(condition v1.NodeConditionType, pressed bool) {
	if was, known := e.pressure[condition]; known && was == pressed || !known && !pressed && !e.inherited {
		return
	}
	e.pressure[condition] = pressed
	e.node.SetPressure(maps.Clone(e.pressure))
}

// A faultLog logs a lasting fault once.
type faultLog struct{ last string }

func (f *faultLog) note(ctx context.Context, what string, err error) {
	if err == nil {
		f.last = ""
	} else if ctx.Err() == nil && err.Error() != f.last {
		f.last = err.Error()
		slog.Warn(what, "err", err)
	}
}
