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
	// moveTimeout bounds how long one stuck container can delay an exclusive one.
	moveTimeout           = 10 * time.Second
	movesAtOnce           = 8
	firstRetry, lastRetry = 100 * time.Millisecond, time.Minute
)

// A Runtime lists containers and changes their CPUs.
type Runtime interface {
	ListContainers(context.Context, *rt.ListContainersRequest, ...grpc.CallOption) (*rt.ListContainersResponse, error)
	UpdateContainerResources(context.Context, *rt.UpdateContainerResourcesRequest, ...grpc.CallOption) (*rt.UpdateContainerResourcesResponse, error)
}

type container struct {
	pod  types.UID
	name string
}

// A Mover keeps existing containers on the CPUs that the policy has for them.
type Mover struct {
	policy  *Policy
	runtime Runtime
	changed wake.Signal

	mu sync.Mutex
	// placed has the CPUs that containers are known to have.
	placed  map[container]string
	waiters []chan<- error
}

// NewMover returns a Mover that knows nothing yet, and so begins by setting every container.
func NewMover(policy *Policy, runtime Runtime) *Mover {
	return &Mover{policy: policy, runtime: runtime, changed: wake.New(), placed: map[container]string{}}
}

// Changed says that CPUs were given out or taken back.
func (m *Mover) Changed() { m.changed.Send() }

// Sync returns when each container has been moved as things stand now, or has failed to be.
func (m *Mover) Sync(ctx context.Context) error {
	done := make(chan error, 1)
	m.mu.Lock()
	m.waiters = append(m.waiters, done)
	m.mu.Unlock()
	m.changed.Send()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Creating notes the CPUs that a container is about to be created with.
func (m *Mover) Creating(uid types.UID, name, cpus string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.placed[container{uid, name}] = cpus
}

// InPlace reports whether a container is known to have the CPUs that it should.
func (m *Mover) InPlace(uid types.UID, name string) bool {
	var want rt.LinuxContainerResources
	m.policy.Pin(uid, name, &want)
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.placed[container{uid, name}] == want.GetCpusetCpus()
}

// Forget drops what is known of a pod's containers.
func (m *Mover) Forget(uid types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.placed, func(c container, _ string) bool { return c.pod == uid })
}

// Run moves containers after each change, and again while any is not known to be in place.
func (m *Mover) Run(ctx context.Context) error {
	for delay := firstRetry; ; {
		m.mu.Lock()
		waiters := m.waiters
		m.waiters = nil
		m.mu.Unlock()
		settled, err := m.moveAll(ctx)
		for _, waiter := range waiters {
			waiter <- err
		}
		var retry <-chan time.Time
		if !settled {
			retry = time.After(delay)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-m.changed:
			delay = firstRetry
		case <-retry:
			delay = min(2*delay, lastRetry)
		}
	}
}

func (m *Mover) moveAll(ctx context.Context) (settled bool, err error) {
	// Read before the list, so that no container made after it is credited with a newer pool than it has.
	shared := m.policy.Shared().String()
	reply, err := m.runtime.ListContainers(ctx, &rt.ListContainersRequest{})
	if err != nil {
		return false, fmt.Errorf("list the containers that share CPUs: %w", err)
	}
	settled = true
	var moves errgroup.Group
	moves.SetLimit(movesAtOnce)
	for _, c := range reply.GetContainers() {
		key := container{types.UID(c.GetLabels()[spec.LabelPodUID]), c.GetMetadata().GetName()}
		if key.pod == "" || c.GetState() == rt.ContainerState_CONTAINER_EXITED {
			continue
		}
		want := &rt.LinuxContainerResources{}
		if exclusive := m.policy.Pin(key.pod, key.name, want); !exclusive {
			want.CpusetCpus = shared
		}
		m.mu.Lock()
		inPlace := m.placed[key] == want.GetCpusetCpus()
		m.mu.Unlock()
		if inPlace {
			continue
		}
		moves.Go(func() error {
			// A change can be lost on a container that is just starting, so it counts only on a running one.
			moved := m.move(ctx, c, want) && c.GetState() == rt.ContainerState_CONTAINER_RUNNING
			m.mu.Lock()
			defer m.mu.Unlock()
			if m.placed[key] = want.GetCpusetCpus(); !moved {
				delete(m.placed, key)
				settled = false
			}
			return nil
		})
	}
	err = moves.Wait()
	return settled, err
}

func (m *Mover) move(ctx context.Context, c *rt.Container, r *rt.LinuxContainerResources) bool {
	call, cancel := context.WithTimeout(ctx, moveTimeout)
	defer cancel()
	_, err := m.runtime.UpdateContainerResources(call, &rt.UpdateContainerResourcesRequest{ContainerId: c.GetId(), Linux: r})
	labels := c.GetLabels()
	writes.Report(ctx, writes.Write{
		Target: writes.Kernel, Kind: "container CPUs", Pod: types.UID(labels[spec.LabelPodUID]),
		Object: labels[spec.LabelPodNamespace] + "/" + labels[spec.LabelPodName] + "/" + c.GetMetadata().GetName(),
	}, cmp.Or(ctx.Err(), cri.IgnoreNotFound(err)))
	return err == nil
}
