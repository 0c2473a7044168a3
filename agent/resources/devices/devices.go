// Package devices owns device plugins: their registration, the health of their
// devices, and which container holds which.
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
	"keelson/internal/turns"
	"keelson/internal/wake"
)

// grace is how long the devices of a plugin that went away stay in the node's capacity.
const grace = 5 * time.Minute

// Pods is what the node runs.
type Pods interface {
	// Active lists the pods that may hold something, with their status as the node knows it.
	Active() []*v1.Pod
	// Refresh has a waiting pod try again.
	Refresh(uid types.UID)
}

// A Node is the API's object for this machine.
type Node interface {
	Current() *v1.Node
	// Synced is closed once Current shows what the API has.
	Synced() <-chan struct{}
	// SetDevices is told the plugins' resources after each change.
	SetDevices(capacity, allocatable v1.ResourceList)
}

// Options are the surroundings of Devices.
type Options struct {
	// Dir holds the sockets and the checkpoint.
	Dir string
	// Nodes are the machine's NUMA nodes.
	Nodes topology.Mask
	Pods  Pods
	// Containers lists what the runtime has. It fails only when ctx ends.
	Containers func(ctx context.Context) ([]*rt.Container, error)
	Node       Node
	// Overwrite sets the capacity and the allocatable of some of the Node's resources, once.
	Overwrite func(ctx context.Context, amounts v1.ResourceList) error
	Metrics   prometheus.Registerer
}

// Devices shares out what plugins offer. It is a topology.Provider.
type Devices struct {
	Options
	registrations *prometheus.CounterVec
	allocations   *prometheus.HistogramVec
	// restored is closed once it is known who holds what.
	restored chan struct{}
	// unused says that no agent has served device plugins from Dir before.
	unused bool
	// asking is taken while a resource's plugin is asked for devices.
	asking turns.Turns
	dirty  wake.Signal
	// saving keeps an older state from being written over a newer one.
	saving sync.Mutex

	mu        sync.Mutex
	resources map[string]*resource
	held      map[holder]*share
	// freedEarly is nil unless held is being rebuilt. It has the pods that ended meanwhile.
	freedEarly sets.Set[types.UID]
	waiting    sets.Set[types.UID]
	// changed is closed and replaced at each change.
	changed chan struct{}
	stopped bool
	// doubt is the time until which a resource that is not known may be a plugin's after all.
	doubt time.Time
}

// A resource is one kind of device. Once known it stays known, so that no pod
// that asks for it starts without it.
type resource struct {
	plugin *plugin
	// devices is replaced, never changed.
	devices inventory
	// absent is since when no plugin has vouched for devices, or zero if one does.
	absent time.Time
	// preStart outlives the plugin that asked for it.
	preStart bool
}

func (r *resource) live() bool { return r.absent.IsZero() }

// ready reports whether the plugin can be asked for devices. One that has just replaced another may have other devices.
func (r *resource) ready() bool { return r.plugin != nil && r.plugin.heard }

func (r *resource) expired() bool { return !r.live() && time.Since(r.absent) >= grace }

// healthy lists the devices that could be given out if nobody held them.
func (r *resource) healthy() []string {
	if !r.live() {
		return nil
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.devices)), func(id string) bool { return !r.devices[id].healthy })
}

// A holder is one container's request for one resource.
type holder struct {
	pod                 types.UID
	container, resource string
}

// New reads the checkpoint, and publishes the resources that it names.
func New(options Options) (*Devices, error) {
	metrics, label := promauto.With(options.Metrics), []string{"resource_name"}
	d := &Devices{
		Options: options, restored: make(chan struct{}), dirty: wake.New(), changed: make(chan struct{}),
		resources: map[string]*resource{}, held: map[holder]*share{}, waiting: sets.New[types.UID](),
		registrations: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "kubelet_device_plugin_registration_total", Help: "Tries of device plugins to register."}, label),
		allocations: metrics.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kubelet_device_plugin_alloc_duration_seconds", Help: "Time that device plugins took to allocate."}, label),
	}
	if err := os.MkdirAll(d.Dir, 0o750); err != nil {
		return nil, fmt.Errorf("make the folder for device plugins: %w", err)
	}
	if err := d.load(); err != nil {
		return nil, err
	}
	d.publish()
	return d, nil
}

// Run takes registrations, and keeps the Node and the checkpoint up to date.
func (d *Devices) Run(ctx context.Context) error {
	defer d.disconnectAll()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return d.serve(ctx) })
	group.Go(func() error {
		if err := d.rebuild(ctx); err != nil {
			return err
		}
		return d.follow(ctx)
	})
	return group.Wait()
}

func (d *Devices) follow(ctx context.Context) error {
	for {
		expiry := d.publish()
		d.mu.Lock()
		waiting := d.waiting
		d.waiting = sets.New[types.UID]()
		d.mu.Unlock()
		for uid := range waiting {
			d.Options.Pods.Refresh(uid)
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
		case <-retry:
		}
	}
}

// publish tells the node its devices. It returns the end of the next grace, or nil.
func (d *Devices) publish() <-chan time.Time {
	capacity, allocatable := v1.ResourceList{}, v1.ResourceList{}
	var left []time.Duration
	d.mu.Lock()
	for name, r := range d.resources {
		if r.expired() {
			continue
		}
		capacity[v1.ResourceName(name)] = *quantity.NewQuantity(int64(len(r.devices)), quantity.DecimalSI)
		allocatable[v1.ResourceName(name)] = *quantity.NewQuantity(int64(len(r.healthy())), quantity.DecimalSI)
		if !r.live() {
			left = append(left, grace-time.Since(r.absent))
		}
	}
	d.mu.Unlock()
	d.Node.SetDevices(capacity, allocatable)
	if len(left) == 0 {
		return nil
	}
	return time.After(slices.Min(left))
}

// know returns a resource, which it adds if need be. The caller holds the lock.
func (d *Devices) know(name string) *resource {
	if d.resources[name] == nil {
		d.resources[name] = &resource{absent: time.Now()}
	}
	return d.resources[name]
}

// announce wakes all that wait for a change. The caller holds the lock.
func (d *Devices) announce() {
	close(d.changed)
	d.changed = make(chan struct{})
	d.dirty.Send()
}

// Free takes back a pod's devices.
func (d *Devices) Free(uid types.UID) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.waiting.Delete(uid)
	if d.freedEarly != nil {
		d.freedEarly.Insert(uid)
	}
	before := len(d.held)
	maps.DeleteFunc(d.held, func(h holder, _ *share) bool { return h.pod == uid })
	if len(d.held) < before || len(d.waiting) > 0 {
		d.announce()
	}
}

// Pods lists the pods that hold devices. Without a checkpoint, it waits until the runtime has been asked.
func (d *Devices) Pods() []types.UID {
	<-d.restored
	d.mu.Lock()
	defer d.mu.Unlock()
	pods := sets.New[types.UID]()
	for h := range d.held {
		pods.Insert(h.pod)
	}
	return sets.List(pods)
}
