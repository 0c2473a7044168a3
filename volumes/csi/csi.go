// Package csi owns the node's side of the Container Storage Interface: driver registration, and the staging,
// publishing and expansion of volumes. It does the job of stock's csi volume plugin and node info manager.
//
// A vol_data.json file, in stock's place and format, is written before each call that may mount something, and is
// removed only after the call that undoes it. So the file means "may be mounted", and is all that tear-down needs.
package csi

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/client-go/tools/record"

	"keelson/internal/gates"
	"keelson/internal/keymutex"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

// Plugin is the name of the CSI volume plugin.
const Plugin = "kubernetes.io/csi"

// Objects supplies what CSI volumes need from the API.
type Objects interface {
	// CSIDriver returns the settings of a driver, or nil if it has none.
	CSIDriver(ctx context.Context, name string) (*storagev1.CSIDriverSpec, error)
	// CSIDriversChanged receives a value after a CSIDriver is added, changed or deleted.
	CSIDriversChanged() <-chan struct{}
	VolumeAttachment(ctx context.Context, name string) (*storagev1.VolumeAttachment, error)
	Secret(ctx context.Context, namespace, name string) (*v1.Secret, error)
	ExpiringToken(ctx context.Context, pod *v1.Pod, audiences []string, seconds int64) (token string, refreshAt, expiresAt time.Time, err error)
	PersistentVolume(ctx context.Context, name string) (*v1.PersistentVolume, error)
	PersistentVolumeClaim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error)
	UpdateClaimStatus(ctx context.Context, before, after *v1.PersistentVolumeClaim) (*v1.PersistentVolumeClaim, error)
}

// Node is this node's Node object, through which it coordinates with the attach/detach controller.
type Node interface {
	// SetVolumesInUse must not block.
	SetVolumesInUse([]v1.UniqueVolumeName)
	// Await waits until test is true of the Node as the API server has it.
	Await(ctx context.Context, test func(stored *v1.Node) bool) error
}

// Options are the dependencies of Volumes.
type Options struct {
	RootDir, NodeName string
	Objects           Objects
	Node              Node
	Nodes             Nodes
	CSINodes          CSINodes
	Events            record.EventRecorder
	Metrics           prometheus.Registerer
	Gates             gates.Set
	// Observe records the metric of each unpublish and unstage operation.
	Observe func(plugin, operation string, migrated bool, began time.Time, err error)
	// FileContext is the SELinux context of containers' files, or "" on a node without SELinux.
	FileContext string
}

// Volumes sets up and tears down the CSI volumes of all pods, and accepts driver registrations.
type Volumes struct {
	options Options
	layout  layout
	tracker *tracker
	calls   *prometheus.HistogramVec
	labels  labelMetrics
	// locks allows one operation at a time on each volume, and on the CSINode.
	locks keymutex.KeyMutex
	// unstageNeeded wakes the loop that unstages unused volumes, and nodeInfoStale the one that runs syncNodeInfo.
	unstageNeeded, nodeInfoStale wake.Signal

	mu sync.Mutex
	// drivers has the registrations of each driver name, the newest last. A deregistered name keeps an empty list.
	drivers map[string][]*driver
	// registered is closed and replaced when a driver registers.
	registered chan struct{}
}

// New reconstructs the volumes that an earlier run, or a stock kubelet, left on disk. It calls no driver.
func New(options Options) *Volumes {
	v := &Volumes{
		options: options, layout: layout(options.RootDir), tracker: newTracker(options.Node.SetVolumesInUse),
		unstageNeeded: wake.New(), nodeInfoStale: wake.New(), drivers: map[string][]*driver{}, registered: make(chan struct{}),
		labels: newLabelMetrics(options.Metrics),
		calls: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "csi_operations_seconds", Help: "How long calls to CSI drivers took, by their gRPC status.", Buckets: Buckets(),
		}, []string{"driver_name", "method_name", "grpc_status_code", "migrated"}),
	}
	options.Metrics.MustRegister(v.calls)
	v.reconstruct()
	return v
}

// Buckets returns the bounds, in seconds, of the histograms of work on volumes.
func Buckets() []float64 { return []float64{.1, .25, .5, 1, 2.5, 5, 10, 15, 25, 50, 120, 300, 600} }

// Run keeps the driver information in the Node and the CSINode up to date until ctx ends. Once settled
// is closed, which means that all pods are known, it also unstages the volumes that no pod uses.
func (v *Volumes) Run(ctx context.Context, settled <-chan struct{}) error {
	var running sync.WaitGroup
	running.Go(func() { v.watchNodeUID(ctx) })
	running.Go(func() { v.followLimits(ctx) })
	running.Go(func() { runWithRetry(ctx, v.nodeInfoStale, v.syncNodeInfo) })
	select {
	case <-settled:
		v.unstageNeeded.Send()
		runWithRetry(ctx, v.unstageNeeded, func(ctx context.Context) error {
			err := inParallel(ctx, slices.DeleteFunc(v.tracker.allGlobalMounts(), v.tracker.hasPods), v.unstageIfUnused)
			writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "unstaging of unused volumes"}, err)
			return err
		})
	case <-ctx.Done():
	}
	running.Wait()
	return nil
}

// runWithRetry runs work at each signal, and retries a failure with back-off.
func runWithRetry(ctx context.Context, signal wake.Signal, work func(context.Context) error) {
	const forever = time.Duration(math.MaxInt64)
	initial := wake.Backoff(time.Second, 2*time.Minute)
	for backoff, pause := initial, forever; wake.Sleep(ctx, pause, signal); {
		if pause = backoff.Step(); work(ctx) == nil {
			backoff, pause = initial, forever
		}
	}
}
