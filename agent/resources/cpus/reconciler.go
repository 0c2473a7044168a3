package cpus

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

const (
	// updateTimeout limits how long one stuck container can delay the start of an exclusive one.
	updateTimeout        = 10 * time.Second
	parallelUpdates      = 8
	firstRetry, maxRetry = 100 * time.Millisecond, time.Minute
)

// A Runtime lists containers and changes their CPUs.
type Runtime interface {
	ListContainers(context.Context, *rt.ListContainersRequest, ...grpc.CallOption) (*rt.ListContainersResponse, error)
	UpdateContainerResources(context.Context, *rt.UpdateContainerResourcesRequest, ...grpc.CallOption) (*rt.UpdateContainerResourcesResponse, error)
}

type containerKey struct {
	pod  types.UID
	name string
}

// A Reconciler keeps the cpusets of existing containers equal to what the policy assigns them.
type Reconciler struct {
	policy  *Policy
	runtime Runtime
	changed wake.Signal

	mu sync.Mutex
	// applied is the cpuset that each container is known to have.
	applied map[containerKey]string
	waiters []chan<- error
}

// NewReconciler returns a Reconciler that knows no cpuset yet, so its first pass updates every container.
// The caller sends changed after CPUs were allocated or freed.
func NewReconciler(policy *Policy, runtime Runtime, changed wake.Signal) *Reconciler {
	return &Reconciler{policy: policy, runtime: runtime, changed: changed, applied: map[containerKey]string{}}
}

// Sync starts a pass and waits until it has tried to update every container.
func (r *Reconciler) Sync(ctx context.Context) error {
	done := make(chan error, 1)
	r.mu.Lock()
	r.waiters = append(r.waiters, done)
	r.mu.Unlock()
	r.changed.Send()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Creating records the cpuset that a container is about to be created with.
func (r *Reconciler) Creating(uid types.UID, name, cpus string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.applied[containerKey{uid, name}] = cpus
}

// UpToDate reports whether a container is known to have the cpuset that the policy assigns it.
func (r *Reconciler) UpToDate(uid types.UID, name string) bool {
	var want rt.LinuxContainerResources
	r.policy.Pin(uid, name, &want)
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.applied[containerKey{uid, name}] == want.GetCpusetCpus()
}

// Forget drops what is known of a pod's containers.
func (r *Reconciler) Forget(uid types.UID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.applied, func(c containerKey, _ string) bool { return c.pod == uid })
}

// Run reconciles after each change, and retries with back-off until every container is up to date.
func (r *Reconciler) Run(ctx context.Context) error {
	for backoff := wake.Backoff(firstRetry, maxRetry); ; {
		r.mu.Lock()
		waiters := r.waiters
		r.waiters = nil
		r.mu.Unlock()
		converged, err := r.reconcile(ctx)
		for _, waiter := range waiters {
			waiter <- err
		}
		var retry <-chan time.Time
		if !converged {
			retry = time.After(backoff.Step())
		}
		select {
		case <-ctx.Done():
			return nil
		case <-r.changed:
			backoff = wake.Backoff(firstRetry, maxRetry)
		case <-retry:
		}
	}
}

func (r *Reconciler) reconcile(ctx context.Context) (converged bool, err error) {
	// Read before the list, so that a container created later is not recorded with a newer pool than it has.
	shared := r.policy.Shared().String()
	reply, err := r.runtime.ListContainers(ctx, &rt.ListContainersRequest{})
	if err != nil {
		return false, fmt.Errorf("list the containers that share CPUs: %w", err)
	}
	converged = true
	var updates errgroup.Group
	updates.SetLimit(parallelUpdates)
	for _, c := range reply.GetContainers() {
		key := containerKey{types.UID(c.GetLabels()[spec.LabelPodUID]), c.GetMetadata().GetName()}
		if key.pod == "" || c.GetState() == rt.ContainerState_CONTAINER_EXITED {
			continue
		}
		want := &rt.LinuxContainerResources{}
		if exclusive := r.policy.Pin(key.pod, key.name, want); !exclusive {
			want.CpusetCpus = shared
		}
		r.mu.Lock()
		upToDate := r.applied[key] == want.GetCpusetCpus()
		r.mu.Unlock()
		if upToDate {
			continue
		}
		updates.Go(func() error {
			// An update can be lost on a container that is still starting, so it counts only for a running one.
			updated := r.update(ctx, c, want) && c.GetState() == rt.ContainerState_CONTAINER_RUNNING
			r.mu.Lock()
			defer r.mu.Unlock()
			if r.applied[key] = want.GetCpusetCpus(); !updated {
				delete(r.applied, key)
				converged = false
			}
			return nil
		})
	}
	err = updates.Wait()
	return converged, err
}

func (r *Reconciler) update(ctx context.Context, c *rt.Container, resources *rt.LinuxContainerResources) bool {
	call, cancel := context.WithTimeout(ctx, updateTimeout)
	defer cancel()
	_, err := r.runtime.UpdateContainerResources(call, &rt.UpdateContainerResourcesRequest{ContainerId: c.GetId(), Linux: resources})
	labels := c.GetLabels()
	writes.Report(ctx, writes.Write{
		Target: writes.Kernel, Kind: "container CPUs", Pod: types.UID(labels[spec.LabelPodUID]),
		Object: labels[spec.LabelPodNamespace] + "/" + labels[spec.LabelPodName] + "/" + c.GetMetadata().GetName(),
	}, cmp.Or(ctx.Err(), cri.IgnoreNotFound(err)))
	return err == nil
}
