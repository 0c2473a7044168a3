// Package resources allocates what a container gets exclusively: CPUs, the memory of NUMA nodes,
// and devices. It aligns them on the same NUMA nodes if the topology policy asks for it. Stock's
// counterpart is the admission path of the topology manager.
package resources

import (
	"context"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/cpus"
	"keelson/agent/resources/memory"
	"keelson/agent/resources/topology"
	"keelson/internal/keymutex"
	"keelson/internal/steps"
	"keelson/internal/wake"
)

// Devices is the one provider that a pod may have to wait for.
type Devices interface {
	topology.Provider
	// Ready returns why the pod must wait, or nil. Its error is never an admission error.
	Ready(pod *v1.Pod) error
}

// Options are the providers and their settings. CPUs, Memory and Topology are each nil if turned off.
type Options struct {
	CPUs     *cpus.Policy
	Memory   *memory.Policy
	Devices  Devices
	Topology *topology.Policy
	// Machine is needed with CPUs.
	Machine *topology.Machine
	// PodScope aligns all of a pod's containers together.
	PodScope bool
	// RootDir holds the checkpoints.
	RootDir string
	Runtime Runtime
	Pods    topology.Pods
	Metrics prometheus.Registerer
}

// Resources allocates to pods through all providers. Restore must return before Run or any call about a pod.
type Resources struct {
	options Options
	metrics *metrics
	// local are the CPU and memory policies, which allocate without I/O. all also has the devices.
	local, all []topology.Provider
	// checkpointed are the local providers by the path of their checkpoint.
	checkpointed         map[string]checkpointer
	reconciler           *cpus.Reconciler // nil without the static CPU policy
	unsaved, cpusChanged wake.Signal
	// deviceLocks has a lock for each device resource, and fileLocks one for each checkpoint.
	deviceLocks, fileLocks keymutex.KeyMutex

	// mu makes the local providers' hints and the allocation that follows one atomic step.
	mu sync.Mutex
	// waiting are the pods that need what a terminating pod still holds.
	waiting sets.Set[types.UID]
}

// New does no I/O.
func New(o Options) *Resources {
	r := &Resources{options: o, metrics: newMetrics(o), checkpointed: map[string]checkpointer{}, unsaved: wake.New(), cpusChanged: wake.New(), waiting: sets.New[types.UID]()}
	if o.CPUs != nil {
		r.local, r.reconciler = append(r.local, o.CPUs), cpus.NewReconciler(o.CPUs, o.Runtime, r.cpusChanged)
		r.checkpointed[filepath.Join(o.RootDir, cpuFile)] = o.CPUs
	}
	if o.Memory != nil {
		r.local = append(r.local, o.Memory)
		r.checkpointed[filepath.Join(o.RootDir, memoryFile)] = o.Memory
	}
	r.all = append(slices.Clone(r.local), o.Devices)
	return r
}

// Run reconciles the containers' cpusets, and saves the checkpoints after pods free their resources.
func (r *Resources) Run(ctx context.Context) error {
	var group errgroup.Group
	if r.reconciler != nil {
		group.Go(func() error { return r.reconciler.Run(ctx) })
	}
	for {
		select {
		case <-ctx.Done():
			return group.Wait()
		case <-r.unsaved:
			// A stale entry does no harm: the next save drops it, or the next start frees it.
			if err := r.save(ctx); err != nil && ctx.Err() == nil {
				slog.Warn("Cannot record which CPUs and memory are taken", "err", err)
			}
		}
	}
}

// Needs reports whether a pod must be assigned anything.
func (r *Resources) Needs(pod *v1.Pod) bool {
	return slices.ContainsFunc(r.all, func(p topology.Provider) bool { return p.Needs(pod) })
}

// Apply adds a container's resources to its configuration. If it has exclusive CPUs, Apply waits
// until the other containers have been moved off them.
func (r *Resources) Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error {
	for _, provider := range r.all {
		if err := provider.Apply(ctx, pod, c, config); err != nil {
			return err
		}
	}
	if r.reconciler == nil {
		return nil
	}
	r.reconciler.Creating(pod.UID, c.Name, config.GetLinux().GetResources().GetCpusetCpus())
	own := r.options.CPUs.Assigned(pod.UID, c.Name)
	if own.IsEmpty() {
		return nil
	}
	steps.Report(ctx, "waiting for the runtime to move other containers off CPUs %s", own)
	return r.reconciler.Sync(ctx)
}

// Adjust keeps a resize from setting a CFS quota on a container with exclusive CPUs. Other
// containers need nothing: the runtime keeps the cpuset if an update omits it.
func (r *Resources) Adjust(pod *v1.Pod, c *v1.Container, resources *rt.LinuxContainerResources) {
	if r.reconciler != nil && !r.options.CPUs.Assigned(pod.UID, c.Name).IsEmpty() {
		r.options.CPUs.Pin(pod.UID, c.Name, resources)
	}
}

// Started updates the cpuset of a container that is about to start, if the shared pool changed during its creation.
func (r *Resources) Started(ctx context.Context, pod *v1.Pod, c *v1.Container, _ string) {
	if r.reconciler != nil && !r.reconciler.UpToDate(pod.UID, c.Name) {
		_ = r.reconciler.Sync(ctx) // the reconciler retries
	}
}

// Free releases all that a pod holds, and wakes the pods that wait for resources.
func (r *Resources) Free(uid types.UID) {
	if r.reconciler != nil {
		r.reconciler.Forget(uid)
	}
	r.release(uid)
	r.mu.Lock()
	waiting := r.waiting.Delete(uid).UnsortedList()
	clear(r.waiting)
	r.mu.Unlock()
	for _, other := range waiting {
		r.options.Pods.Refresh(other)
	}
}

func (r *Resources) release(uid types.UID) {
	r.options.Devices.Free(uid)
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Contains(holders(r.local), uid) {
		return
	}
	for _, provider := range r.local {
		provider.Free(uid)
	}
	r.unsaved.Send()
	r.cpusChanged.Send()
}

// Pods lists the pods that hold anything.
func (r *Resources) Pods() []types.UID { return holders(r.all) }

func holders(providers []topology.Provider) (uids []types.UID) {
	for _, provider := range providers {
		uids = append(uids, provider.Pods()...)
	}
	slices.Sort(uids)
	return slices.Compact(uids)
}

// Held returns a container's exclusive CPUs and pinned memory, for the pod-resources API.
func (r *Resources) Held(uid types.UID, container string) (ids []int64, pinned []*podresourcesapi.ContainerMemory) {
	if r.options.CPUs != nil {
		ids = cpuIDs(r.options.CPUs.Assigned(uid, container))
	}
	if r.options.Memory != nil {
		pinned = containerMemory(r.options.Memory.Assigned(uid, container))
	}
	return ids, pinned
}

// Allocatable returns the CPUs that can be exclusive and the memory that can be pinned, whether or not they are.
func (r *Resources) Allocatable() (ids []int64, pinnable []*podresourcesapi.ContainerMemory) {
	if r.options.CPUs != nil {
		ids = cpuIDs(r.options.CPUs.Allocatable())
	}
	if r.options.Memory != nil {
		pinnable = containerMemory(r.options.Memory.Allocatable())
	}
	return ids, pinnable
}

func cpuIDs(cpus cpuset.CPUSet) (ids []int64) {
	for _, id := range cpus.List() {
		ids = append(ids, int64(id))
	}
	return ids
}

func containerMemory(blocks []memory.Block) (all []*podresourcesapi.ContainerMemory) {
	for _, block := range blocks {
		where := &podresourcesapi.TopologyInfo{}
		for _, id := range block.NUMAAffinity {
			where.Nodes = append(where.Nodes, &podresourcesapi.NUMANode{ID: int64(id)})
		}
		all = append(all, &podresourcesapi.ContainerMemory{MemoryType: string(block.Type), Size: block.Size, Topology: where})
	}
	return all
}
