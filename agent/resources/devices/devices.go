// Package devices owns device plugins: their registration, the health of their devices, and which
// container has which device. Stock's counterpart is the device manager.
package devices

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	quantity "k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/resources/topology"
	"keelson/internal/gates"
	"keelson/internal/keymutex"
	"keelson/internal/wake"
)

// gracePeriod is how long the devices of a disconnected plugin stay in the node's capacity.
const gracePeriod = 5 * time.Minute

// registerPeriod is how long the checkpoint's devices do, after a start. Until then a pod that was bound just before
// is admitted, and waits. Stock has no such period, and its node suite allows a little under five minutes.
const registerPeriod = 4 * time.Minute

// A Node is this machine's Node object.
type Node interface {
	Current() *v1.Node
	// Synced is closed once Current has been read from the API server.
	Synced() <-chan struct{}
	// SetDevices receives the plugins' resources after each change.
	SetDevices(capacity, allocatable v1.ResourceList)
}

// Options are the dependencies of Devices.
type Options struct {
	// Dir holds the sockets and the checkpoint.
	Dir string
	// Nodes are the machine's NUMA nodes.
	Nodes topology.Mask
	Pods  topology.Pods
	// Containers lists the runtime's containers. It fails only when ctx ends.
	Containers func(ctx context.Context) ([]*rt.Container, error)
	Node       Node
	// PatchNodeResources sets the capacity and the allocatable of some of the Node's resources, in one request.
	PatchNodeResources func(ctx context.Context, amounts v1.ResourceList) error
	// StatusChanged has a pod compute its status again.
	StatusChanged func(uid types.UID)
	// PluginTimeout, if positive, is how long a plugin may be away before the pods that wait for it are rejected.
	PluginTimeout time.Duration
	Gates         gates.Set
	Metrics       prometheus.Registerer
}

// Devices allocates the devices that plugins advertise. It is a topology.Provider.
type Devices struct {
	Options
	registrations     *prometheus.CounterVec
	allocationSeconds *prometheus.HistogramVec
	// restored is closed once the allocations have been loaded or rebuilt.
	restored chan struct{}
	started  time.Time
	// dirWasEmpty means that no agent has served device plugins from Dir before.
	dirWasEmpty bool
	// allocating is locked, by resource name, while a plugin is asked for devices.
	allocating keymutex.KeyMutex
	dirty      wake.Signal
	// saving keeps an older state from being written over a newer one.
	saving sync.Mutex

	mu        sync.Mutex
	resources map[string]*resource
	allocated map[allocationKey]*allocation
	// freedDuringRebuild is non-nil only until the allocations are rebuilt. It has the pods that ended meanwhile.
	freedDuringRebuild sets.Set[types.UID]
	waiting            sets.Set[types.UID]
	// changed is closed and replaced at each change.
	changed chan struct{}
	stopped bool
	// waitUnknownUntil is the time until which pods wait for an unknown resource, whose plugin may yet register.
	waitUnknownUntil time.Time
}

// A resource is one extended resource of a plugin. It is never forgotten, so that no pod that
// requests it starts without its devices.
type resource struct {
	// plugins are the connected instances, oldest first; two overlap in a rolling update. plugin is the newest, or nil.
	plugins []*plugin
	plugin  *plugin
	// devices is replaced, never changed.
	devices inventory
	// staleSince is when the plugin disconnected, or the resource became known without a device list.
	// It is zero while the list is current.
	staleSince time.Time
	// listed is true once a plugin has given this process a list. Until then devices is the checkpoint's.
	listed bool
	// preStart is the plugin's PreStartRequired option. It is kept after the plugin disconnects.
	preStart bool
}

func (r *resource) current() bool { return r.staleSince.IsZero() }

// ready reports whether the current plugin has listed its devices, which may differ from its predecessor's.
func (r *resource) ready() bool { return r.plugin != nil && r.plugin.devices != nil }

func (r *resource) expired() bool { return !r.current() && time.Since(r.staleSince) >= gracePeriod }

// capacity returns the number of devices, and for how long a stale list still counts.
func (r *resource) capacity() (int, time.Duration) {
	stale := time.Since(r.staleSince)
	switch {
	case r.listed:
		return len(r.devices), gracePeriod - stale
	case stale < registerPeriod:
		return len(r.devices), registerPeriod - stale
	}
	return 0, gracePeriod - stale
}

// healthy lists the healthy devices, allocated or not. There are none while the list is stale.
func (r *resource) healthy() []string {
	if !r.current() {
		return nil
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.devices)), func(id string) bool { return !r.devices[id].healthy })
}

// An allocationKey names one container's request for one resource.
type allocationKey struct {
	pod                 types.UID
	container, resource string
}

// New reads the checkpoint, and publishes the resources that it names.
func New(options Options) (*Devices, error) {
	metrics, label := promauto.With(options.Metrics), []string{"resource_name"}
	d := &Devices{
		Options: options, restored: make(chan struct{}), dirty: wake.New(), changed: make(chan struct{}),
		resources: map[string]*resource{}, allocated: map[allocationKey]*allocation{}, waiting: sets.New[types.UID](),
		registrations: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "kubelet_device_plugin_registration_total", Help: "Tries of device plugins to register."}, label),
		allocationSeconds: metrics.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kubelet_device_plugin_alloc_duration_seconds", Help: "Time that device plugins took to allocate."}, label),
	}
	if err := os.MkdirAll(d.Dir, 0o750); err != nil {
		return nil, fmt.Errorf("make the folder for device plugins: %w", err)
	}
	d.started = time.Now()
	if err := d.load(); err != nil {
		return nil, err
	}
	d.publish()
	return d, nil
}

// Run serves plugin registrations, and keeps the Node, the checkpoint and the pods' statuses up to date.
func (d *Devices) Run(ctx context.Context) error {
	defer d.disconnectAll()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return d.serve(ctx) })
	group.Go(func() error {
		if err := d.rebuild(ctx); err != nil {
			return err
		}
		return d.syncLoop(ctx)
	})
	return group.Wait()
}

func (d *Devices) syncLoop(ctx context.Context) error {
	for {
		expiry, released := d.publish(), d.Gates.Changed()
		d.mu.Lock()
		waiting := d.waiting
		d.waiting = sets.New[types.UID]()
		d.mu.Unlock()
		for uid := range waiting {
			d.Options.Pods.Refresh(uid)
		}
		for _, uid := range d.Pods() {
			d.StatusChanged(uid)
		}
		var retry <-chan time.Time
		if err := d.save(); err != nil {
			slog.Warn("Cannot record who holds which device", "err", err)
			retry = time.After(10 * time.Second)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-d.dirty:
		case <-expiry:
		case <-released:
		case <-retry:
		}
	}
}

// publish reports capacity and allocatable to the Node. The channel fires when the next grace period or timeout ends, if any.
func (d *Devices) publish() <-chan time.Time {
	capacity, allocatable := v1.ResourceList{}, v1.ResourceList{}
	var left []time.Duration
	if wait := d.PluginTimeout - time.Since(d.started); wait > 0 {
		left = append(left, wait)
	}
	d.mu.Lock()
	for name, r := range d.resources {
		if wait := d.PluginTimeout - time.Since(r.staleSince); !r.current() && wait > 0 {
			left = append(left, wait)
		}
		if r.expired() {
			continue
		}
		count, lasts := r.capacity()
		capacity[v1.ResourceName(name)] = *quantity.NewQuantity(int64(count), quantity.DecimalSI)
		allocatable[v1.ResourceName(name)] = *quantity.NewQuantity(int64(len(r.healthy())), quantity.DecimalSI)
		if !r.current() {
			left = append(left, lasts)
		}
	}
	d.mu.Unlock()
	d.Node.SetDevices(capacity, allocatable)
	if len(left) == 0 {
		return nil
	}
	return time.After(slices.Min(left))
}

// ensureResource returns a resource, and adds it if it is new. The caller holds the lock.
func (d *Devices) ensureResource(name string) *resource {
	if d.resources[name] == nil {
		d.resources[name] = &resource{staleSince: time.Now()}
	}
	return d.resources[name]
}

// notify wakes everything that waits for a change. The caller holds the lock.
func (d *Devices) notify() {
	close(d.changed)
	d.changed = make(chan struct{})
	d.dirty.Send()
}

// Free releases a pod's devices.
func (d *Devices) Free(uid types.UID) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.waiting.Delete(uid)
	if d.freedDuringRebuild != nil {
		d.freedDuringRebuild.Insert(uid)
	}
	before := len(d.allocated)
	maps.DeleteFunc(d.allocated, func(key allocationKey, _ *allocation) bool { return key.pod == uid })
	if len(d.allocated) < before || len(d.waiting) > 0 {
		d.notify()
	}
}

// Pods lists the pods that hold devices. Without a checkpoint, it waits for the rebuild.
func (d *Devices) Pods() []types.UID {
	<-d.restored
	d.mu.Lock()
	defer d.mu.Unlock()
	pods := sets.New[types.UID]()
	for key := range d.allocated {
		pods.Insert(key.pod)
	}
	return sets.List(pods)
}
