package devices

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	quantity "k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// watchLag is ample time for the agent's cached Node to show a change.
	watchLag   = 30 * time.Second
	resetRetry = 10 * time.Second
)

// resetExtendedResources zeroes the extended resources of a Node that a new machine has taken over. The
// machine has no checkpoint to say that they belong to a plugin, so pods would start without their devices.
func (d *Devices) resetExtendedResources(ctx context.Context) error {
	select {
	case <-d.Node.Synced():
	case <-ctx.Done():
		return ctx.Err()
	}
	return wait.PollUntilContextCancel(ctx, resetRetry, true, func(ctx context.Context) (bool, error) {
		return d.zeroUnknown(ctx) == nil, nil
	})
}

func (d *Devices) zeroUnknown(ctx context.Context) error {
	capacity, zeroes := d.Node.Current().Status.Capacity, v1.ResourceList{}
	d.mu.Lock()
	for _, listed := range requests(capacity) {
		if d.resources[listed.resource] == nil {
			zeroes[v1.ResourceName(listed.resource)] = quantity.Quantity{}
		}
	}
	d.mu.Unlock()
	if len(zeroes) == 0 {
		return nil
	}
	err := d.PatchNodeResources(ctx, zeroes)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.waitUnknownUntil = time.Now().Add(watchLag)
	return err
}
