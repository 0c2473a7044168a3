package dra

import (
	"context"
	"log/slog"
	"time"

	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"keelson/internal/writes"
)

// wipeDelay lets a driver restart, or register after the agent's start, without losing its ResourceSlices.
const wipeDelay = 30 * time.Second

// wipeAbsent deletes the ResourceSlices of absent drivers until ctx ends, so that the scheduler
// does not allocate devices that nothing can prepare.
func (d *Drivers) wipeAbsent(ctx context.Context) error {
	for next := time.After(wipeDelay); ; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-d.disconnected:
			if next == nil {
				next = time.After(wipeDelay)
			}
		case <-next:
			next = nil
			again, err := d.wipe(ctx)
			if err != nil {
				again = wipeDelay
			}
			writes.Report(ctx, writes.Write{Target: writes.API, Kind: "removal of ResourceSlices"}, err)
			if again > 0 {
				next = time.After(again)
			}
		}
	}
}

// wipe deletes the slices of each driver that has been absent for wipeDelay, and has made none in that time.
// It returns the time until the next driver is due, or zero.
func (d *Drivers) wipe(ctx context.Context) (again time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	selector := fields.Set{resourcev1.ResourceSliceSelectorNodeName: d.options.NodeName}
	list, err := d.options.Slices.List(ctx, metav1.ListOptions{FieldSelector: selector.String()})
	if apierrors.IsNotFound(err) { // the cluster has the API turned off
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	// A driver that is starting publishes its slices a moment before it registers.
	published := map[string]time.Time{}
	for i := range list.Items {
		if slice := &list.Items[i]; !slice.CreationTimestamp.Time.Before(published[slice.Spec.Driver]) {
			published[slice.Spec.Driver] = slice.CreationTimestamp.Time
		}
	}
	for name, createdAt := range published {
		d.mu.Lock()
		i, left := d.newest(name), max(time.Until(d.disconnectedAt[name].Add(wipeDelay)), time.Until(createdAt.Add(wipeDelay)))
		present := i != nil && i.connected
		d.mu.Unlock()
		switch {
		case present:
		case left <= 0:
			slog.Info("Removing the ResourceSlices of a DRA driver that is gone", "driver", name)
			selector[resourcev1.ResourceSliceSelectorDriver] = name
			if err := d.options.Slices.DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{FieldSelector: selector.String()}); err != nil {
				return 0, err
			}
		case again == 0 || left < again:
			again = left
		}
	}
	return again, nil
}
