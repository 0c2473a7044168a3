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

// A Runtime shows and changes the settings of containers.
type Runtime interface {
	cpus.Runtime
	ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error)
}

// A keeper is a policy with a checkpoint.
type keeper interface {
	Load(file string) (bool, error)
	Rebuild(running []*rt.ContainerStatus)
	Save(file string) error
}

// keepers returns the policies that are on, by their files.
func (r *Resources) keepers() map[string]keeper {
	all := map[string]keeper{}
	if r.o.CPUs != nil {
		all[filepath.Join(r.o.RootDir, cpuFile)] = r.o.CPUs
	}
	if r.o.Memory != nil {
		all[filepath.Join(r.o.RootDir, memoryFile)] = r.o.Memory
	}
	return all
}

// Restore learns what containers hold: from the checkpoints, or where one is of no use, from the runtime.
func (r *Resources) Restore(ctx context.Context) error {
	err := os.MkdirAll(r.o.RootDir, 0o750)
	if r.o.CPUs == nil {
		err = errors.Join(err, cpus.Retire(filepath.Join(r.o.RootDir, cpuFile)))
	}
	if r.o.Memory == nil {
		err = errors.Join(err, memory.Retire(filepath.Join(r.o.RootDir, memoryFile)))
	}
	if err != nil {
		return err
	}
	for file, policy := range r.keepers() {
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
	r.unsaved.Send() // not here, since a full disk must not keep the node from starting
	return nil
}

func (r *Resources) running(ctx context.Context) (running []*rt.ContainerStatus, err error) {
	list, err := r.o.Runtime.ListContainers(ctx, &rt.ListContainersRequest{})
	if err != nil {
		return nil, err
	}
	for _, c := range list.GetContainers() {
		if c.GetState() == rt.ContainerState_CONTAINER_EXITED || c.GetLabels()[spec.LabelPodUID] == "" {
			continue
		}
		reply, err := r.o.Runtime.ContainerStatus(ctx, &rt.ContainerStatusRequest{ContainerId: c.GetId()})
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
	for file, policy := range r.keepers() {
		done, cancelled := r.files.Take(ctx, file)
		if cancelled != nil {
			return cancelled
		}
		err = errors.Join(err, policy.Save(file))
		done()
	}
	return err
}
