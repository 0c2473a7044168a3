package pod

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/status"
	"keelson/cri/spec"
	"keelson/internal/podspec"
	"keelson/probes"
)

// A world is the runtime, the API server and the disk, which outlive an agent. It
// fails the test when something is done to it that must never be.
type world struct {
	rt.RuntimeServiceClient
	t *testing.T

	mu         sync.Mutex
	random     *rand.Rand
	faultRate  float64
	serial     int
	sandboxes  []*rt.PodSandboxStatus
	containers []*fakeContainer
	pods       map[string]*v1.Pod
	mounted    map[types.UID]bool
	// starts lists "pod/container" for each process that was started.
	starts []string
	// resizes counts the containers that were resized in place.
	resizes int
	// exempt is the namespace that last left the socket hook, which fails with hookFault.
	exempt       string
	hookFault    error
	verboseCalls int
	// pool is nil while no agent runs.
	pool *Pool
}

type fakeContainer struct {
	*rt.ContainerStatus
	sandbox string
	// lasts is how long it runs, and zero for ever.
	lasts time.Duration
	code  int32
}

func (c *fakeContainer) uid() types.UID { return types.UID(c.Labels[spec.LabelPodUID]) }

// call takes a while, and may fail before or after it has had its effect.
func call[R any](ctx context.Context, w *world, effect func() (*R, error)) (*R, error) {
	w.mu.Lock()
	pause, dice := time.Duration(w.random.IntN(20))*time.Millisecond, w.random.Float64()/w.faultRate
	w.mu.Unlock()
	select {
	case <-time.After(pause):
	case <-ctx.Done():
		return nil, grpcstatus.FromContextError(ctx.Err()).Err()
	}
	lost := grpcstatus.Error(codes.Unavailable, "injected")
	if dice < 0.5 {
		return nil, lost
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	reply, err := effect()
	if dice < 1 {
		return nil, lost
	}
	return reply, err
}

var errNotFound = grpcstatus.Error(codes.NotFound, "not found")

func (w *world) sandbox(id string) *rt.PodSandboxStatus {
	if i := slices.IndexFunc(w.sandboxes, func(s *rt.PodSandboxStatus) bool { return s.Id == id }); i >= 0 {
		return w.sandboxes[i]
	}
	return nil
}

func (w *world) container(id string) *fakeContainer {
	if i := slices.IndexFunc(w.containers, func(c *fakeContainer) bool { return c.Id == id }); i >= 0 {
		return w.containers[i]
	}
	return nil
}

func (w *world) running(uid types.UID) (names []string) {
	for _, c := range w.containers {
		if c.uid() == uid && c.State == rt.ContainerState_CONTAINER_RUNNING {
			names = append(names, c.Metadata.Name)
		}
	}
	return names
}

func (w *world) exit(c *fakeContainer, code int32) {
	if c.State == rt.ContainerState_CONTAINER_RUNNING {
		c.State, c.ExitCode, c.FinishedAt = rt.ContainerState_CONTAINER_EXITED, code, time.Now().UnixNano()
		if w.pool != nil {
			w.pool.Changed(c.uid())
		}
	}
}

func (w *world) nextID() string { w.serial++; return strconv.Itoa(w.serial) }

func (w *world) ListPodSandbox(ctx context.Context, r *rt.ListPodSandboxRequest, _ ...grpc.CallOption) (*rt.ListPodSandboxResponse, error) {
	return call(ctx, w, func() (*rt.ListPodSandboxResponse, error) {
		reply := &rt.ListPodSandboxResponse{}
		for _, s := range w.sandboxes {
			if uid := r.GetFilter().GetLabelSelector()[spec.LabelPodUID]; uid == "" || uid == s.Metadata.Uid {
				reply.Items = append(reply.Items, &rt.PodSandbox{Id: s.Id, State: s.State, Metadata: s.Metadata, Labels: s.Labels, Annotations: s.Annotations})
			}
		}
		return reply, nil
	})
}

func (w *world) ListContainers(ctx context.Context, r *rt.ListContainersRequest, _ ...grpc.CallOption) (*rt.ListContainersResponse, error) {
	return call(ctx, w, func() (*rt.ListContainersResponse, error) {
		reply := &rt.ListContainersResponse{}
		for _, c := range w.containers {
			if uid := r.GetFilter().GetLabelSelector()[spec.LabelPodUID]; uid == "" || uid == string(c.uid()) {
				reply.Containers = append(reply.Containers, &rt.Container{Id: c.Id, PodSandboxId: c.sandbox, State: c.State, Labels: c.Labels})
			}
		}
		return reply, nil
	})
}

func (w *world) GetContainerEvents(context.Context, *rt.GetEventsRequest, ...grpc.CallOption) (grpc.ServerStreamingClient[rt.ContainerEventResponse], error) {
	return nil, grpcstatus.Error(codes.Unimplemented, "no events")
}

func (w *world) PodSandboxStatus(ctx context.Context, r *rt.PodSandboxStatusRequest, _ ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error) {
	return call(ctx, w, func() (*rt.PodSandboxStatusResponse, error) {
		if s := w.sandbox(r.PodSandboxId); s != nil {
			reply := &rt.PodSandboxStatusResponse{Status: proto.CloneOf(s)}
			if r.Verbose {
				w.verboseCalls++
				reply.Info = map[string]string{"info": `{"runtimeSpec":{"linux":{"namespaces":[{"type":"ipc","path":"/ipc"},{"type":"network","path":"/netns/` + s.Id + `"}]}}}`}
			}
			return reply, nil
		}
		return nil, errNotFound
	})
}

func (w *world) ContainerStatus(ctx context.Context, r *rt.ContainerStatusRequest, _ ...grpc.CallOption) (*rt.ContainerStatusResponse, error) {
	return call(ctx, w, func() (*rt.ContainerStatusResponse, error) {
		if c := w.container(r.ContainerId); c != nil {
			return &rt.ContainerStatusResponse{Status: proto.CloneOf(c.ContainerStatus)}, nil
		}
		return nil, errNotFound
	})
}

func (w *world) RunPodSandbox(ctx context.Context, r *rt.RunPodSandboxRequest, _ ...grpc.CallOption) (*rt.RunPodSandboxResponse, error) {
	return call(ctx, w, func() (*rt.RunPodSandboxResponse, error) {
		for _, s := range w.sandboxes {
			if proto.Equal(s.Metadata, r.Config.Metadata) {
				return nil, grpcstatus.Error(codes.Unknown, "name is reserved")
			}
			if s.Metadata.Uid == r.Config.Metadata.Uid && s.State == rt.PodSandboxState_SANDBOX_READY {
				w.t.Errorf("pod %s has two live sandboxes", s.Metadata.Name)
			}
		}
		w.sandboxes = append(w.sandboxes, &rt.PodSandboxStatus{
			Id: w.nextID(), Metadata: r.Config.Metadata, Labels: r.Config.Labels, Annotations: r.Config.Annotations,
			CreatedAt: time.Now().UnixNano(), Network: &rt.PodSandboxNetworkStatus{Ip: "10.0.0.2"},
		})
		return &rt.RunPodSandboxResponse{}, nil
	})
}

func (w *world) StopPodSandbox(ctx context.Context, r *rt.StopPodSandboxRequest, _ ...grpc.CallOption) (*rt.StopPodSandboxResponse, error) {
	return call(ctx, w, func() (*rt.StopPodSandboxResponse, error) {
		if slices.ContainsFunc(w.containers, func(c *fakeContainer) bool {
			return c.sandbox == r.PodSandboxId && c.State == rt.ContainerState_CONTAINER_RUNNING
		}) {
			w.t.Errorf("sandbox %s was stopped under a running container", r.PodSandboxId)
		}
		if s := w.sandbox(r.PodSandboxId); s != nil {
			s.State = rt.PodSandboxState_SANDBOX_NOTREADY
		}
		return &rt.StopPodSandboxResponse{}, nil
	})
}

func (w *world) RemovePodSandbox(ctx context.Context, r *rt.RemovePodSandboxRequest, _ ...grpc.CallOption) (*rt.RemovePodSandboxResponse, error) {
	return call(ctx, w, func() (*rt.RemovePodSandboxResponse, error) {
		w.sandboxes = slices.DeleteFunc(w.sandboxes, func(s *rt.PodSandboxStatus) bool { return s.Id == r.PodSandboxId })
		w.containers = slices.DeleteFunc(w.containers, func(c *fakeContainer) bool { return c.sandbox == r.PodSandboxId })
		return &rt.RemovePodSandboxResponse{}, nil
	})
}

// CreateContainer reads a container's fate from its command: how long it lasts, and its exit code.
func (w *world) CreateContainer(ctx context.Context, r *rt.CreateContainerRequest, _ ...grpc.CallOption) (*rt.CreateContainerResponse, error) {
	return call(ctx, w, func() (*rt.CreateContainerResponse, error) {
		c := &fakeContainer{sandbox: r.PodSandboxId, ContainerStatus: &rt.ContainerStatus{
			Id: w.nextID(), Metadata: r.Config.Metadata, Labels: r.Config.Labels, Annotations: r.Config.Annotations,
			CreatedAt: time.Now().UnixNano(), LogPath: r.SandboxConfig.LogDirectory + "/" + r.Config.LogPath,
		}}
		if slices.ContainsFunc(w.containers, func(o *fakeContainer) bool { return o.uid() == c.uid() && proto.Equal(o.Metadata, c.Metadata) }) {
			return nil, grpcstatus.Error(codes.Unknown, "name is reserved")
		}
		if _, err := fmt.Sscan(r.Config.Command[0], &c.lasts, &c.code); err != nil {
			return nil, err
		}
		w.containers = append(w.containers, c)
		return &rt.CreateContainerResponse{ContainerId: c.Id}, nil
	})
}

func (w *world) StartContainer(ctx context.Context, r *rt.StartContainerRequest, _ ...grpc.CallOption) (*rt.StartContainerResponse, error) {
	return call(ctx, w, func() (*rt.StartContainerResponse, error) {
		c := w.container(r.ContainerId)
		if c == nil || c.State != rt.ContainerState_CONTAINER_CREATED {
			return nil, grpcstatus.Error(codes.Unknown, "not in the created state")
		}
		name := c.Labels[spec.LabelPodName] + "/" + c.Metadata.Name
		if slices.Contains(w.running(c.uid()), c.Metadata.Name) || !w.mounted[c.uid()] {
			w.t.Errorf("%s was started beside a live run of itself, or without its volumes", name)
		}
		w.starts = append(w.starts, name)
		c.State, c.StartedAt = rt.ContainerState_CONTAINER_RUNNING, time.Now().UnixNano()
		if c.lasts > 0 {
			time.AfterFunc(c.lasts, func() { w.do(func() { w.exit(c, c.code) }) })
		}
		return &rt.StartContainerResponse{}, nil
	})
}

func (w *world) StopContainer(ctx context.Context, r *rt.StopContainerRequest, _ ...grpc.CallOption) (*rt.StopContainerResponse, error) {
	return call(ctx, w, func() (*rt.StopContainerResponse, error) {
		if c := w.container(r.ContainerId); c != nil {
			w.exit(c, 143)
		}
		return &rt.StopContainerResponse{}, nil
	})
}

func (w *world) RemoveContainer(ctx context.Context, r *rt.RemoveContainerRequest, _ ...grpc.CallOption) (*rt.RemoveContainerResponse, error) {
	return call(ctx, w, func() (*rt.RemoveContainerResponse, error) {
		if c := w.container(r.ContainerId); c != nil && c.State == rt.ContainerState_CONTAINER_RUNNING {
			w.t.Errorf("container %s was removed while it ran", c.Metadata.Name)
		}
		w.containers = slices.DeleteFunc(w.containers, func(c *fakeContainer) bool { return c.Id == r.ContainerId })
		return &rt.RemoveContainerResponse{}, nil
	})
}

func (w *world) UpdateContainerResources(ctx context.Context, _ *rt.UpdateContainerResourcesRequest, _ ...grpc.CallOption) (*rt.UpdateContainerResourcesResponse, error) {
	return call(ctx, w, func() (*rt.UpdateContainerResourcesResponse, error) {
		w.resizes++
		return &rt.UpdateContainerResourcesResponse{}, nil
	})
}

func (w *world) do(effect func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	effect()
}

// store replaces the API's pod of a name, or deletes it, and tells the agent.
func (w *world) store(name string, pod *v1.Pod) {
	before := w.pods[name]
	if pod != nil {
		pod.ResourceVersion = w.nextID()
	}
	set(w.pods, name, pod)
	if w.pool != nil {
		w.pool.APIChanged(before, pod)
	}
}

// fakeAPI is the world's API server.
type fakeAPI struct{ *world }

func (a fakeAPI) Pods(string) status.API                                 { return a }
func (a fakeAPI) Services(context.Context, bool) ([]*v1.Service, error)  { return nil, nil }
func (a fakeAPI) RuntimeHandler(context.Context, string) (string, error) { return "", nil }

func (a fakeAPI) Get(ctx context.Context, name string, _ metav1.GetOptions) (*v1.Pod, error) {
	return call(ctx, a.world, func() (*v1.Pod, error) {
		if a.pods[name] == nil {
			return nil, apierrors.NewNotFound(v1.Resource("pods"), name)
		}
		return a.pods[name], nil
	})
}

func (a fakeAPI) UpdateStatus(ctx context.Context, pod *v1.Pod, _ metav1.UpdateOptions) (*v1.Pod, error) {
	return call(ctx, a.world, func() (*v1.Pod, error) {
		before := a.pods[pod.Name]
		if before == nil || before.ResourceVersion != pod.ResourceVersion {
			return nil, apierrors.NewConflict(v1.Resource("pods"), pod.Name, errNotFound)
		}
		if podspec.IsTerminal(before.Status.Phase) && pod.Status.Phase != before.Status.Phase || podspec.IsTerminal(pod.Status.Phase) && len(a.running(pod.UID)) > 0 {
			a.t.Errorf("pod %s went from %s to %s with %v running", pod.Name, before.Status.Phase, pod.Status.Phase, a.running(pod.UID))
		}
		for i, was := range before.Status.ContainerStatuses {
			if is := pod.Status.ContainerStatuses[i]; is.RestartCount < was.RestartCount {
				a.t.Errorf("the restart count of %s/%s fell from %d to %d", pod.Name, is.Name, was.RestartCount, is.RestartCount)
			}
		}
		after := before.DeepCopy()
		after.Status = *pod.Status.DeepCopy()
		a.store(pod.Name, after)
		return after, nil
	})
}

func (a fakeAPI) Delete(ctx context.Context, name string, options metav1.DeleteOptions) error {
	_, err := call(ctx, a.world, func() (*v1.Pod, error) {
		if pod := a.pods[name]; pod != nil && pod.UID == *options.Preconditions.UID {
			if a.mounted[pod.UID] {
				a.t.Errorf("pod %s left the API with its volumes mounted", name)
			}
			a.store(name, nil)
		}
		return nil, nil
	})
	return err
}

// fakeVolumes is the world's disk.
type fakeVolumes struct{ *world }

func (v fakeVolumes) Sync(_ context.Context, pod *v1.Pod) (time.Time, error) {
	v.do(func() { v.mounted[pod.UID] = true })
	return time.Time{}, nil
}

func (v fakeVolumes) Release(_ context.Context, uid types.UID) error {
	v.do(func() {
		if names := v.running(uid); len(names) > 0 {
			v.t.Errorf("volumes were released under %v", names)
		}
		delete(v.mounted, uid)
	})
	return nil
}

func (v fakeVolumes) PodDirs() (uids []types.UID, _ error) {
	v.do(func() {
		for uid := range v.mounted {
			uids = append(uids, uid)
		}
	})
	return uids, nil
}

func (fakeVolumes) Mounts(context.Context, *v1.Pod, *v1.Container, map[string]string) ([]*rt.Mount, []*rt.Device, error) {
	return nil, nil, nil
}
func (fakeVolumes) SupplementalGroups(*v1.Pod) []int64 { return nil }
func (fakeVolumes) RemovePodDir(types.UID) error       { return nil }

// idle stands in for the parts that these tests ask nothing of, on a node with two CPUs.
type idle struct{ spec.Objects }

func (idle) Current() *v1.Node {
	room := v1.ResourceList{v1.ResourceCPU: resource.MustParse("2"), v1.ResourceMemory: resource.MustParse("1Gi"), v1.ResourcePods: resource.MustParse("110")}
	return &v1.Node{Status: v1.NodeStatus{Capacity: room, Allocatable: room}}
}
func (i idle) Refresh(context.Context) *v1.Node            { return i.Current() }
func (idle) IPs() []string                                 { return []string{"192.0.2.1"} }
func (idle) NetworkError() error                           { return nil }
func (idle) RuntimeHandlers() []*rt.RuntimeHandler         { return nil }
func (idle) ImagesChanged()                                {}
func (idle) Track(*v1.Pod, func())                         {}
func (idle) Forget(types.UID)                              {}
func (idle) Adopt(types.UID, *rt.UserNamespace) error      { return nil }
func (idle) Release(types.UID)                             {}
func (idle) Sync(types.UID, []probes.Target, bool, func()) {}
func (idle) Holds(string, string) bool                     { return false }
func (idle) Mirror(_, _ []*v1.Pod)                         {}
func (idle) Finding(string) string                         { return "" }
func (idle) Result(string) (probes.Result, bool) {
	return probes.Result{Started: true, Ready: true}, true
}
func (idle) Get(*v1.Pod, *rt.RuntimeHandler) (*rt.UserNamespace, error) { return nil, nil }
func (idle) Ensure(context.Context, *v1.Pod, *v1.Container, *v1.ObjectReference, *rt.PodSandboxConfig, string) (*rt.Image, bool, error) {
	return &rt.Image{Id: "sha256:0"}, false, nil
}

type noCgroups struct{}

func (noCgroups) Parent(*v1.Pod) string                                        { return "" }
func (noCgroups) Ensure(*v1.Pod) error                                         { return nil }
func (noCgroups) MemoryUsage(*v1.Pod) (int64, error)                           { return 0, nil }
func (noCgroups) WatchOOM(context.Context, *v1.Pod, string, func(int64)) error { return nil }
func (noCgroups) Remove(types.UID) error                                       { return nil }
func (noCgroups) Pods() ([]types.UID, error)                                   { return nil, nil }

type noLogs struct{}

func (noLogs) Track(string, string) {}
func (noLogs) Forget(string)        {}
