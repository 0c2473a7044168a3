// Package dra owns dynamic resource allocation on the node: the drivers that
// have registered, and the ResourceClaims that they have prepared for pods.
package dra

import (
	"context"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/turns"
)

// Slices is the API's ResourceSlices.
type Slices interface {
	List(ctx context.Context, options metav1.ListOptions) (*resourcev1.ResourceSliceList, error)
	DeleteCollection(ctx context.Context, options metav1.DeleteOptions, which metav1.ListOptions) error
}

// Options are the surroundings of Claims.
type Options struct {
	// Dir holds the checkpoint.
	Dir      string
	NodeName string
	// Claim reads a ResourceClaim from the API.
	Claim  func(ctx context.Context, namespace, name string) (*resourcev1.ResourceClaim, error)
	Slices Slices
	// Containers lists what the runtime has. It fails only when ctx ends.
	Containers func(ctx context.Context) ([]*rt.Container, error)
	// Refresh has a pod that waits for a driver try again.
	Refresh func(uid types.UID)
	Metrics prometheus.Registerer
}

// Claims has drivers prepare and unprepare the claims of the node's pods.
type Claims struct {
	Options
	// Drivers takes the registrations.
	Drivers    *Drivers
	operations *prometheus.HistogramVec
	// restored is closed once it is known which claims may be prepared.
	restored chan struct{}
	// saving keeps an older state from being written over a newer one.
	saving sync.Mutex
	// busy is taken while a claim is worked on.
	busy turns.Turns

	mu     sync.Mutex
	claims map[types.UID]*claim
}

// A claim is one that a driver may have prepared. It is saved as it is, in stock's format.
type claim struct {
	ClaimUID    types.UID
	ClaimName   string
	Namespace   string
	PodUIDs     sets.Set[types.UID]
	DriverState map[string]driverState
	// prepared is not saved: a reboot undoes what drivers did, so only a pod that has lived on proves it.
	prepared bool
}

type driverState struct{ Devices []device }

type device struct {
	PoolName     string
	DeviceName   string
	RequestNames []string
	CDIDeviceIDs []string
}

// New reads the checkpoint.
func New(options Options) (*Claims, error) {
	c := &Claims{Options: options, restored: make(chan struct{}), claims: map[types.UID]*claim{}}
	c.Drivers = newDrivers(options)
	c.operations = durations(options.Metrics, "dra_operations_duration_seconds",
		"Time taken to prepare or unprepare all of a pod's claims.", "operation_name", "is_error")
	options.Metrics.MustRegister(inUse{c, prometheus.NewDesc("dra_resource_claims_in_use",
		"ResourceClaims that are prepared, by driver and for <any>.", []string{"driver_name"}, nil)})
	return c, c.load()
}

// Run follows the drivers, and removes the ResourceSlices of those that are gone.
func (c *Claims) Run(ctx context.Context) error {
	defer c.Drivers.closeAll()
	if err := c.rebuild(ctx); err != nil {
		return err
	}
	return c.Drivers.wipeAbsent(ctx)
}

// Pods lists the pods that have claims. Without a checkpoint, it waits until the runtime has been asked.
func (c *Claims) Pods() []types.UID {
	<-c.restored
	c.mu.Lock()
	defer c.mu.Unlock()
	pods := sets.New[types.UID]()
	for _, held := range c.claims {
		pods.Insert(held.PodUIDs.UnsortedList()...)
	}
	return sets.List(pods)
}

// find returns the claim that a pod has by a name, or nil. The caller holds the lock.
func (c *Claims) find(pod *v1.Pod, name string) *claim {
	for _, held := range c.claims {
		if held.ClaimName == name && held.PodUIDs.Has(pod.UID) {
			return held
		}
	}
	return nil
}

func wait(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
