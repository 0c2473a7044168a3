package pod

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// fakeRuntime is the world's runtime. As containerd does, it reserves names, and
// kills what it finds running in something that it is told to stop or remove.
type fakeRuntime struct {
	rt.RuntimeServiceClient
	*process
}

type fakeSandbox struct {
	*rt.PodSandboxStatus
	// begun holds the containers that have been started in it, and passed those that let the next one start.
	begun, passed map[string]bool
}

func (s *fakeSandbox) uid() types.UID { return types.UID(s.Metadata.Uid) }
func (s *fakeSandbox) ready() bool    { return s.State == rt.PodSandboxState_SANDBOX_READY }

// A conduct is how a container behaves. Its command holds the fields, in order.
type conduct struct {
	// lasts is how long it runs, and zero for ever.
	lasts time.Duration
	code  int32
	// crashes is how many of its first instances fail.
	crashes uint32
	// lingers is how long it outlives SIGTERM, to end with termCode.
	lingers  time.Duration
	termCode int32
}

func (c conduct) command() []string {
	return []string{fmt.Sprint(int64(c.lasts), c.code, c.crashes, int64(c.lingers), c.termCode)}
}

type fakeContainer struct {
	// runtimeDied is when containerd died in the middle of its start.
	runtimeDied time.Time
	*rt.ContainerStatus
	conduct
	sandbox *fakeSandbox
	shares  int64
	exited  chan struct{}
	// sick is true if it fails its liveness probe, and suspect once any probe or hook may have failed.
	sick, suspect bool
	signalled     bool
	// unforeseen is true if it was started by a call that had been given up on.
	unforeseen bool
	// shownStopping is true once the API has had it as not ready after its signal.
	shownStopping bool
	// hooked is true once a postStart command has run in it.
	hooked bool
	// superseded is true once its pod has begun again, to restart all containers.
	superseded bool
}

func (c *fakeContainer) uid() types.UID { return c.sandbox.uid() }
func (c *fakeContainer) name() string   { return c.Metadata.Name }
func (c *fakeContainer) running() bool {
	return c != nil && c.State == rt.ContainerState_CONTAINER_RUNNING
}

func find[T interface{ GetId() string }](all []T, id string) (found T) {
	if i := slices.IndexFunc(all, func(each T) bool { return each.GetId() == id }); i >= 0 {
		return all[i]
	}
	return found
}

// newID makes an ID that reads well in a history, and is never used twice.
func (w *world) newID(uid types.UID, name string, attempt uint32) string {
	id := fmt.Sprint(uid, ".", name, ".", attempt)
	w.throws[throw{"id", id}]++
	return id + strings.Repeat("'", int(w.throws[throw{"id", id}])-1)
}

func (w *world) exit(c *fakeContainer, code int32) {
	if !c.running() {
		return
	}
	c.State, c.ExitCode, c.FinishedAt = rt.ContainerState_CONTAINER_EXITED, code, time.Now().UnixNano()
	c.sandbox.passed[c.name()] = c.sandbox.passed[c.name()] || code == 0
	close(c.exited)
	w.record(entry{what: "  exit of", subject: c.Id, outcome: fmt.Sprint(code)})
	w.emit(rt.ContainerEventType_CONTAINER_STOPPED_EVENT, c.Id, c.sandbox)
}

func (w *world) exitAfter(pause time.Duration, c *fakeContainer, code int32) {
	time.AfterFunc(pause, func() { w.do(func() { w.exit(c, code) }) })
}

// halt ends a sandbox's own process, and none of its containers.
func (w *world) halt(s *fakeSandbox) {
	if s.ready() {
		s.State = rt.PodSandboxState_SANDBOX_NOTREADY
		w.emit(rt.ContainerEventType_CONTAINER_STOPPED_EVENT, s.Id, s)
	}
}

func (w *world) kill(doomed func(*fakeContainer) bool) {
	for _, c := range w.containers {
		if c.running() && doomed(c) {
			w.checkKill(c)
			c.signalled = true
			w.exit(c, 137)
		}
	}
}

func (f fakeRuntime) ListPodSandbox(ctx context.Context, r *rt.ListPodSandboxRequest, _ ...grpc.CallOption) (*rt.ListPodSandboxResponse, error) {
	uid := r.GetFilter().GetLabelSelector()[spec.LabelPodUID]
	return call(ctx, f.process, request{what: "ListPodSandbox", subject: uid, reads: true}, func() (*rt.ListPodSandboxResponse, error) {
		reply := &rt.ListPodSandboxResponse{}
		for _, s := range f.sandboxes {
			if uid == "" || uid == s.Metadata.Uid {
				reply.Items = append(reply.Items, &rt.PodSandbox{Id: s.Id, State: s.State, Metadata: s.Metadata, Labels: s.Labels, Annotations: s.Annotations})
			}
		}
		return reply, nil
	})
}

func (f fakeRuntime) ListContainers(ctx context.Context, r *rt.ListContainersRequest, _ ...grpc.CallOption) (*rt.ListContainersResponse, error) {
	uid := r.GetFilter().GetLabelSelector()[spec.LabelPodUID]
	return call(ctx, f.process, request{what: "ListContainers", subject: uid, reads: true}, func() (*rt.ListContainersResponse, error) {
		reply := &rt.ListContainersResponse{}
		for _, c := range f.containers {
			if uid == "" || uid == string(c.uid()) {
				reply.Containers = append(reply.Containers, &rt.Container{Id: c.Id, PodSandboxId: c.sandbox.Id, State: c.State, Labels: c.Labels})
			}
		}
		return reply, nil
	})
}

func (f fakeRuntime) PodSandboxStatus(ctx context.Context, r *rt.PodSandboxStatusRequest, _ ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error) {
	return call(ctx, f.process, request{what: "PodSandboxStatus", subject: r.PodSandboxId, reads: true}, func() (*rt.PodSandboxStatusResponse, error) {
		s := find(f.sandboxes, r.PodSandboxId)
		if s == nil {
			return nil, errNotFound
		}
		reply := &rt.PodSandboxStatusResponse{Status: &rt.PodSandboxStatus{Id: s.Id, Metadata: s.Metadata, State: s.State, CreatedAt: s.CreatedAt, Network: s.Network}}
		if r.Verbose {
			f.verboseCalls++
			reply.Info = map[string]string{"info": `{"runtimeSpec":{"linux":{"namespaces":[{"type":"ipc","path":"/ipc"},{"type":"network","path":"/netns/` + s.Id + `"}]}}}`}
		}
		return reply, nil
	})
}

func (f fakeRuntime) ContainerStatus(ctx context.Context, r *rt.ContainerStatusRequest, _ ...grpc.CallOption) (*rt.ContainerStatusResponse, error) {
	return call(ctx, f.process, request{what: "ContainerStatus", subject: r.ContainerId, reads: true}, func() (*rt.ContainerStatusResponse, error) {
		c := find(f.containers, r.ContainerId)
		if c == nil {
			return nil, errNotFound
		}
		return &rt.ContainerStatusResponse{Status: &rt.ContainerStatus{
			Id: c.Id, Metadata: c.Metadata, Annotations: c.Annotations, Image: c.Image, LogPath: c.LogPath, State: c.State,
			CreatedAt: c.CreatedAt, StartedAt: c.StartedAt, FinishedAt: c.FinishedAt, ExitCode: c.ExitCode, Reason: c.Reason, Message: c.Message, Mounts: c.Mounts,
		}}, nil
	})
}

var errReserved = grpcstatus.Error(codes.Unknown, "name is reserved")

func (f fakeRuntime) RunPodSandbox(ctx context.Context, r *rt.RunPodSandboxRequest, _ ...grpc.CallOption) (*rt.RunPodSandboxResponse, error) {
	meta := r.Config.Metadata
	return call(ctx, f.process, request{what: "RunPodSandbox", subject: meta.Uid, lingers: true}, func() (*rt.RunPodSandboxResponse, error) {
		if slices.ContainsFunc(f.sandboxes, func(s *fakeSandbox) bool { return s.Metadata.Uid == meta.Uid && s.Metadata.Attempt == meta.Attempt }) {
			return nil, errReserved
		}
		s := &fakeSandbox{begun: map[string]bool{}, passed: map[string]bool{}, PodSandboxStatus: &rt.PodSandboxStatus{
			Id: f.newID(types.UID(meta.Uid), "sandbox", meta.Attempt), Metadata: meta, Labels: r.Config.Labels, Annotations: r.Config.Annotations,
			CreatedAt: time.Now().UnixNano(), Network: &rt.PodSandboxNetworkStatus{Ip: "10.0.0.2"},
		}}
		f.checkSandbox(s)
		f.sandboxes = append(f.sandboxes, s)
		f.emit(rt.ContainerEventType_CONTAINER_STARTED_EVENT, s.Id, s)
		return &rt.RunPodSandboxResponse{PodSandboxId: s.Id}, nil
	})
}

func (f fakeRuntime) StopPodSandbox(ctx context.Context, r *rt.StopPodSandboxRequest, _ ...grpc.CallOption) (*rt.StopPodSandboxResponse, error) {
	return call(ctx, f.process, request{what: "StopPodSandbox", subject: r.PodSandboxId, lingers: true}, func() (*rt.StopPodSandboxResponse, error) {
		if s := find(f.sandboxes, r.PodSandboxId); s != nil {
			f.kill(func(c *fakeContainer) bool { return c.sandbox == s })
			f.halt(s)
			s.Network = nil
			f.removeEmptyCgroup(s.uid())
		}
		return &rt.StopPodSandboxResponse{}, nil
	})
}

func (f fakeRuntime) RemovePodSandbox(ctx context.Context, r *rt.RemovePodSandboxRequest, _ ...grpc.CallOption) (*rt.RemovePodSandboxResponse, error) {
	return call(ctx, f.process, request{what: "RemovePodSandbox", subject: r.PodSandboxId}, func() (*rt.RemovePodSandboxResponse, error) {
		inside := func(c *fakeContainer) bool { return c.sandbox.Id == r.PodSandboxId }
		f.kill(inside)
		f.containers = slices.DeleteFunc(f.containers, inside)
		f.sandboxes = slices.DeleteFunc(f.sandboxes, func(s *fakeSandbox) bool { return s.Id == r.PodSandboxId })
		return &rt.RemovePodSandboxResponse{}, nil
	})
}

func (f fakeRuntime) CreateContainer(ctx context.Context, r *rt.CreateContainerRequest, _ ...grpc.CallOption) (*rt.CreateContainerResponse, error) {
	meta := r.Config.Metadata
	return call(ctx, f.process, request{what: "CreateContainer", subject: r.PodSandboxId + "/" + meta.Name, lingers: true}, func() (*rt.CreateContainerResponse, error) {
		s := find(f.sandboxes, r.PodSandboxId)
		if s == nil || !s.ready() {
			return nil, grpcstatus.Error(codes.Unknown, "the sandbox is not running")
		}
		if slices.ContainsFunc(f.containers, func(o *fakeContainer) bool {
			return o.uid() == s.uid() && o.name() == meta.Name && o.Metadata.Attempt == meta.Attempt
		}) {
			return nil, errReserved
		}
		c := &fakeContainer{sandbox: s, exited: make(chan struct{}), shares: r.Config.GetLinux().GetResources().GetCpuShares(), ContainerStatus: &rt.ContainerStatus{
			Id: f.newID(s.uid(), meta.Name, meta.Attempt), Metadata: meta, Labels: r.Config.Labels, Annotations: r.Config.Annotations, Image: r.Config.Image,
			CreatedAt: time.Now().UnixNano(), LogPath: r.SandboxConfig.LogDirectory + "/" + r.Config.LogPath, Mounts: r.Config.Mounts,
		}}
		f.checkValues(c, spec.EnvMap(r.Config.Envs))
		// The disk's clock is not the simulated one. A folder that has just been removed stays so.
		_ = os.Chtimes(filepath.Dir(c.LogPath), time.Time{}, time.Now())
		if _, err := fmt.Sscan(r.Config.Command[0], &c.lasts, &c.code, &c.crashes, &c.lingers, &c.termCode); err != nil {
			return nil, err
		}
		f.containers = append(f.containers, c)
		f.emit(rt.ContainerEventType_CONTAINER_CREATED_EVENT, c.Id, s)
		return &rt.CreateContainerResponse{ContainerId: c.Id}, nil
	})
}

func (c *fakeContainer) failToStart(message string) {
	c.State, c.Reason, c.ExitCode, c.FinishedAt, c.Message = rt.ContainerState_CONTAINER_EXITED, "StartError", 128, time.Now().UnixNano(), message
}

// spoilStart fails a start before the process has run, or after. In the last
// case containerd died meanwhile, and only the log is left to show the start.
func (w *world) spoilStart(c *fakeContainer) {
	how := pick(w.dice("spoil", c.Id), "failed to create containerd task", "failed to start containerd task", "")
	if how == "failed to create containerd task" || os.WriteFile(c.LogPath, nil, 0o600) != nil {
		c.failToStart("failed to create containerd task")
		return
	}
	w.record(entry{what: "  the process of", subject: c.Id, outcome: "RUNS ALL THE SAME"})
	if w.countProcess(c); how != "" {
		c.failToStart(how)
	} else {
		c.runtimeDied = time.Now()
	}
}

func (f fakeRuntime) StartContainer(ctx context.Context, r *rt.StartContainerRequest, _ ...grpc.CallOption) (*rt.StartContainerResponse, error) {
	// A call that containerd had received dies with it.
	received := time.Now()
	spoil := func() {
		if c := find(f.containers, r.ContainerId); c != nil && c.State == rt.ContainerState_CONTAINER_CREATED && !c.runtimeDied.After(received) {
			f.spoilStart(c)
		}
	}
	return call(ctx, f.process, request{what: "StartContainer", subject: r.ContainerId, lingers: true, spoil: spoil}, func() (*rt.StartContainerResponse, error) {
		c := find(f.containers, r.ContainerId)
		if c == nil || c.State != rt.ContainerState_CONTAINER_CREATED {
			return nil, grpcstatus.Error(codes.Unknown, "not in the created state")
		} else if c.runtimeDied.After(received) {
			return nil, errInjected
		} else if !c.sandbox.ready() {
			c.failToStart("sandbox container is not running")
			return nil, grpcstatus.Error(codes.Unknown, "the sandbox is not running")
		}
		if f.losesStarts && !f.late && f.dice("lose", c.Id).Float64() < f.faultRate {
			f.spoilStart(c)
			return nil, errInjected
		}
		f.checkStart(c)
		f.checkFiles(c)
		f.countProcess(c)
		if podspec.MayRestartAll(f.lives[c.uid()].pod) {
			_ = os.WriteFile(c.LogPath, nil, 0o600) // others may have removed its folder
		}
		f.starts = append(f.starts, c.Labels[spec.LabelPodName]+"/"+c.name())
		c.State, c.StartedAt, c.unforeseen = rt.ContainerState_CONTAINER_RUNNING, time.Now().UnixNano(), f.late
		if c.Metadata.Attempt < c.crashes {
			c.lasts, c.code = 200*time.Millisecond, 1
		}
		if c.lasts > 0 {
			f.exitAfter(c.lasts, c, c.code)
		}
		f.emit(rt.ContainerEventType_CONTAINER_STARTED_EVENT, c.Id, c.sandbox)
		return &rt.StartContainerResponse{}, nil
	})
}

// StopContainer signals, waits and kills. A call that is cut kills nothing.
func (f fakeRuntime) StopContainer(ctx context.Context, r *rt.StopContainerRequest, _ ...grpc.CallOption) (*rt.StopContainerResponse, error) {
	c, err := call(ctx, f.process, request{what: "StopContainer", subject: r.ContainerId, lingers: true}, func() (*fakeContainer, error) {
		c := find(f.containers, r.ContainerId)
		if !c.running() {
			return nil, nil
		}
		if !c.signalled && r.Timeout > 0 {
			f.exitAfter(c.lingers, c, c.termCode)
		}
		f.checkUnready(c)
		f.checkStop(c, time.Duration(r.Timeout)*time.Second)
		c.signalled = true
		return c, nil
	})
	if c != nil {
		f.sleep(ctx, time.Duration(r.Timeout)*time.Second, c.exited)
		f.do(func() {
			if err = f.cut(ctx); err == nil {
				f.exit(c, 137)
			}
		})
	}
	return &rt.StopContainerResponse{}, err
}

func (f fakeRuntime) RemoveContainer(ctx context.Context, r *rt.RemoveContainerRequest, _ ...grpc.CallOption) (*rt.RemoveContainerResponse, error) {
	return call(ctx, f.process, request{what: "RemoveContainer", subject: r.ContainerId}, func() (*rt.RemoveContainerResponse, error) {
		if c := find(f.containers, r.ContainerId); c != nil {
			f.checkRemoval(c)
			f.kill(func(o *fakeContainer) bool { return o == c })
			f.containers = slices.DeleteFunc(f.containers, func(o *fakeContainer) bool { return o == c })
			f.emit(rt.ContainerEventType_CONTAINER_DELETED_EVENT, c.Id, c.sandbox)
			if life := f.lives[c.uid()]; c.unforeseen && life.latest[c.name()] == c {
				delete(life.latest, c.name())
			}
		}
		return &rt.RemoveContainerResponse{}, nil
	})
}

func (f fakeRuntime) UpdateContainerResources(ctx context.Context, r *rt.UpdateContainerResourcesRequest, _ ...grpc.CallOption) (*rt.UpdateContainerResourcesResponse, error) {
	return call(ctx, f.process, request{what: "UpdateContainerResources", subject: r.ContainerId}, func() (*rt.UpdateContainerResourcesResponse, error) {
		c := find(f.containers, r.ContainerId)
		if c == nil {
			return nil, errNotFound
		}
		f.resizes++
		c.shares = r.Linux.CpuShares
		return &rt.UpdateContainerResourcesResponse{}, nil
	})
}

// ExecSync runs a probe or a hook, whose command is its kind.
func (f fakeRuntime) ExecSync(ctx context.Context, r *rt.ExecSyncRequest, _ ...grpc.CallOption) (*rt.ExecSyncResponse, error) {
	kind := r.Cmd[0]
	reply, err := call(ctx, f.process, request{what: kind, subject: r.ContainerId, reads: strings.HasSuffix(kind, "Probe")}, func() (*rt.ExecSyncResponse, error) {
		switch c := find(f.containers, r.ContainerId); {
		case !c.running():
			return nil, grpcstatus.Error(codes.Unknown, "the container is not running")
		case kind == "livenessProbe" && c.sick, kind == "startupProbe" && time.Since(time.Unix(0, c.StartedAt)) < 150*time.Millisecond:
			return &rt.ExecSyncResponse{ExitCode: 1}, nil
		case kind == "postStart":
			c.hooked = true
		case kind == "startupProbe":
			c.sandbox.passed[c.name()] = true
		}
		return &rt.ExecSyncResponse{}, nil
	})
	f.do(func() {
		if c := find(f.containers, r.ContainerId); c != nil && !f.crashed && kind != "preStop" && (err != nil || c.sick) {
			c.suspect = true
		}
	})
	return reply, err
}
