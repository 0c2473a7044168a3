package simulated

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const podLabel = "io.kubernetes.pod.uid"

type sandbox struct {
	config     *rt.PodSandboxConfig
	status     *rt.PodSandboxStatus
	containers []*container
}

// newID needs the lock.
func (r *Runtime) newID() string {
	r.serial++
	return fmt.Sprintf("%064x", r.serial)
}

// RunPodSandbox makes a ready sandbox, with an address that leads nowhere.
func (r *Runtime) RunPodSandbox(_ context.Context, in *rt.RunPodSandboxRequest) (*rt.RunPodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	config := in.GetConfig()
	uid := config.GetLabels()[podLabel]
	if slices.ContainsFunc(r.pods[uid], func(s *sandbox) bool { return proto.Equal(s.status.Metadata, config.GetMetadata()) }) {
		return nil, fmt.Errorf("the name of sandbox %v is reserved", config.GetMetadata())
	}
	id := r.newID()
	s := &sandbox{config: config, status: &rt.PodSandboxStatus{
		Id: id, Metadata: config.GetMetadata(), State: rt.PodSandboxState_SANDBOX_READY, CreatedAt: now(),
		Network: &rt.PodSandboxNetworkStatus{Ip: netip.AddrFrom4([4]byte{10, 245, byte(r.serial >> 8), byte(r.serial)}).String()},
		Linux:   &rt.LinuxPodSandboxStatus{Namespaces: &rt.Namespace{Options: config.GetLinux().GetSecurityContext().GetNamespaceOptions()}},
		Labels:  config.GetLabels(), Annotations: config.GetAnnotations(), RuntimeHandler: in.GetRuntimeHandler(),
	}}
	r.sandboxes[id], r.pods[uid] = s, append(r.pods[uid], s)
	r.announce(rt.ContainerEventType_CONTAINER_CREATED_EVENT, id, s)
	r.announce(rt.ContainerEventType_CONTAINER_STARTED_EVENT, id, s)
	return &rt.RunPodSandboxResponse{PodSandboxId: id}, nil
}

// StopPodSandbox stops a sandbox and its containers, if it exists.
func (r *Runtime) StopPodSandbox(_ context.Context, in *rt.StopPodSandboxRequest) (*rt.StopPodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.sandboxes[in.GetPodSandboxId()]
	if s == nil || s.status.State != rt.PodSandboxState_SANDBOX_READY {
		return &rt.StopPodSandboxResponse{}, nil
	}
	for _, c := range s.containers {
		if err := r.stop(c); err != nil {
			return nil, err
		}
	}
	s.status = proto.CloneOf(s.status)
	s.status.State, s.status.Network = rt.PodSandboxState_SANDBOX_NOTREADY, nil
	r.announce(rt.ContainerEventType_CONTAINER_STOPPED_EVENT, s.status.Id, s)
	return &rt.StopPodSandboxResponse{}, nil
}

// RemovePodSandbox removes a sandbox and its containers, if it exists.
func (r *Runtime) RemovePodSandbox(_ context.Context, in *rt.RemovePodSandboxRequest) (*rt.RemovePodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.sandboxes[in.GetPodSandboxId()]
	if s == nil {
		return &rt.RemovePodSandboxResponse{}, nil
	}
	for _, c := range slices.Clone(s.containers) {
		if err := r.remove(c); err != nil {
			return nil, err
		}
	}
	uid := s.status.Labels[podLabel]
	if r.pods[uid] = without(r.pods[uid], s); len(r.pods[uid]) == 0 {
		delete(r.pods, uid)
	}
	delete(r.sandboxes, s.status.Id)
	r.announce(rt.ContainerEventType_CONTAINER_DELETED_EVENT, s.status.Id, s)
	return &rt.RemovePodSandboxResponse{}, nil
}

// PodSandboxStatus describes a sandbox.
func (r *Runtime) PodSandboxStatus(_ context.Context, in *rt.PodSandboxStatusRequest) (*rt.PodSandboxStatusResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.sandboxes[in.GetPodSandboxId()]
	if s == nil {
		return nil, notFound(in.GetPodSandboxId())
	}
	return &rt.PodSandboxStatusResponse{Status: s.status}, nil
}

// ListPodSandbox lists the sandboxes that pass a filter.
func (r *Runtime) ListPodSandbox(_ context.Context, in *rt.ListPodSandboxRequest) (*rt.ListPodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	filter, reply := in.GetFilter(), &rt.ListPodSandboxResponse{}
	for _, s := range r.candidates(filter.GetId(), filter.GetLabelSelector()) {
		if is := s.status; hasLabels(is.Labels, filter.GetLabelSelector()) && (filter.GetState() == nil || filter.GetState().GetState() == is.State) {
			reply.Items = append(reply.Items, &rt.PodSandbox{
				Id: is.Id, Metadata: is.Metadata, State: is.State, CreatedAt: is.CreatedAt,
				Labels: is.Labels, Annotations: is.Annotations, RuntimeHandler: is.RuntimeHandler,
			})
		}
	}
	return reply, nil
}

// candidates narrows a list to one sandbox or one pod, where its filter allows. It needs the lock.
func (r *Runtime) candidates(sandboxID string, selector map[string]string) []*sandbox {
	switch uid, ofOnePod := selector[podLabel]; {
	case r.sandboxes[sandboxID] != nil:
		return []*sandbox{r.sandboxes[sandboxID]}
	case sandboxID != "":
		return nil
	case ofOnePod:
		return r.pods[uid]
	default:
		return slices.Collect(maps.Values(r.sandboxes))
	}
}

func hasLabels(labels, selector map[string]string) bool {
	for key, value := range selector {
		if labels[key] != value {
			return false
		}
	}
	return true
}

func without[T comparable](all []T, one T) []T {
	return slices.DeleteFunc(all, func(each T) bool { return each == one })
}

func notFound(id string) error { return status.Errorf(codes.NotFound, "%q is not found", id) }
