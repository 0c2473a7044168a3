package devices

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"keelson/agent/resources/topology"
	"keelson/cri"
	"keelson/internal/steps"
)

// Allocate gives a container its devices, unless it has them.
func (d *Devices) Allocate(ctx context.Context, pod *v1.Pod, c *v1.Container, affinity topology.Hint) error {
	if len(running(pod)) > 0 {
		return nil
	}
	for _, want := range requestsOf(pod, c) {
		if err := d.allocate(ctx, pod, c, want, affinity.Nodes); err != nil {
			return err
		}
	}
	return nil
}

func (d *Devices) allocate(ctx context.Context, pod *v1.Pod, c *v1.Container, want request, affinity topology.Mask) error {
	key := allocationKey{pod.UID, c.Name, want.resource}
	d.mu.Lock()
	r, has := d.resources[want.resource], d.allocated[key] != nil
	d.mu.Unlock()
	if r == nil || has {
		return nil
	}
	unlock, err := d.allocating.Lock(ctx, "the device plugin for "+want.resource)
	if err != nil {
		return err
	}
	defer unlock()
	steps.Report(ctx, "waiting for the device plugin for %s to allocate", want.resource)

	active := d.Options.Pods.Active()
	d.mu.Lock()
	if err = d.waitReason(pod, c, want, active); err != nil {
		d.waiting.Insert(pod.UID)
	}
	p, all, reusable, free, healthy := r.plugin, r.devices, d.reusable(pod, c, want.resource), d.free(want.resource), r.healthy()
	has = d.allocated[key] != nil
	d.mu.Unlock()
	switch {
	case err != nil || has:
		return err
	case len(healthy) == 0:
		return noHealthyDevices(want.resource)
	case len(reusable)+len(free) < want.count:
		return reject("requested number of devices unavailable for %s. Requested: %d, Available: %d", want.resource, want.count-len(reusable), len(free))
	}

	required, candidates := all.candidates(want.count, reusable, free, affinity)
	ids, response, err := d.callAllocate(ctx, p, want, required, candidates)
	if err != nil {
		return err
	}
	d.mu.Lock()
	d.allocated[key] = &allocation{devices: all.byNode(ids), response: response, confirmed: true}
	d.mu.Unlock()
	// Undo the allocation if it cannot be saved: no container may have a device that is not in the checkpoint.
	if err = d.save(); err != nil {
		d.mu.Lock()
		delete(d.allocated, key)
		d.mu.Unlock()
	}
	return err
}

// callAllocate lets the plugin choose among the candidates, if it wants to, and calls Allocate for the result.
func (d *Devices) callAllocate(ctx context.Context, p *plugin, want request, required, candidates []string) ([]string, *api.ContainerAllocateResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var preferred []string
	if p.hasPreferredAllocation && len(required) < want.count {
		reply, err := p.GetPreferredAllocation(ctx, &api.PreferredAllocationRequest{ContainerRequests: []*api.ContainerPreferredAllocationRequest{{
			AvailableDeviceIDs: slices.Concat(required, candidates), MustIncludeDeviceIDs: required, AllocationSize: int32(want.count),
		}}})
		if err != nil {
			return nil, nil, callError("GetPreferredAllocation", want.resource, err)
		}
		if len(reply.ContainerResponses) > 0 {
			preferred = reply.ContainerResponses[0].GetDeviceIDs()
		}
	}
	ids, start := choose(want.count, required, candidates, preferred), time.Now()
	reply, err := p.Allocate(ctx, &api.AllocateRequest{ContainerRequests: []*api.ContainerAllocateRequest{{DevicesIds: ids}}})
	d.allocationSeconds.WithLabelValues(want.resource).Observe(time.Since(start).Seconds())
	if err != nil {
		return nil, nil, callError("Allocate", want.resource, err)
	}
	if len(reply.ContainerResponses) == 0 {
		return nil, nil, reject("an empty reply from the device plugin for %s", want.resource)
	}
	return ids, reply.ContainerResponses[0], nil
}

// callError rejects the pod if the plugin returned an error. If the plugin did not answer, the pod retries.
func callError(call, name string, err error) error {
	if cri.IsInterrupted(err) {
		return fmt.Errorf("the device plugin for %s did not answer %s: %s", name, call, status.Convert(err).Message())
	}
	return reject("an error in %s of the device plugin for %s: %v", call, name, err)
}

func noHealthyDevices(resource string) error {
	return reject("no healthy devices present; cannot allocate unhealthy devices %s", resource)
}

// reject uses stock's message, which alerts match on.
func reject(format string, args ...any) error {
	return topology.Reject(topology.ReasonUnexpected, "Allocate failed due to %s, which is unexpected", fmt.Sprintf(format, args...))
}
