// Package dra owns dynamic resource allocation on the node: the registered drivers, and the
// ResourceClaims that they have prepared for pods. Stock's counterpart is the DRA manager.
package dra

import (
	"context"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/gates"
	"keelson/internal/keymutex"
	"keelson/internal/wake"
)

// Slices is the part of the ResourceSlice client that the package uses.
type Slices interface {
	List(ctx context.Context, options metav1.ListOptions) (*resourcev1.ResourceSliceList, error)
	DeleteCollection(ctx context.Context, options metav1.DeleteOptions, which metav1.ListOptions) error
}

// Options are the dependencies of Claims.
type Options struct {
	// Dir holds the checkpoints.
	Dir      string
	NodeName string
	// Claim reads a ResourceClaim from the API.
	Claim  func(ctx context.Context, namespace, name string) (*resourcev1.ResourceClaim, error)
	Slices Slices
	// Containers lists the runtime's containers. It fails only when ctx ends.
	Containers func(ctx context.Context) ([]*rt.Container, error)
	// Refresh wakes a pod that waits for a driver, so that it tries again.
	Refresh func(uid types.UID)
	// StatusChanged has a pod compute its status again.
	StatusChanged func(uid types.UID)
	Gates         gates.Set
	Metrics       prometheus.Registerer
}

// Claims calls the drivers to prepare and unprepare the claims of the node's pods.
type Claims struct {
	Options
	// Drivers handles the registration of DRA plugins.
	Drivers    *Drivers
	operations *prometheus.HistogramVec
	// restored opens once the claims have been loaded or rebuilt.
	restored *wake.Latch
	// saving keeps an older state from being written over a newer one.
	saving sync.Mutex
	// claimLocks has a lock for each claim, held while it is prepared or unprepared.
	claimLocks keymutex.KeyMutex

	// mu is locked before Drivers.mu.
	mu     sync.Mutex
	claims map[types.UID]*claimInfo
	// shown is the health that statuses show of the claims' devices. It is the zero report if unknown.
	shown map[deviceID]report
}

// A claimInfo is a claim that a driver may have prepared. The exported fields are stock's checkpoint format.
type claimInfo struct {
	ClaimUID    types.UID
	ClaimName   string
	Namespace   string
	PodUIDs     sets.Set[types.UID]
	DriverState map[string]driverState
	// prepared is not saved, because a reboot undoes what drivers did. After a restart, a pod that
	// still has its sandbox shows that the claim is still prepared.
	prepared bool
}

type driverState struct{ Devices []device }

type device struct {
	PoolName   string
	DeviceName string
	// ShareID tells apart the allocations of a device that several claims share.
	ShareID      *string `json:",omitempty"`
	RequestNames []string
	CDIDeviceIDs []string
}

// New reads the checkpoints.
func New(options Options) (*Claims, error) {
	c := &Claims{Options: options, restored: wake.NewLatch(), claims: map[types.UID]*claimInfo{}}
	c.Drivers = newDrivers(options)
	c.Drivers.savedReports = c.loadHealth()
	c.operations = durations(options.Metrics, "dra_operations_duration_seconds",
		"Time taken to prepare or unprepare all of a pod's claims.", "operation_name", "is_error")
	options.Metrics.MustRegister(c.inUseCollector())
	return c, c.load()
}

// Run rebuilds a lost checkpoint, and then follows the devices' health and removes the ResourceSlices of drivers that are gone.
func (c *Claims) Run(ctx context.Context) error {
	defer c.Drivers.closeAll()
	if err := c.rebuild(ctx); err != nil {
		return err
	}
	var health sync.WaitGroup
	defer health.Wait()
	health.Go(func() { c.followHealth(ctx) })
	return c.Drivers.wipeAbsent(ctx)
}

// Pods lists the pods that have claims. Without a checkpoint, it waits for the rebuild.
func (c *Claims) Pods() []types.UID {
	<-c.restored.Done()
	c.mu.Lock()
	defer c.mu.Unlock()
	pods := sets.New[types.UID]()
	for _, claim := range c.claims {
		pods.Insert(claim.PodUIDs.UnsortedList()...)
	}
	return sets.List(pods)
}

// Holds reports whether a pod has a claim that may still be prepared.
func (c *Claims) Holds(pod types.UID) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, claim := range c.claims {
		if claim.PodUIDs.Has(pod) {
			return true
		}
	}
	return false
}

// find returns a pod's claim by the name of the ResourceClaim, or nil. The caller holds the lock.
func (c *Claims) find(pod *v1.Pod, name string) *claimInfo {
	for _, claim := range c.claims {
		if claim.ClaimName == name && claim.PodUIDs.Has(pod.UID) {
			return claim
		}
	}
	return nil
}

func durations(registry prometheus.Registerer, name, help string, labels ...string) *prometheus.HistogramVec {
	return promauto.With(registry).NewHistogramVec(
		prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBucketsRange(0.1, 40, 15)}, labels)
}

// observe records an operation's duration; defer it. Stock 1.34 inverts is_error. Here it is true for an error.
func (c *Claims) observe(operation string, start time.Time, err *error) {
	c.operations.WithLabelValues(operation, strconv.FormatBool(*err != nil)).Observe(time.Since(start).Seconds())
}

// inUseCollector counts prepared claims at each scrape, so that a driver with none left has no series.
func (c *Claims) inUseCollector() prometheus.CollectorFunc {
	desc := prometheus.NewDesc("dra_resource_claims_in_use", "ResourceClaims that are prepared, by driver and for <any>.", []string{"driver_name"}, nil)
	return func(out chan<- prometheus.Metric) {
		counts := map[string]float64{"<any>": 0}
		c.mu.Lock()
		for _, claim := range c.claims {
			if claim.prepared {
				counts["<any>"]++
				for driver := range claim.DriverState {
					counts[driver]++
				}
			}
		}
		c.mu.Unlock()
		for driver, count := range counts {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, count, driver)
		}
	}
}
