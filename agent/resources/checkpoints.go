package resources

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/resources/cpus"
	"keelson/agent/resources/memory"
	"keelson/cri"
	"keelson/cri/spec"
)

const (
	cpuFile    = "cpu_manager_state"
	memoryFile = "memory_manager_state"
)

// A Runtime reads and updates the resources of containers.
type Runtime interface {
	cpus.Runtime
	ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error)
}

// A checkpointer is a policy that keeps its assignments in a checkpoint.
type checkpointer interface {
	Load(file string) (bool, error)
	Rebuild(running []*rt.ContainerStatus)
	Save(file string) error
}

// Restore loads the CPU and memory checkpoints, and rebuilds from the runtime any that is missing or unusable.
func (r *Resources) Restore(ctx context.Context) error {
	err := os.MkdirAll(r.options.RootDir, 0o750)
	if r.options.CPUs == nil {
		err = errors.Join(err, cpus.RejectStaleCheckpoint(filepath.Join(r.options.RootDir, cpuFile)))
	}
	if r.options.Memory == nil {
		err = errors.Join(err, memory.RejectStaleCheckpoint(filepath.Join(r.options.RootDir, memoryFile)))
	}
	if err != nil {
		return err
	}
	for file, policy := range r.checkpointed {
		if loaded, err := policy.Load(file); err != nil {
			return err
		} else if !loaded {
			running, err := r.running(ctx)
			if err != nil {
				return fmt.Errorf("rebuild %s from the runtime: %w", file, err)
			}
			policy.Rebuild(running)
		}
	}
	r.unsaved.Send() // Run saves, so that a full disk cannot keep the node from starting
	return nil
}

func (r *Resources) running(ctx context.Context) (running []*rt.ContainerStatus, err error) {
	list, err := r.options.Runtime.ListContainers(ctx, &rt.ListContainersRequest{})
	if err != nil {
		return nil, err
	}
	for _, c := range list.GetContainers() {
		if c.GetState() == rt.ContainerState_CONTAINER_EXITED || c.GetLabels()[spec.LabelPodUID] == "" {
			continue
		}
		reply, err := r.options.Runtime.ContainerStatus(ctx, &rt.ContainerStatusRequest{ContainerId: c.GetId()})
		if cri.IgnoreNotFound(err) != nil {
			return nil, err
		} else if err == nil {
			running = append(running, reply.GetStatus())
		}
	}
	return running, nil
}

func (r *Resources) save(ctx context.Context) error {
	var err error
	for file, policy := range r.checkpointed {
		unlock, cancelled := r.fileLocks.Lock(ctx, file)
		if cancelled != nil {
			return cancelled
		}
		err = errors.Join(err, policy.Save(file))
		unlock()
	}
	return err
}
