// Package resources owns what a container gets to itself: CPUs, the memory of NUMA
// nodes, and devices, all from the same nodes if the topology policy asks for it.
package resources

import (
	"context"
	"log/slog"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/resources/cpus"
	"keelson/agent/resources/memory"
	"keelson/agent/resources/topology"
	"keelson/internal/steps"
	"keelson/internal/turns"
	"keelson/internal/wake"
)

// Pods are the node's pods.
type Pods interface {
	// Active lists those that hold resources.
	Active() []*v1.Pod
	// Refresh has a pod's Assign tried again.
	Refresh(uid types.UID)
}

// Devices is the one provider that a pod may have to wait for.
type Devices interface {
	topology.Provider
	// Ready says what the pod must wait for, if anything. Its error is never a refusal.
	Ready(pod *v1.Pod) error
}

// Options are the parts to compose. CPUs, Memory, Devices and Topology are each nil if off.
type Options struct {
	CPUs     *cpus.Policy
	Memory   *memory.Policy
	Devices  Devices
	Topology *topology.Policy
	// PodScope aligns all of a pod's containers together.
	PodScope bool
	// RootDir holds the checkpoints.
	RootDir string
	Runtime Runtime
	Pods    Pods
}

// Resources gives pods their share. Restore must return before Run or any call about a pod.
type Resources struct {
	o Options
	// local are the providers that answer at once, and all has the devices too.
	local, all []topology.Provider
	mover      *cpus.Mover // nil without the static CPU policy
	unsaved    wake.Signal
	// kinds has a turn for each kind of device, and files one for each checkpoint.
	kinds, files turns.Turns

	// mu makes one step of the local providers' hints and their allocation.
	mu sync.Mutex
	// waiting are the pods that want what a stopping one holds.
	waiting sets.Set[types.UID]
}

// New composes the parts. It does no I/O.
func New(o Options) *Resources {
	r := &Resources{o: o, unsaved: wake.New(), waiting: sets.New[types.UID]()}
	if o.CPUs != nil {
		r.local, r.mover = append(r.local, o.CPUs), cpus.NewMover(o.CPUs, o.Runtime)
	}
	if o.Memory != nil {
		r.local = append(r.local, o.Memory)
	}
	if r.all = slices.Clone(r.local); o.Devices != nil {
		r.all = append(r.all, o.Devices)
	}
	return r
}

// Run keeps the shared CPUs' containers in place, and records what pods give back.
func (r *Resources) Run(ctx context.Context) error {
	var group errgroup.Group
	if r.mover != nil {
		group.Go(func() error { return r.mover.Run(ctx) })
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

// Apply completes a container's configuration. If it has exclusive CPUs, the others have left them on return.
func (r *Resources) Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error {
	for _, provider := range r.all {
		if err := provider.Apply(ctx, pod, c, config); err != nil {
			return err
		}
	}
	if r.mover == nil {
		return nil
	}
	r.mover.Creating(pod.UID, c.Name, config.GetLinux().GetResources().GetCpusetCpus())
	own := r.o.CPUs.Held(pod.UID, c.Name)
	if own.IsEmpty() {
		return nil
	}
	steps.Report(ctx, "waiting for the runtime to move other containers off CPUs %s", own)
	return r.mover.Sync(ctx)
}

// Adjust keeps a resize from giving exclusive CPUs a quota. The runtime leaves alone the CPUs that an update omits.
func (r *Resources) Adjust(pod *v1.Pod, c *v1.Container, resources *rt.LinuxContainerResources) {
	if r.mover != nil && !r.o.CPUs.Held(pod.UID, c.Name).IsEmpty() {
		r.o.CPUs.Pin(pod.UID, c.Name, resources)
	}
}

// Started moves a container that is about to start, if the shared CPUs changed while it was being created.
func (r *Resources) Started(ctx context.Context, pod *v1.Pod, c *v1.Container, _ string) {
	if r.mover != nil && !r.mover.InPlace(pod.UID, c.Name) {
		_ = r.mover.Sync(ctx) // the mover keeps trying
	}
}

// Free takes back all that a pod holds, and wakes the pods that wait for some.
func (r *Resources) Free(uid types.UID) {
	if r.mover != nil {
		r.mover.Forget(uid)
	}
	r.release(uid)
	r.mu.Lock()
	waiting := r.waiting.Delete(uid).UnsortedList()
	clear(r.waiting)
	r.mu.Unlock()
	for _, other := range waiting {
		r.o.Pods.Refresh(other)
	}
}

func (r *Resources) release(uid types.UID) {
	if r.o.Devices != nil {
		r.o.Devices.Free(uid)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Contains(holders(r.local), uid) {
		return
	}
	for _, provider := range r.local {
		provider.Free(uid)
	}
	r.unsaved.Send()
	if r.mover != nil {
		r.mover.Changed()
	}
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
