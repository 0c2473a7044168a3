package devices

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	quantity "k8s.io/apimachinery/pkg/api/resource"

	"keelson/internal/wake"
)

const (
	// watchLag is ample time for the agent's copy of the Node to show a change.
	watchLag    = 30 * time.Second
	disownRetry = 10 * time.Second
)

// disown zeroes the extended resources that a new machine finds on the Node of its predecessor.
// Nothing here says that they are a plugin's, so pods would start without their devices.
func (d *Devices) disown(ctx context.Context) error {
	select {
	case <-d.Node.Synced():
	case <-ctx.Done():
		return ctx.Err()
	}
	for d.zeroUnknown(ctx) != nil {
		if !wake.Sleep(ctx, disownRetry, nil) {
			return ctx.Err()
		}
	}
	return nil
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
	err := d.Overwrite(ctx, zeroes)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.doubt = time.Now().Add(watchLag)
	return err
}
