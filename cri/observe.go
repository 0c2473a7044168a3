package cri

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri/spec"
)

// A Pod is what the runtime holds for one pod. Each list has its newest entry first.
type Pod struct {
	Sandboxes  []*Sandbox
	Containers []*Container
}

// A Sandbox is one attempt at a pod's shared environment.
type Sandbox struct {
	ID        string
	Attempt   uint32
	Ready     bool
	CreatedAt time.Time
	Handler   string
	IPs       []string
	// UserNamespace is nil if the runtime does not say.
	UserNamespace *rt.UserNamespace
}

// A Container is one run of one of a pod's containers.
type Container struct {
	ID        string
	SandboxID string
	Name      string
	State     rt.ContainerState
	spec.Recorded

	Image    string
	ImageRef string
	User     *rt.LinuxContainerUser
	LogPath  string
	// TerminationLog is the host's file behind the termination message path.
	TerminationLog string

	CreatedAt  time.Time
	StartedAt  time.Time
	FinishedAt time.Time
	ExitCode   int32
	Reason     string
	Message    string
}

// Running reports whether the container is known to run. A nil one does not.
func (c *Container) Running() bool {
	return c != nil && c.State == rt.ContainerState_CONTAINER_RUNNING
}

// Exited reports whether the container is known to have ended. A nil one has not.
func (c *Container) Exited() bool {
	return c != nil && c.State == rt.ContainerState_CONTAINER_EXITED
}

// Alive reports whether the container may have a process.
func (c *Container) Alive() bool {
	return c.Running() || c != nil && c.State == rt.ContainerState_CONTAINER_UNKNOWN
}

// A Lister lists what the runtime holds.
type Lister interface {
	ListPodSandbox(context.Context, *rt.ListPodSandboxRequest, ...grpc.CallOption) (*rt.ListPodSandboxResponse, error)
	ListContainers(context.Context, *rt.ListContainersRequest, ...grpc.CallOption) (*rt.ListContainersResponse, error)
}

// A Reader also gives the details.
type Reader interface {
	Lister
	PodSandboxStatus(context.Context, *rt.PodSandboxStatusRequest, ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error)
	ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error)
}

// Observe reads one pod from the runtime. An entry of prior whose state has not
// changed is returned as it is, which saves the call for its details.
func Observe(ctx context.Context, runtime Reader, uid types.UID, prior Pod) (Pod, error) {
	selector := map[string]string{spec.LabelPodUID: string(uid)}
	sandboxes, err := runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{Filter: &rt.PodSandboxFilter{LabelSelector: selector}})
	if err != nil {
		return Pod{}, fmt.Errorf("list sandboxes: %w", err)
	}
	containers, err := runtime.ListContainers(ctx, &rt.ListContainersRequest{Filter: &rt.ContainerFilter{LabelSelector: selector}})
	if err != nil {
		return Pod{}, fmt.Errorf("list containers: %w", err)
	}

	var pod Pod
	for _, listed := range sandboxes.GetItems() {
		ready := listed.GetState() == rt.PodSandboxState_SANDBOX_READY
		if i := slices.IndexFunc(prior.Sandboxes, func(s *Sandbox) bool { return s.ID == listed.GetId() && s.Ready == ready }); i >= 0 {
			pod.Sandboxes = append(pod.Sandboxes, prior.Sandboxes[i])
			continue
		}
		reply, err := runtime.PodSandboxStatus(ctx, &rt.PodSandboxStatusRequest{PodSandboxId: listed.GetId()})
		if IgnoreNotFound(err) != nil {
			return Pod{}, fmt.Errorf("read sandbox %s: %w", listed.GetId(), err)
		} else if err == nil {
			pod.Sandboxes = append(pod.Sandboxes, sandboxOf(reply.GetStatus()))
		}
	}
	for _, listed := range containers.GetContainers() {
		if i := slices.IndexFunc(prior.Containers, func(c *Container) bool { return c.ID == listed.GetId() && c.State == listed.GetState() }); i >= 0 {
			pod.Containers = append(pod.Containers, prior.Containers[i])
			continue
		}
		reply, err := containerStatus(ctx, runtime, listed.GetId())
		if IgnoreNotFound(err) != nil {
			return Pod{}, fmt.Errorf("read container %s: %w", listed.GetId(), err)
		} else if err == nil {
			pod.Containers = append(pod.Containers, containerOf(listed.GetPodSandboxId(), reply.GetStatus()))
		}
	}

	// Attempts order the runs even when the clock has stepped back.
	slices.SortFunc(pod.Sandboxes, func(a, b *Sandbox) int {
		return cmp.Or(cmp.Compare(b.Attempt, a.Attempt), b.CreatedAt.Compare(a.CreatedAt))
	})
	slices.SortFunc(pod.Containers, func(a, b *Container) int {
		return cmp.Or(cmp.Compare(b.RestartCount, a.RestartCount), b.CreatedAt.Compare(a.CreatedAt))
	})
	return pod, nil
}

// containerStatus reads a container, and does so twice if it has only just been
// killed: containerd may learn that memory was the cause after it learns of the exit.
func containerStatus(ctx context.Context, runtime Reader, id string) (*rt.ContainerStatusResponse, error) {
	const killed, lag = 137, 100 * time.Millisecond
	request := &rt.ContainerStatusRequest{ContainerId: id}
	reply, err := runtime.ContainerStatus(ctx, request)
	status := reply.GetStatus()
	if age := time.Since(instant(status.GetFinishedAt())); status.GetExitCode() == killed && status.GetReason() == "Error" && age < lag {
		time.Sleep(min(lag-age, lag))
		return runtime.ContainerStatus(ctx, request)
	}
	return reply, err
}

func sandboxOf(status *rt.PodSandboxStatus) *Sandbox {
	sandbox := &Sandbox{
		ID:        status.GetId(),
		Attempt:   status.GetMetadata().GetAttempt(),
		Ready:     status.GetState() == rt.PodSandboxState_SANDBOX_READY,
		CreatedAt: instant(status.GetCreatedAt()),
		Handler:   status.GetRuntimeHandler(),

		UserNamespace: status.GetLinux().GetNamespaces().GetOptions().GetUsernsOptions(),
	}
	if ip := status.GetNetwork().GetIp(); ip != "" {
		sandbox.IPs = append(sandbox.IPs, ip)
	}
	for _, ip := range status.GetNetwork().GetAdditionalIps() {
		sandbox.IPs = append(sandbox.IPs, ip.GetIp())
	}
	return sandbox
}

func containerOf(sandboxID string, status *rt.ContainerStatus) *Container {
	c := &Container{
		ID:         status.GetId(),
		SandboxID:  sandboxID,
		Name:       status.GetMetadata().GetName(),
		State:      status.GetState(),
		Recorded:   spec.ReadAnnotations(status.GetAnnotations()),
		Image:      status.GetImage().GetImage(),
		ImageRef:   status.GetImageRef(),
		User:       status.GetUser().GetLinux(),
		LogPath:    status.GetLogPath(),
		CreatedAt:  instant(status.GetCreatedAt()),
		StartedAt:  instant(status.GetStartedAt()),
		FinishedAt: instant(status.GetFinishedAt()),
		ExitCode:   status.GetExitCode(),
		Reason:     status.GetReason(),
		Message:    status.GetMessage(),
	}
	for _, mount := range status.GetMounts() {
		if mount.GetContainerPath() == c.TerminationMessagePath {
			c.TerminationLog = mount.GetHostPath()
		}
	}
	return c
}

// instant converts CRI's nanoseconds, in which zero means never.
func instant(nanoseconds int64) time.Time {
	if nanoseconds == 0 {
		return time.Time{}
	}
	return time.Unix(0, nanoseconds)
}
