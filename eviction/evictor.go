// Package eviction keeps a node from running out of memory, disk, inodes and PIDs. It owns the eviction
// thresholds, the pressure conditions, the ranking of pods, and local storage limits. Stock's counterpart is
// the eviction manager.
//
// Memory, disks, PIDs and storage limits each have their own loop, so that none blocks another.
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
	// releaseTimeout is how long, past its grace period, an evicted pod delays the next eviction.
	releaseTimeout = 30 * time.Second
	statsTimeout   = 5 * time.Second
	diskTimeout    = 2 * time.Minute
)

// Stats measures the node and its pods.
type Stats interface {
	Memory(ctx context.Context) (node, pods *statsapi.MemoryStats, err error)
	// MemoryCgroups returns the directories of the cgroups that Memory reads.
	MemoryCgroups(ctx context.Context) (node, pods string, err error)
	// Filesystems returns the same pointer where two are one file system.
	Filesystems(ctx context.Context) (nodefs, imagefs, containerfs *statsapi.FsStats, err error)
	Rlimit() (*statsapi.RlimitStats, error)
	// Pods returns an entry for each pod, in order. It is quick: its disk usage is as last measured. Files that
	// belong to no running container are reported as a last container without a name.
	Pods(ctx context.Context, pods []*v1.Pod) ([]statsapi.PodStats, error)
	// MeasureDisk updates the pods' disk usage, and waits even for a large volume. RefreshDisk does not wait for a
	// large volume, and walks it less often.
	MeasureDisk(ctx context.Context, pods []*v1.Pod) error
	RefreshDisk(ctx context.Context, pods []*v1.Pod) error
	// Recount returns a pod's disk usage without that of its exited containers. If over is true only with the
	// pod's deleted but open files, those are measured again, so that no file counts twice.
	Recount(ctx context.Context, pod *v1.Pod, over func(statsapi.PodStats) bool) (statsapi.PodStats, error)
}

// Pods are the node's pods.
type Pods interface {
	// Active returns the pods that hold resources.
	Active() []*v1.Pod
	// Synced is closed once Active is complete.
	Synced() <-chan struct{}
	// RemoveTerminatedContainers removes the dead containers that no status needs.
	RemoveTerminatedContainers(ctx context.Context) error
	// RemoveExitedContainers removes those exited containers of a running pod that its status no longer needs.
	RemoveExitedContainers(ctx context.Context, uid types.UID) error
}

// A Request holds the parameters of one pod's eviction.
type Request struct {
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
	Evict        func(ctx context.Context, uid types.UID, request Request) error
	RemoveImages func(ctx context.Context) error
	// PingRuntime fails if the container runtime does not answer.
	PingRuntime func(ctx context.Context) error
	// WaitForNode waits for the Node object from the API server, and returns nil if ctx ends first.
	WaitForNode func(ctx context.Context) *v1.Node
	// SetPressure is given the conditions that are known so far. It must not block.
	SetPressure func(map[v1.NodeConditionType]bool)
	// Warn records an event about the node.
	Warn func(reason, message string)
}

// An Evictor monitors the node's resources and evicts pods.
type Evictor struct {
	settings   Settings
	thresholds []threshold
	node       Node
	evictions  *prometheus.CounterVec
	monitors   []*monitor
	running    sync.WaitGroup

	mu       sync.Mutex
	pressure map[v1.NodeConditionType]bool
	// restored is set once the pressure conditions have been read from the Node object.
	restored bool
	// evicted holds the evicted pods that are still active. evictionCount counts all evictions started.
	evicted       map[types.UID]*evictedPod
	evictionCount int
}

// New returns an Evictor, or says which setting is wrong.
func New(settings Settings, node Node, metrics prometheus.Registerer) (*Evictor, error) {
	thresholds, err := settings.thresholds()
	if err != nil {
		return nil, err
	}
	e := &Evictor{
		settings: settings, thresholds: thresholds, node: node,
		pressure: map[v1.NodeConditionType]bool{}, evicted: map[types.UID]*evictedPod{},
		evictions: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "kubelet_evictions", Help: "Pods evicted, by the signal or limit that caused it.",
		}, []string{"eviction_signal"}),
	}
	e.monitors = []*monitor{
		{condition: v1.NodeMemoryPressure, read: e.readMemory, reclaim: e.reclaimMemory, minInterval: 50 * time.Millisecond, pressureInterval: time.Second},
		{condition: v1.NodeDiskPressure, read: e.readDisks, reclaim: e.reclaimDisk, minInterval: 2 * time.Second, pressureInterval: 10 * time.Second},
		{condition: v1.NodePIDPressure, read: e.readPIDs, reclaim: e.reclaimPIDs, minInterval: time.Second, pressureInterval: time.Second},
	}
	for _, m := range e.monitors {
		m.wake = wake.New()
	}
	return e, metrics.Register(e.evictions)
}

// Run monitors and evicts until ctx ends.
func (e *Evictor) Run(ctx context.Context) error {
	for _, m := range e.monitors {
		e.running.Go(func() { e.runMonitor(ctx, m) })
	}
	if e.settings.StorageLimits {
		e.running.Go(func() { e.enforceLimits(ctx) })
	}
	if stored := e.node.WaitForNode(ctx); stored != nil {
		e.restoreConditions(stored)
	}
	e.running.Wait()
	return nil
}

// restoreConditions starts a transition period for each condition that was true before the agent restarted.
func (e *Evictor) restoreConditions(stored *v1.Node) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.restored = true
	for _, m := range e.monitors {
		if slices.ContainsFunc(stored.Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == m.condition && c.Status == v1.ConditionTrue
		}) {
			m.lastMet = time.Now()
		}
		m.wake.Send()
	}
}

// setCondition publishes a condition if it has changed. It publishes false only after restoreConditions. The
// caller holds mu.
func (e *Evictor) setCondition(condition v1.NodeConditionType, underPressure bool) {
	if was, known := e.pressure[condition]; known && was == underPressure || !known && !underPressure && !e.restored {
		return
	}
	e.pressure[condition] = underPressure
	e.node.SetPressure(maps.Clone(e.pressure))
}

// An errorLog logs an error only if it differs from the previous one.
type errorLog struct{ last string }

func (l *errorLog) log(ctx context.Context, what string, err error) {
	if err == nil {
		l.last = ""
	} else if ctx.Err() == nil && err.Error() != l.last {
		l.last = err.Error()
		slog.Warn(what, "err", err)
	}
}
