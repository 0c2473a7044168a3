package dra

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/steps"
)

// claimName returns the name of the ResourceClaim behind an entry of a pod's spec, or "" if it needs none.
func claimName(pod *v1.Pod, entry v1.PodResourceClaim) (string, error) {
	if entry.ResourceClaimName != nil {
		return *entry.ResourceClaimName, nil
	}
	for _, made := range pod.Status.ResourceClaimStatuses {
		if made.Name == entry.Name && made.ResourceClaimName == nil {
			return "", nil
		} else if made.Name == entry.Name {
			return *made.ResourceClaimName, nil
		}
	}
	return "", fmt.Errorf("claim %q: ResourceClaim not created yet", entry.Name)
}

// mayUse says why a pod may not use a claim, if so.
func mayUse(pod *v1.Pod, entry v1.PodResourceClaim, object *resourcev1.ResourceClaim) error {
	switch {
	case entry.ResourceClaimName == nil && !metav1.IsControlledBy(object, pod):
		return fmt.Errorf("it was not created for pod %s (pod is not owner)", pod.Name)
	case !slices.ContainsFunc(object.Status.ReservedFor, func(user resourcev1.ResourceClaimConsumerReference) bool { return user.UID == pod.UID }):
		return fmt.Errorf("pod %s is not allowed to use it, since it is not in status.reservedFor", pod.Name)
	case object.Status.Allocation == nil:
		return errors.New("it is not allocated")
	}
	return nil
}

// Prepare has each of a pod's claims prepared, unless it is already. A pod is live
// if it has a sandbox: then what is on record needs neither the API nor a driver.
func (c *Claims) Prepare(ctx context.Context, pod *v1.Pod, live bool) (err error) {
	defer c.observe("PrepareResources", time.Now(), &err)
	if err := wait(ctx, c.restored); err != nil {
		return err
	}
	for _, entry := range pod.Spec.ResourceClaims {
		name, err := claimName(pod, entry)
		if err != nil {
			return err
		}
		c.mu.Lock()
		held := c.find(pod, name)
		if live && held != nil && held.answered() {
			held.prepared = true
		}
		done := name == "" || held != nil && held.prepared
		c.mu.Unlock()
		if done {
			continue
		}
		if err := c.prepare(ctx, pod, entry, name); err != nil {
			return fmt.Errorf("ResourceClaim %s/%s: %w", pod.Namespace, name, err)
		}
	}
	return nil
}

// answered reports whether each driver's devices are on record.
func (held *claim) answered() bool {
	return !slices.ContainsFunc(slices.Collect(maps.Values(held.DriverState)), func(s driverState) bool { return len(s.Devices) == 0 })
}

func (c *Claims) prepare(ctx context.Context, pod *v1.Pod, entry v1.PodResourceClaim, name string) error {
	steps.Report(ctx, "reading ResourceClaim %s", name)
	call, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	object, err := c.Claim(call, pod.Namespace, name)
	if err != nil {
		return err
	}
	if err := mayUse(pod, entry, object); err != nil {
		return err
	}
	release, err := c.takeTurn(ctx, name, object.UID)
	if err != nil {
		return err
	}
	defer release()

	// A pod whose driver never came must leave no record, or it could not be deleted.
	drivers := map[string]*instance{}
	for _, result := range object.Status.Allocation.Devices.Results {
		if drivers[result.Driver], err = c.Drivers.get(result.Driver, pod.UID); err != nil {
			return err
		}
	}
	held, err := c.join(pod.UID, object)
	if err != nil {
		return err
	}
	// What is recorded first can be undone after a crash at any point.
	err = c.save()
	c.mu.Lock()
	prepared := held.prepared
	if prepared && err != nil {
		held.PodUIDs.Delete(pod.UID) // so that the next try saves again
	}
	c.mu.Unlock()
	if prepared || err != nil {
		return err
	}
	for _, driver := range slices.Sorted(maps.Keys(drivers)) {
		steps.Report(ctx, "waiting for DRA driver %s to prepare ResourceClaim %s", driver, name)
		devices, err := drivers[driver].prepare(ctx, held)
		if err != nil {
			return err
		}
		c.mu.Lock()
		held.DriverState[driver] = driverState{devices}
		c.mu.Unlock()
	}
	if err := c.save(); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	held.prepared = true
	return nil
}

// takeTurn waits until no other pod works on a claim. A namesake of the claim has a turn of its own.
func (c *Claims) takeTurn(ctx context.Context, name string, uid types.UID) (done func(), err error) {
	return c.busy.Take(ctx, fmt.Sprintf("ResourceClaim %s (%s)", name, uid))
}

// join counts a pod among the users of a claim.
func (c *Claims) join(pod types.UID, object *resourcev1.ResourceClaim) (*claim, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	held := c.claims[object.UID]
	if held == nil {
		// Stock could not tell the two apart in the checkpoint.
		for _, old := range c.claims {
			if old.Namespace == object.Namespace && old.ClaimName == object.Name {
				return nil, fmt.Errorf("old ResourceClaim with same name %s and different UID %s still exists, and must be unprepared first", old.ClaimName, old.ClaimUID)
			}
		}
		held = &claim{ClaimUID: object.UID, ClaimName: object.Name, Namespace: object.Namespace, DriverState: map[string]driverState{}}
		c.claims[object.UID] = held
	}
	for _, result := range object.Status.Allocation.Devices.Results {
		if _, has := held.DriverState[result.Driver]; !has {
			held.DriverState[result.Driver] = driverState{}
		}
	}
	held.PodUIDs = held.PodUIDs.Union(sets.New(pod))
	return held, nil
}

// Unprepare gives up a pod's claims, and has those unprepared that no other pod uses.
// It needs neither the pod nor the API.
func (c *Claims) Unprepare(ctx context.Context, pod types.UID) (err error) {
	if err := wait(ctx, c.restored); err != nil {
		return err
	}
	c.mu.Lock()
	used := slices.DeleteFunc(slices.Collect(maps.Values(c.claims)), func(held *claim) bool { return !held.PodUIDs.Has(pod) })
	c.mu.Unlock()
	if len(used) == 0 {
		return nil
	}
	defer c.observe("UnprepareResources", time.Now(), &err)
	for _, held := range used {
		if failed := c.leave(ctx, pod, held); failed != nil {
			err = errors.Join(err, fmt.Errorf("ResourceClaim %s/%s: %w", held.Namespace, held.ClaimName, failed))
		}
	}
	return err
}

func (c *Claims) leave(ctx context.Context, pod types.UID, held *claim) error {
	release, err := c.takeTurn(ctx, held.ClaimName, held.ClaimUID)
	if err != nil {
		return err
	}
	defer release()
	c.mu.Lock()
	last := held.PodUIDs.Equal(sets.New(pod))
	// After a call that fails, nobody knows what is left.
	held.prepared = held.prepared && !last
	c.mu.Unlock()
	if last {
		for _, name := range slices.Sorted(maps.Keys(held.DriverState)) {
			driver, err := c.Drivers.get(name, pod)
			if err != nil {
				return err
			}
			steps.Report(ctx, "waiting for DRA driver %s to unprepare ResourceClaim %s", name, held.ClaimName)
			if err := driver.unprepare(ctx, held); err != nil {
				return err
			}
		}
	}
	c.mu.Lock()
	held.PodUIDs.Delete(pod)
	if last {
		delete(c.claims, held.ClaimUID)
	}
	c.mu.Unlock()
	// A full disk must not keep the pod's volumes, which come next. A stale record only repeats the call.
	if err := c.save(); err != nil {
		slog.Warn("Cannot record that a pod has given up a claim", "claim", held.Namespace+"/"+held.ClaimName, "err", err)
	}
	return nil
}
