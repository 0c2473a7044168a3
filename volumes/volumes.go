// Package volumes owns the volumes of pods: their directories, mounts and contents, in the stock
// kubelet's layout on disk. It does the job of stock's volume manager and in-tree volume plugins.
//
// kinds.go lists the supported kinds of volume, and sources.go the sources of a projected volume.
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
	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/gates"
	"keelson/internal/keymutex"
	"keelson/internal/podspec"
	"keelson/internal/wake"
	"keelson/volumes/csi"
)

// operationTimeout is how long a caller waits for an operation on one volume. The operation itself
// continues. It is longer than the timeout of a CSI call, so that the caller gets that call's error.
const operationTimeout = 2*time.Minute + 10*time.Second

// Objects supplies what volumes need from the API.
type Objects interface {
	ConfigMap(ctx context.Context, namespace, name string) (*v1.ConfigMap, error)
	Secret(ctx context.Context, namespace, name string) (*v1.Secret, error)
	Token(ctx context.Context, pod *v1.Pod, audiences []string, expirationSeconds int64) (token string, refreshAt time.Time, err error)
	// TrustBundles returns all ClusterTrustBundles. Each holds its distinct certificates as plain PEM blocks, sorted.
	TrustBundles(ctx context.Context, pod *v1.Pod) ([]*certificatesv1.ClusterTrustBundle, error)
	PersistentVolumeClaim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error)
	PersistentVolume(ctx context.Context, name string) (*v1.PersistentVolume, error)
	UpdateClaimStatus(ctx context.Context, before, after *v1.PersistentVolumeClaim) (*v1.PersistentVolumeClaim, error)
}

// Workers are the pod workers, which act when a volume is damaged on the node. Neither method may block.
type Workers interface {
	// Refresh makes the pod's worker call Sync.
	Refresh(uid types.UID)
	// RestartContainers restarts those of the named containers that run now.
	RestartContainers(uid types.UID, names []string, message string)
}

// An Error is the reason that one volume of a pod is not ready.
type Error struct {
	Volume string
	// Device is set for a raw block volume that could not be mapped.
	Device bool
	Err    error
}

func (e *Error) Error() string { return fmt.Sprintf("mount volume %q: %v", e.Volume, e.Err) }

func (e *Error) Unwrap() error { return e.Err }

// Volumes sets up and tears down the volumes of all pods. A pod's tear-down must not overlap another call for that pod.
type Volumes struct {
	options Options
	layout  layout
	// locks serializes the operations on what pods share, such as a local PersistentVolume.
	locks keymutex.KeyMutex
	// csi is nil on a node without an API server.
	csi        *csi.Volumes
	operations *prometheus.HistogramVec
	waits      *prometheus.HistogramVec
	// noswapUnsupported is set once the kernel has rejected the tmpfs option noswap.
	noswapUnsupported atomic.Bool
	// checkNeeded wakes Run.
	checkNeeded wake.Signal

	mu   sync.Mutex
	pods map[types.UID]*podState
}

// Options are the dependencies of Volumes.
type Options struct {
	RootDir string
	Objects Objects
	Node    func() *v1.Node
	Workers Workers
	// Event records an event for a problem that does not stop the pod, such as a failed refresh of a ConfigMap volume.
	Event func(pod *v1.Pod, kind, reason, message string)
	// FindImage is nil on a node that cannot have image volumes.
	FindImage FindImage
	// SELinux means that the runtime changes the SELinux labels of the files that it mounts.
	SELinux bool
	Gates   gates.Set
	// CSI and Certificates are nil on a node without an API server.
	CSI          *csi.Options
	Certificates Certificates
}

// New returns the Volumes for the agent's root directory.
func New(o Options) *Volumes {
	v := &Volumes{options: o, layout: layout(o.RootDir), pods: map[types.UID]*podState{}, operations: newOperations(), waits: newWaits(), checkNeeded: wake.New()}
	if o.CSI != nil {
		options := *o.CSI
		options.RootDir, options.Observe = o.RootDir, v.observe
		v.csi = csi.New(options)
	}
	return v
}

// CSI returns the CSI volumes, or nil without an API server. The caller must run them, and pass
// them driver registrations.
func (v *Volumes) CSI() *csi.Volumes { return v.csi }

func (v *Volumes) warn(pod *v1.Pod, reason, message string) {
	v.options.Event(pod, v1.EventTypeWarning, reason, message)
}

// Sync concurrently sets up, repairs and refreshes the volumes that the pod's containers use. next is
// when to call it again, or zero. err joins one *Error for each volume that containers cannot use yet.
func (v *Volumes) Sync(ctx context.Context, pod *v1.Pod) (next time.Time, err error) {
	if err := checkName("pod UID", string(pod.UID)); err != nil {
		return time.Time{}, err
	}
	p := v.podState(pod.UID)
	// Limit how often files are rewritten and claims are read, however fast a ConfigMap or the pod is edited.
	throttled, deferred := !p.refreshes.Allow(), false
	mounted, mapped := sets.New[string](), sets.New[string]()
	for c := range podspec.Containers(pod) {
		addUsedVolumes(c, mounted, mapped)
	}
	failures := make([]error, len(pod.Spec.Volumes))
	var states []*volumeState
	var wg sync.WaitGroup
	for i := range pod.Spec.Volumes {
		volume := &pod.Spec.Volumes[i]
		r := request{pod: pod, volume: volume, asMount: mounted.Has(volume.Name), asDevice: mapped.Has(volume.Name)}
		if !r.asMount && !r.asDevice {
			continue
		}
		s := v.volumeState(p, volume)
		r.state, states = s, append(states, s)
		s.request.Store(&r)
		ready := s.ready.Load()
		done := ready != nil && ready.isUpToDate()
		switch {
		case throttled && ready != nil && (ready.contents != nil || done && ready.resync != nil):
			deferred = true
			continue
		case done && ready.resync != nil:
			wg.Go(func() { ready.resync.runIfDue(ctx, operationContext{s.podCtx, s}, pod) })
			continue
		case done:
			continue
		}
		wg.Go(func() {
			if err := v.reconcile(ctx, s); err != nil {
				failures[i] = &Error{Volume: volume.Name, Device: s.device.Load(), Err: err}
			}
		})
	}
	wg.Wait()
	if deferred {
		return time.Now().Add(refreshInterval), errors.Join(failures...)
	}
	for _, s := range states {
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

// A request is the input to the set-up of one volume of one pod.
type request struct {
	pod               *v1.Pod
	volume            *v1.Volume
	asMount, asDevice bool
	state             *volumeState
	// previous is the result of the last successful set-up, or nil.
	previous *mountedVolume
}

// A mountedVolume is the result of a set-up: a volume that containers can use. It is immutable
// once published in volumeState. The exported fields are those of a claim's record on disk.
type mountedVolume struct {
	// Claim names the volume's PersistentVolumeClaim, if it has one.
	Claim string `json:"claim"`
	// Name is the volume's name on disk, which is that of its PersistentVolume if it has one.
	Name string `json:"name"`
	Path string `json:"path"`
	// Mounts are the paths that must stay mounted.
	Mounts   []string `json:"mounts,omitempty"`
	Device   bool     `json:"device,omitempty"`
	ReadOnly bool     `json:"readOnly,omitempty"`
	// Relabel lets the runtime give the files the pod's SELinux label.
	Relabel bool `json:"relabel,omitempty"`
	// OnHost means that Path is a hostPath, which the agent does not own.
	OnHost bool `json:"onHost,omitempty"`
	// Group is a supplemental group that the PersistentVolume grants, or nil.
	Group *int64 `json:"group,omitempty"`

	// contents is set for a projection.
	contents *contents
	// resync is set for a CSI or local volume.
	resync *resync
	// image is set, and Path is not, for a volume that the runtime mounts from an image.
	image *v1.ImageVolumeSource
	// ephemeral means that the files are on the file system of the agent's root directory.
	ephemeral bool
	// measure is set if the volume is a file system or a device of its own.
	measure func(context.Context) (statsapi.FsStats, error)
	// binding is set for a claim that was read from the API, and reconstructed for one that is known only from its record.
	binding       *binding
	reconstructed bool
	// entries are the paths that must exist.
	entries []string
	// dirInfo identifies the inode of an emptyDir's or a projection's directory, which running containers have mounted.
	dirInfo  fs.FileInfo
	metadata []metadataFile
}

// isUpToDate reports whether Sync can skip the volume's set-up.
func (m *mountedVolume) isUpToDate() bool {
	return m.contents == nil && !m.reconstructed && m.isPresent()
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
		if _, ready := v.find(pod.UID, pod.Spec.Volumes[i].Name); ready != nil && ready.Group != nil {
			groups.Insert(*ready.Group)
		}
	}
	groups.Delete(securityOf(pod).SupplementalGroups...)
	return sets.List(groups)
}

// addUsedVolumes adds the names in a container's volumeMounts to mounted, and those in its volumeDevices to mapped.
func addUsedVolumes(c *v1.Container, mounted, mapped sets.Set[string]) {
	for _, mount := range c.VolumeMounts {
		mounted.Insert(mount.Name)
	}
	for _, device := range c.VolumeDevices {
		mapped.Insert(device.Name)
	}
}

// earliest returns the earlier of two times, where zero means never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
