// Package volumes owns the volumes of pods: their folders, mounts and contents,
// laid out on disk as a stock kubelet has them.
package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/podspec"
	"keelson/internal/turns"
	"keelson/internal/wake"
	"keelson/volumes/csi"
)

// operationTimeout is how long a caller waits for one volume. The work itself goes on.
// It outlasts a call to a CSI driver, so that the call's own error is heard.
const operationTimeout = 2*time.Minute + 10*time.Second

// Objects supplies what volumes need from the API.
type Objects interface {
	ConfigMap(ctx context.Context, namespace, name string) (*v1.ConfigMap, error)
	Secret(ctx context.Context, namespace, name string) (*v1.Secret, error)
	Token(ctx context.Context, pod *v1.Pod, audiences []string, expirationSeconds int64) (token string, refreshAt time.Time, err error)
	PersistentVolumeClaim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error)
	PersistentVolume(ctx context.Context, name string) (*v1.PersistentVolume, error)
	UpdateClaimStatus(ctx context.Context, before, after *v1.PersistentVolumeClaim) (*v1.PersistentVolumeClaim, error)
}

// Workers act on pods whose volumes were damaged on the node. Neither method may block.
type Workers interface {
	// Refresh has Sync called for a pod.
	Refresh(uid types.UID)
	// RestartContainers restarts those of the named containers that run now.
	RestartContainers(uid types.UID, names []string, message string)
}

// An Error says why one volume of a pod is not ready.
type Error struct {
	Volume string
	// Device means that it is a raw block volume, and could not be mapped.
	Device bool
	Err    error
}

// Error names the volume and the cause.
func (e *Error) Error() string { return fmt.Sprintf("mount volume %q: %v", e.Volume, e.Err) }

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// Volumes sets up and releases the volumes of all pods. A pod's Release must
// not overlap another call for that pod.
type Volumes struct {
	layout  layout
	objects Objects
	node    func() *v1.Node
	workers Workers
	event   func(pod *v1.Pod, kind, reason, message string)
	// locks orders the work on each PersistentVolume, which several pods may use.
	locks turns.Turns
	// csi and findImage are nil on a node that cannot have such volumes.
	csi        *csi.Volumes
	findImage  FindImage
	operations *prometheus.HistogramVec
	// noswapUnsupported is set once the kernel has refused to keep a tmpfs out of swap.
	noswapUnsupported atomic.Bool
	// selinux means that the runtime changes the SELinux labels of the files that it mounts.
	selinux bool
	// checkNeeded wakes Run.
	checkNeeded wake.Signal

	mu   sync.Mutex
	pods map[types.UID]*podState
}

// Options are what Volumes need.
type Options struct {
	RootDir string
	Objects Objects
	Node    func() *v1.Node
	Workers Workers
	// Event reports what does not stop a pod, such as contents that cannot be refreshed.
	Event     func(pod *v1.Pod, kind, reason, message string)
	FindImage FindImage
	SELinux   bool
	// CSI is nil on a node without an API server.
	CSI *csi.Options
}

// New returns the volumes under the agent's root folder.
func New(o Options) *Volumes {
	v := &Volumes{
		layout: layout(o.RootDir), objects: o.Objects, node: o.Node, workers: o.Workers, event: o.Event, findImage: o.FindImage,
		selinux: o.SELinux, pods: map[types.UID]*podState{}, operations: newOperations(), checkNeeded: wake.New(),
	}
	if o.CSI != nil {
		options := *o.CSI
		options.RootDir, options.Observe = o.RootDir, v.observe
		v.csi = csi.New(options)
	}
	return v
}

// CSI returns the CSI volumes, or nil without an API server. The caller runs them, and passes them the drivers' registrations.
func (v *Volumes) CSI() *csi.Volumes { return v.csi }

func (v *Volumes) warn(pod *v1.Pod, reason, message string) {
	v.event(pod, v1.EventTypeWarning, reason, message)
}

// Sync sets up the volumes that the pod's containers use, side by side, repairs them, and
// brings their contents up to date. next is when to call again, or zero. err joins one
// *Error for each volume that containers cannot use yet.
func (v *Volumes) Sync(ctx context.Context, pod *v1.Pod) (next time.Time, err error) {
	if err := checkName("pod UID", string(pod.UID)); err != nil {
		return time.Time{}, err
	}
	p := v.podState(pod.UID)
	// However fast a ConfigMap or the pod is edited, its files are rewritten and its claims read at a bounded rate.
	paused, deferred := !p.refreshes.Allow(), false
	mounted, mapped := usedVolumes(pod)
	failures := make([]error, len(pod.Spec.Volumes))
	var slots []*volumeState
	var working sync.WaitGroup
	for i := range pod.Spec.Volumes {
		volume := &pod.Spec.Volumes[i]
		r := request{pod: pod, volume: volume, asMount: mounted.Has(volume.Name), asDevice: mapped.Has(volume.Name)}
		if !r.asMount && !r.asDevice {
			continue
		}
		s := v.volumeState(p, volume)
		r.state, slots = s, append(slots, s)
		s.request.Store(&r)
		ready := s.ready.Load()
		done := ready != nil && ready.isUpToDate()
		switch {
		case paused && ready != nil && (ready.contents != nil || done && ready.resync != nil):
			deferred = true
			continue
		case done && ready.resync != nil:
			working.Go(func() { ready.resync.runIfDue(ctx, operationContext{s.podCtx, s}, pod) })
			continue
		case done:
			continue
		}
		working.Go(func() {
			if err := v.reconcile(ctx, s); err != nil {
				failures[i] = &Error{Volume: volume.Name, Device: s.device.Load(), Err: err}
			}
		})
	}
	working.Wait()
	if deferred {
		return time.Now().Add(refreshInterval), errors.Join(failures...)
	}
	for _, s := range slots {
		switch ready := s.ready.Load(); {
		case ready == nil:
		case ready.contents != nil:
			next = earliest(next, ready.contents.refreshAt)
		case ready.resync != nil:
			next = earliest(next, ready.resync.next())
		case ready.reconstructed:
			next = earliest(next, time.Now().Add(staleRetry))
		}
	}
	return next, errors.Join(failures...)
}

// A request asks for one volume of one pod.
type request struct {
	pod               *v1.Pod
	volume            *v1.Volume
	asMount, asDevice bool
	state             *volumeState
	// previous is the outcome of the last request that succeeded, or nil.
	previous *mountedVolume
}

// mountedVolume describes a volume that containers can use. It never changes once returned.
type mountedVolume struct {
	// name is the volume's name on disk: its PersistentVolume's, if it has one.
	name     string
	path     string
	device   bool
	readOnly bool
	// relabel lets the runtime give the files the pod's SELinux label.
	relabel bool
	// onHost means that path belongs to the node, not to the agent.
	onHost bool
	// group is a supplemental group that the PersistentVolume grants, or nil.
	group *int64
	// contents is set for the kinds whose files follow the API.
	contents *contents
	// resync is set for a CSI or local volume.
	resync *resync
	// image is set, and path is not, for a volume that the runtime mounts from an image.
	image *v1.ImageVolumeSource
	// claim names the volume's PersistentVolumeClaim, if it has one.
	claim string
	// ephemeral means that its files are on the agent's own file system.
	ephemeral bool
	// measure is set if the volume is a file system or a device of its own.
	measure func(context.Context) (statsapi.FsStats, error)
	// binding is set for a claim that has been read. unconfirmed is set for one that is known only from its record.
	binding       *binding
	reconstructed bool

	// mounts must stay mounted, and entries must stay on disk.
	mounts, entries []string
	// dirInfo identifies the folder of an emptyDir or a projection, which running containers have mounted.
	dirInfo  fs.FileInfo
	metadata []metadataFile
}

// isUpToDate reports whether a volume needs no further set-up.
func (p *mountedVolume) isUpToDate() bool {
	return p.contents == nil && !p.reconstructed && p.isPresent()
}

// setUp calls the set-up function of the volume's kind. An in-tree cloud volume goes to its CSI driver.
func (v *Volumes) setUp(ctx context.Context, r request) (*mountedVolume, error) {
	if err := checkName("volume name", r.volume.Name); err != nil {
		return nil, err
	}
	if k := kindOf(&r.volume.VolumeSource); k.setUp != nil {
		return k.setUp(v, ctx, r)
	}
	pv, err := csi.MigrateInline(r.volume, r.pod.Namespace)
	if pv == nil {
		return nil, cmp.Or(err, unsupportedError(fieldOf(&r.volume.VolumeSource)))
	}
	return v.setUpCSI(ctx, r, csi.Request{PV: pv, ReadOnly: pv.Spec.CSI.ReadOnly, Migrated: true})
}

// SupplementalGroups returns the groups that a pod's PersistentVolumes grant to its
// containers by annotation. It is complete once Sync has succeeded.
func (v *Volumes) SupplementalGroups(pod *v1.Pod) []int64 {
	groups := sets.New[int64]()
	for i := range pod.Spec.Volumes {
		if _, ready := v.find(pod.UID, pod.Spec.Volumes[i].Name); ready != nil && ready.group != nil {
			groups.Insert(*ready.group)
		}
	}
	if security := pod.Spec.SecurityContext; security != nil {
		groups.Delete(security.SupplementalGroups...)
	}
	return sets.List(groups)
}

// usedVolumes returns the names that containers mount, and those that they take as devices.
func usedVolumes(pod *v1.Pod) (mounted, mapped sets.Set[string]) {
	mounted, mapped = sets.New[string](), sets.New[string]()
	for c := range podspec.Containers(pod) {
		for _, mount := range c.VolumeMounts {
			mounted.Insert(mount.Name)
		}
		for _, device := range c.VolumeDevices {
			mapped.Insert(device.Name)
		}
	}
	return mounted, mapped
}

// earliest returns the earlier of two times, where zero means never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
