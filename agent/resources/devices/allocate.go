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
	if underWay(pod) {
		return nil
	}
	for _, want := range requests(c.Resources.Limits) {
		if err := d.allocate(ctx, pod, c, want, affinity.Nodes); err != nil {
			return err
		}
	}
	return nil
}

func (d *Devices) allocate(ctx context.Context, pod *v1.Pod, c *v1.Container, want request, affinity topology.Mask) error {
	h := holder{pod.UID, c.Name, want.resource}
	d.mu.Lock()
	r, has := d.resources[want.resource], d.held[h] != nil
	d.mu.Unlock()
	if r == nil || has {
		return nil
	}
	done, err := d.asking.Take(ctx, "the device plugin for "+want.resource)
	if err != nil {
		return err
	}
	defer done()
	steps.Report(ctx, "waiting for the device plugin for %s to allocate", want.resource)

	active := d.Options.Pods.Active()
	d.mu.Lock()
	if err = d.obstacle(pod, c, want, active); err != nil {
		d.waiting.Insert(pod.UID)
	}
	p, all, reusable, free, healthy := r.plugin, r.devices, d.reusable(pod, c, want.resource), d.free(want.resource), r.healthy()
	has = d.held[h] != nil
	d.mu.Unlock()
	switch {
	case err != nil || has:
		return err
	case len(healthy) == 0:
		return refuse("no healthy devices present; cannot allocate unhealthy devices %s", want.resource)
	case len(reusable)+len(free) < want.count:
		return refuse("requested number of devices unavailable for %s. Requested: %d, Available: %d", want.resource, want.count-len(reusable), len(free))
	}

	certain, open := all.narrow(want.count, reusable, free, affinity)
	ids, grant, err := d.ask(ctx, p, want, certain, open)
	if err != nil {
		return err
	}
	d.mu.Lock()
	d.held[h] = &share{devices: all.byNode(ids), grant: grant, confirmed: true}
	d.mu.Unlock()
	// No container may have a device that the checkpoint does not know of.
	if err = d.save(); err != nil {
		d.mu.Lock()
		delete(d.held, h)
		d.mu.Unlock()
	}
	return err
}

// ask lets the plugin choose among the open devices, and has it make the chosen ones ready.
func (d *Devices) ask(ctx context.Context, p *plugin, want request, certain, open []string) ([]string, *api.ContainerAllocateResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var preferred []string
	if p.prefers && len(certain) < want.count {
		reply, err := p.GetPreferredAllocation(ctx, &api.PreferredAllocationRequest{ContainerRequests: []*api.ContainerPreferredAllocationRequest{{
			AvailableDeviceIDs: slices.Concat(certain, open), MustIncludeDeviceIDs: certain, AllocationSize: int32(want.count),
		}}})
		if err != nil {
			return nil, nil, failure("GetPreferredAllocation", want.resource, err)
		}
		if len(reply.ContainerResponses) > 0 {
			preferred = reply.ContainerResponses[0].GetDeviceIDs()
		}
	}
	ids, start := fill(want.count, certain, open, preferred), time.Now()
	reply, err := p.Allocate(ctx, &api.AllocateRequest{ContainerRequests: []*api.ContainerAllocateRequest{{DevicesIds: ids}}})
	d.allocations.WithLabelValues(want.resource).Observe(time.Since(start).Seconds())
	if err != nil {
		return nil, nil, failure("Allocate", want.resource, err)
	}
	if len(reply.ContainerResponses) == 0 {
		return nil, nil, refuse("an empty reply from the device plugin for %s", want.resource)
	}
	return ids, reply.ContainerResponses[0], nil
}

// failure refuses the pod if the plugin said no, and has it try again if the plugin said nothing.
func failure(call, name string, err error) error {
	if cri.Interrupted(err) {
		return fmt.Errorf("the device plugin for %s did not answer %s: %s", name, call, status.Convert(err).Message())
	}
	return refuse("an error in %s of the device plugin for %s: %v", call, name, err)
}

// refuse uses stock's words, on which alerts match.
func refuse(format string, args ...any) error {
	return topology.Refuse(topology.ReasonUnexpected, "Allocate failed due to %s, which is unexpected", fmt.Sprintf(format, args...))
}
