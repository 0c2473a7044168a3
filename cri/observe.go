package cri

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri/spec"
)

// A Pod is the sandboxes and containers that the runtime has for one pod, each newest first.
type Pod struct {
	Sandboxes  []*Sandbox
	Containers []*Container
}

// A Sandbox is the status of one pod sandbox.
type Sandbox struct {
	ID        string
	Attempt   uint32
	Ready     bool
	CreatedAt time.Time
	Handler   string
	IPs       []string
	// HostNetwork is true if it has no network of its own.
	HostNetwork bool
	// UserNamespace is nil if the runtime does not report it.
	UserNamespace *rt.UserNamespace
}

// A Container is the status of one container instance. Each restart creates another instance.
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
	// TerminationLog is the host path that is mounted at the termination message path.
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

// Exited reports whether the container is known to have exited. A nil one has not.
func (c *Container) Exited() bool {
	return c != nil && c.State == rt.ContainerState_CONTAINER_EXITED
}

// Alive reports whether the container may have a process: its state is running or unknown.
func (c *Container) Alive() bool {
	return c.Running() || c != nil && c.State == rt.ContainerState_CONTAINER_UNKNOWN
}

// A Reader is the part of CRI that lists sandboxes and containers, and reads their statuses.
type Reader interface {
	ListPodSandbox(context.Context, *rt.ListPodSandboxRequest, ...grpc.CallOption) (*rt.ListPodSandboxResponse, error)
	ListContainers(context.Context, *rt.ListContainersRequest, ...grpc.CallOption) (*rt.ListContainersResponse, error)
	PodSandboxStatus(context.Context, *rt.PodSandboxStatusRequest, ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error)
	ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error)
}

// Observe reads one pod from the runtime. It reuses each entry of cached whose state has not changed, which
// saves a status call.
func Observe(ctx context.Context, runtime Reader, uid types.UID, cached Pod) (Pod, error) {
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
	for _, item := range sandboxes.GetItems() {
		ready := item.GetState() == rt.PodSandboxState_SANDBOX_READY
		if i := slices.IndexFunc(cached.Sandboxes, func(s *Sandbox) bool { return s.ID == item.GetId() && s.Ready == ready }); i >= 0 {
			pod.Sandboxes = append(pod.Sandboxes, cached.Sandboxes[i])
			continue
		}
		reply, err := runtime.PodSandboxStatus(ctx, &rt.PodSandboxStatusRequest{PodSandboxId: item.GetId()})
		if IgnoreNotFound(err) != nil {
			return Pod{}, fmt.Errorf("read sandbox %s: %w", item.GetId(), err)
		} else if err == nil {
			pod.Sandboxes = append(pod.Sandboxes, sandboxOf(reply.GetStatus()))
		}
	}
	for _, item := range containers.GetContainers() {
		if i := slices.IndexFunc(cached.Containers, func(c *Container) bool { return c.ID == item.GetId() && c.State == item.GetState() }); i >= 0 {
			pod.Containers = append(pod.Containers, cached.Containers[i])
			continue
		}
		reply, err := containerStatus(ctx, runtime, item.GetId())
		if IgnoreNotFound(err) != nil {
			return Pod{}, fmt.Errorf("read container %s: %w", item.GetId(), err)
		} else if err == nil {
			pod.Containers = append(pod.Containers, containerOf(item.GetPodSandboxId(), reply.GetStatus()))
		}
	}

	// Sorting by attempt first keeps the order right when the clock has stepped back.
	slices.SortFunc(pod.Sandboxes, func(a, b *Sandbox) int {
		return cmp.Or(cmp.Compare(b.Attempt, a.Attempt), b.CreatedAt.Compare(a.CreatedAt))
	})
	slices.SortFunc(pod.Containers, func(a, b *Container) int {
		return cmp.Or(cmp.Compare(b.RestartCount, a.RestartCount), b.CreatedAt.Compare(a.CreatedAt))
	})
	return pod, nil
}

// containerStatus reads a container's status, and reads it again shortly after a SIGKILL: containerd may set
// the reason OOMKilled only after it has reported the exit.
func containerStatus(ctx context.Context, runtime Reader, id string) (*rt.ContainerStatusResponse, error) {
	const killed, lag = 137, 100 * time.Millisecond
	request := &rt.ContainerStatusRequest{ContainerId: id}
	reply, err := runtime.ContainerStatus(ctx, request)
	status := reply.GetStatus()
	if age := time.Since(unixTime(status.GetFinishedAt())); status.GetExitCode() == killed && status.GetReason() == "Error" && age < lag {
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
		CreatedAt: unixTime(status.GetCreatedAt()),
		Handler:   status.GetRuntimeHandler(),

		HostNetwork:   status.GetLinux().GetNamespaces().GetOptions().GetNetwork() == rt.NamespaceMode_NODE,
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
		CreatedAt:  unixTime(status.GetCreatedAt()),
		StartedAt:  unixTime(status.GetStartedAt()),
		FinishedAt: unixTime(status.GetFinishedAt()),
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

// unixTime converts CRI's nanoseconds, in which zero means never.
func unixTime(nanoseconds int64) time.Time {
	if nanoseconds == 0 {
		return time.Time{}
	}
	return time.Unix(0, nanoseconds)
}

// NetworkNamespace returns the path of a sandbox's network namespace. CRI has no
// field for it, but containerd and CRI-O both put the OCI spec in the verbose status.
func NetworkNamespace(ctx context.Context, runtime Reader, sandboxID string) (string, error) {
	reply, err := runtime.PodSandboxStatus(ctx, &rt.PodSandboxStatusRequest{PodSandboxId: sandboxID, Verbose: true})
	if err != nil {
		return "", err
	}
	var info struct {
		RuntimeSpec struct {
			Linux struct {
				Namespaces []struct{ Type, Path string }
			}
		}
	}
	if err := json.Unmarshal([]byte(reply.GetInfo()["info"]), &info); err != nil {
		return "", fmt.Errorf("read the runtime's details of sandbox %s: %w", sandboxID, err)
	}
	for _, namespace := range info.RuntimeSpec.Linux.Namespaces {
		if namespace.Type == "network" && namespace.Path != "" {
			return namespace.Path, nil
		}
	}
	return "", fmt.Errorf("the runtime names no network namespace for sandbox %s", sandboxID)
}
