// Package floor runs pods by the fewest CRI calls that can run them. No agent can be quicker: the floor
// has no API server to hear from or answer to, and no cgroups, volumes, statuses or events to see to.
package floor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/lab"
)

// A Floor runs pods on a node that has no agent.
type Floor struct {
	node    *lab.Node
	runtime rt.RuntimeServiceClient
	images  rt.ImageServiceClient

	mu    sync.Mutex
	pods  map[string]started
	exits map[string]chan struct{}
}

// started names what a pod has in the runtime.
type started struct{ sandbox, app string }

// New returns a floor that works until ctx ends.
func New(ctx context.Context, node *lab.Node, connection grpc.ClientConnInterface) (*Floor, error) {
	f := &Floor{
		node: node, runtime: rt.NewRuntimeServiceClient(connection), images: rt.NewImageServiceClient(connection),
		pods: map[string]started{}, exits: map[string]chan struct{}{},
	}
	if _, err := node.Run(ctx, "sh", "-ec", prepare); err != nil {
		return nil, err
	}
	events, err := f.runtime.GetContainerEvents(ctx, &rt.GetEventsRequest{})
	if err != nil {
		return nil, err
	}
	go func() {
		for event, err := events.Recv(); err == nil; event, err = events.Recv() {
			if event.GetContainerEventType() == rt.ContainerEventType_CONTAINER_STOPPED_EVENT {
				select {
				case f.exit(event.GetContainerId()) <- struct{}{}:
				default:
				}
			}
		}
	}()
	return f, nil
}

func (f *Floor) exit(id string) chan struct{} {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.exits[id] == nil {
		f.exits[id] = make(chan struct{}, 1)
	}
	return f.exits[id]
}

func (f *Floor) awaitExit(ctx context.Context, id string) error {
	select {
	case <-f.exit(id):
		return nil
	case <-ctx.Done():
		return fmt.Errorf("wait for container %s to exit: %w", id, ctx.Err())
	}
}

func (f *Floor) find(pod *v1.Pod) started {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.pods[pod.Name]
}

func each(ctx context.Context, pods []*v1.Pod, do func(context.Context, *v1.Pod) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, pod := range pods {
		group.Go(func() error { return do(ctx, pod) })
	}
	return group.Wait()
}

// Start runs pods side by side, and returns when all are ready. Each has one app container.
func (f *Floor) Start(ctx context.Context, pods ...*v1.Pod) error { return each(ctx, pods, f.start) }

func (f *Floor) start(ctx context.Context, pod *v1.Pod) error {
	config := sandboxConfig(pod)
	sandbox, err := f.runtime.RunPodSandbox(ctx, &rt.RunPodSandboxRequest{Config: config})
	if err != nil {
		return err
	}
	ids := started{sandbox: sandbox.GetPodSandboxId()}
	for _, c := range pod.Spec.InitContainers {
		id, err := f.run(ctx, ids.sandbox, config, c)
		if err == nil {
			err = f.awaitExit(ctx, id)
		}
		if err != nil {
			return err
		}
	}
	app := pod.Spec.Containers[0]
	if ids.app, err = f.run(ctx, ids.sandbox, config, app); err != nil {
		return err
	}
	f.mu.Lock()
	f.pods[pod.Name] = ids
	f.mu.Unlock()
	if app.ReadinessProbe == nil {
		return nil
	}
	return f.probe(ctx, ids.sandbox, app.ReadinessProbe.HTTPGet)
}

func (f *Floor) run(ctx context.Context, sandbox string, config *rt.PodSandboxConfig, c v1.Container) (string, error) {
	image := &rt.ImageSpec{Image: c.Image}
	found, err := f.images.ImageStatus(ctx, &rt.ImageStatusRequest{Image: image})
	if err == nil && found.GetImage() == nil {
		_, err = f.images.PullImage(ctx, &rt.PullImageRequest{Image: image})
	}
	if err != nil {
		return "", err
	}
	created, err := f.runtime.CreateContainer(ctx, &rt.CreateContainerRequest{PodSandboxId: sandbox, SandboxConfig: config, Config: containerConfig(config, c)})
	if err != nil {
		return "", err
	}
	_, err = f.runtime.StartContainer(ctx, &rt.StartContainerRequest{ContainerId: created.GetContainerId()})
	return created.GetContainerId(), err
}

// probe asks again and again, with no regard for the probe's period.
func (f *Floor) probe(ctx context.Context, sandbox string, get *v1.HTTPGetAction) error {
	status, err := f.runtime.PodSandboxStatus(ctx, &rt.PodSandboxStatusRequest{PodSandboxId: sandbox})
	if err != nil {
		return err
	}
	address := net.JoinHostPort(status.GetStatus().GetNetwork().GetIp(), strconv.Itoa(get.Port.IntValue()))
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+get.Path, nil)
	if err != nil {
		return err
	}
	for client := f.node.HTTP(nil); ; time.Sleep(2 * time.Millisecond) {
		reply, err := client.Do(request)
		if err == nil {
			if err := reply.Body.Close(); err != nil || reply.StatusCode == http.StatusOK {
				return err
			}
			return errors.New("the probe got " + reply.Status)
		}
		if ctx.Err() != nil {
			return err
		}
	}
}

// AwaitExit returns when the runtime says that the pod's app container has exited.
func (f *Floor) AwaitExit(ctx context.Context, pod *v1.Pod) error {
	return f.awaitExit(ctx, f.find(pod).app)
}

// Remove stops pods side by side, and returns when all have stopped. An agent need do no more before a
// pod leaves the API, so what is left in the runtime waits for Sweep.
func (f *Floor) Remove(ctx context.Context, pods ...*v1.Pod) error {
	return each(ctx, pods, func(ctx context.Context, pod *v1.Pod) error {
		ids := f.find(pod)
		_, stopErr := f.runtime.StopContainer(ctx, &rt.StopContainerRequest{ContainerId: ids.app, Timeout: v1.DefaultTerminationGracePeriodSeconds})
		_, err := f.runtime.StopPodSandbox(ctx, &rt.StopPodSandboxRequest{PodSandboxId: ids.sandbox})
		return cmp.Or(stopErr, err)
	})
}

// Sweep deletes what Remove left of pods.
func (f *Floor) Sweep(ctx context.Context, pods ...*v1.Pod) error {
	return each(ctx, pods, func(ctx context.Context, pod *v1.Pod) error {
		_, err := f.runtime.RemovePodSandbox(ctx, &rt.RemovePodSandboxRequest{PodSandboxId: f.find(pod).sandbox})
		return err
	})
}
