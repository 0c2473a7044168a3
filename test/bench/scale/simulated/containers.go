package simulated

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/proto"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

type container struct {
	sandbox *sandbox
	status  *rt.ContainerStatus
	// cgroup is the folder that the container has while it runs, or "".
	cgroup string
}

// CreateContainer adds a container to a sandbox.
func (r *Runtime) CreateContainer(_ context.Context, in *rt.CreateContainerRequest) (*rt.CreateContainerResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, config := r.sandboxes[in.GetPodSandboxId()], in.GetConfig()
	if s == nil {
		return nil, notFound(in.GetPodSandboxId())
	}
	if slices.ContainsFunc(s.containers, func(c *container) bool { return proto.Equal(c.status.Metadata, config.GetMetadata()) }) {
		return nil, fmt.Errorf("the name of container %v is reserved", config.GetMetadata())
	}
	id := r.newID()
	c := &container{sandbox: s, status: &rt.ContainerStatus{
		Id: id, Metadata: config.GetMetadata(), State: rt.ContainerState_CONTAINER_CREATED, CreatedAt: now(),
		Image: &rt.ImageSpec{Image: Image}, ImageRef: image().Id, Labels: config.GetLabels(), Annotations: config.GetAnnotations(),
		Mounts: config.GetMounts(), LogPath: filepath.Join(s.config.GetLogDirectory(), config.GetLogPath()),
		Resources: &rt.ContainerResources{Linux: config.GetLinux().GetResources()},
	}}
	r.containers[id], s.containers = c, append(s.containers, c)
	r.announce(rt.ContainerEventType_CONTAINER_CREATED_EVENT, id, s)
	return &rt.CreateContainerResponse{ContainerId: id}, nil
}

// StartContainer marks a container as running, and gives it a log and a cgroup.
func (r *Runtime) StartContainer(_ context.Context, in *rt.StartContainerRequest) (*rt.StartContainerResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	id := in.GetContainerId()
	c := r.containers[id]
	if c == nil {
		return nil, notFound(id)
	}
	if c.status.State != rt.ContainerState_CONTAINER_CREATED {
		return nil, fmt.Errorf("container %q is in state %s", id, c.status.State)
	}
	if err := os.WriteFile(filepath.Join(r.root, c.status.LogPath), nil, 0o640); err != nil {
		return nil, err
	}
	if parent := c.sandbox.config.GetLinux().GetCgroupParent(); parent != "" {
		hierarchy := filepath.Join(r.root, "sys/fs/cgroup")
		if _, err := os.Stat(filepath.Join(hierarchy, "memory")); err == nil {
			hierarchy = filepath.Join(hierarchy, "memory")
		}
		c.cgroup = filepath.Join(hierarchy, parent, id)
		if err := os.Mkdir(c.cgroup, 0o755); err != nil {
			return nil, err
		}
	}
	c.status = proto.CloneOf(c.status)
	c.status.State, c.status.StartedAt = rt.ContainerState_CONTAINER_RUNNING, now()
	r.announce(rt.ContainerEventType_CONTAINER_STARTED_EVENT, id, c.sandbox)
	return &rt.StartContainerResponse{}, nil
}

// StopContainer ends a container at once and with success, if it runs.
func (r *Runtime) StopContainer(_ context.Context, in *rt.StopContainerRequest) (*rt.StopContainerResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &rt.StopContainerResponse{}, r.stop(r.containers[in.GetContainerId()])
}

func (r *Runtime) stop(c *container) error {
	if c == nil || c.status.State != rt.ContainerState_CONTAINER_RUNNING {
		return nil
	}
	if err := os.Remove(c.cgroup); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	c.status = proto.CloneOf(c.status)
	c.status.State, c.status.FinishedAt, c.status.Reason = rt.ContainerState_CONTAINER_EXITED, now(), "Completed"
	r.announce(rt.ContainerEventType_CONTAINER_STOPPED_EVENT, c.status.Id, c.sandbox)
	return nil
}

// RemoveContainer removes a container, if it exists.
func (r *Runtime) RemoveContainer(_ context.Context, in *rt.RemoveContainerRequest) (*rt.RemoveContainerResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &rt.RemoveContainerResponse{}, r.remove(r.containers[in.GetContainerId()])
}

func (r *Runtime) remove(c *container) error {
	if err := r.stop(c); c == nil || err != nil {
		return err
	}
	c.sandbox.containers = without(c.sandbox.containers, c)
	delete(r.containers, c.status.Id)
	r.announce(rt.ContainerEventType_CONTAINER_DELETED_EVENT, c.status.Id, c.sandbox)
	return nil
}

// ContainerStatus describes a container.
func (r *Runtime) ContainerStatus(_ context.Context, in *rt.ContainerStatusRequest) (*rt.ContainerStatusResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c := r.containers[in.GetContainerId()]
	if c == nil {
		return nil, notFound(in.GetContainerId())
	}
	return &rt.ContainerStatusResponse{Status: c.status}, nil
}

// ContainerStats says that a container uses nothing.
func (r *Runtime) ContainerStats(ctx context.Context, in *rt.ContainerStatsRequest) (*rt.ContainerStatsResponse, error) {
	if _, err := r.ContainerStatus(ctx, &rt.ContainerStatusRequest{ContainerId: in.GetContainerId()}); err != nil {
		return nil, err
	}
	return &rt.ContainerStatsResponse{Stats: &rt.ContainerStats{
		Attributes: &rt.ContainerAttributes{Id: in.GetContainerId()}, WritableLayer: diskUsage(0),
		Cpu: &rt.CpuUsage{Timestamp: now()}, Memory: &rt.MemoryUsage{Timestamp: now()},
	}}, nil
}

// ListContainers lists the containers that pass a filter.
func (r *Runtime) ListContainers(_ context.Context, in *rt.ListContainersRequest) (*rt.ListContainersResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	filter, reply := in.GetFilter(), &rt.ListContainersResponse{}
	for _, s := range r.candidates(filter.GetPodSandboxId(), filter.GetLabelSelector()) {
		for _, c := range s.containers {
			if is := c.status; hasLabels(is.Labels, filter.GetLabelSelector()) && (filter.GetId() == "" || filter.GetId() == is.Id) &&
				(filter.GetState() == nil || filter.GetState().GetState() == is.State) {
				reply.Containers = append(reply.Containers, &rt.Container{
					Id: is.Id, PodSandboxId: s.status.Id, Metadata: is.Metadata, Image: is.Image, ImageRef: is.ImageRef,
					State: is.State, CreatedAt: is.CreatedAt, Labels: is.Labels, Annotations: is.Annotations,
				})
			}
		}
	}
	return reply, nil
}
