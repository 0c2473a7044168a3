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

// checkUsable returns why a pod may not use a claim, or nil.
func checkUsable(pod *v1.Pod, ref reference, object *resourcev1.ResourceClaim) error {
	reserved := slices.ContainsFunc(object.Status.ReservedFor, func(user resourcev1.ResourceClaimConsumerReference) bool { return user.UID == pod.UID })
	switch {
	case !reserved && slices.ContainsFunc(object.Status.ReservedFor, func(user resourcev1.ResourceClaimConsumerReference) bool { return user.Resource == "podgroups" }):
		return errors.New("it is reserved for a PodGroup, and this node runs Keelson, which does not support DRAWorkloadResourceClaims")
	case ref.generated && !metav1.IsControlledBy(object, pod):
		return fmt.Errorf("it was not created for pod %s (pod is not owner)", pod.Name)
	case !reserved:
		return fmt.Errorf("pod %s is not allowed to use it, since it is not in status.reservedFor", pod.Name)
	case object.Status.Allocation == nil:
		return errors.New("it is not allocated")
	case slices.ContainsFunc(object.Status.Allocation.Devices.Results, func(r resourcev1.DeviceRequestAllocationResult) bool { return len(r.SkipNodeOperations) > 0 }):
		return errors.New("this node runs Keelson, which does not support status.allocation.devices.results.skipNodeOperations")
	}
	return nil
}

// Prepare prepares those of a pod's claims that are not prepared yet. If the pod has a sandbox, the machine
// has not rebooted, so claims in the checkpoint are trusted without calling the API server or a driver.
func (c *Claims) Prepare(ctx context.Context, pod *v1.Pod, hasSandbox bool) (err error) {
	defer c.observe("PrepareResources", time.Now(), &err)
	if !c.restored.Wait(ctx) {
		return ctx.Err()
	}
	claims, err := references(pod)
	if err != nil {
		return err
	}
	for _, ref := range claims {
		c.mu.Lock()
		claim := c.find(pod, ref.name)
		if hasSandbox && claim != nil && claim.hasAllDevices() {
			claim.prepared = true
		}
		done := claim != nil && claim.prepared
		c.mu.Unlock()
		if done {
			continue
		}
		if err := c.prepare(ctx, pod, ref); err != nil {
			return fmt.Errorf("ResourceClaim %s/%s: %w", pod.Namespace, ref.name, err)
		}
	}
	return nil
}

// hasAllDevices reports whether every driver's NodePrepareResources result has been recorded.
func (claim *claimInfo) hasAllDevices() bool {
	return !slices.ContainsFunc(slices.Collect(maps.Values(claim.DriverState)), func(s driverState) bool { return len(s.Devices) == 0 })
}

func (c *Claims) prepare(ctx context.Context, pod *v1.Pod, ref reference) error {
	name := ref.name
	steps.Report(ctx, "reading ResourceClaim %s", name)
	call, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	object, err := c.Claim(call, pod.Namespace, name)
	if err != nil {
		return err
	}
	if err := checkUsable(pod, ref, object); err != nil {
		return err
	}
	unlock, err := c.lockClaim(ctx, name, object.UID)
	if err != nil {
		return err
	}
	defer unlock()

	// Find the drivers first. If a missing driver's claim were recorded, the pod could never be deleted.
	drivers := map[string]*instance{}
	for _, result := range object.Status.Allocation.Devices.Results {
		if drivers[result.Driver], err = c.Drivers.get(result.Driver, pod.UID); err != nil {
			return err
		}
	}
	claim, err := c.addPod(pod.UID, object)
	if err != nil {
		return err
	}
	// Save before calling the drivers, so that the claim can be unprepared after a crash at any point.
	err = c.save()
	c.mu.Lock()
	prepared := claim.prepared
	if prepared && err != nil {
		claim.PodUIDs.Delete(pod.UID) // so that the next try saves again
	}
	c.mu.Unlock()
	if prepared || err != nil {
		return err
	}
	for _, driver := range slices.Sorted(maps.Keys(drivers)) {
		steps.Report(ctx, "waiting for DRA driver %s to prepare ResourceClaim %s", driver, name)
		devices, err := drivers[driver].prepare(ctx, claim)
		if err != nil {
			return err
		}
		c.mu.Lock()
		claim.DriverState[driver] = driverState{devices}
		c.mu.Unlock()
		c.Drivers.healthChanged.Send()
	}
	if err := c.save(); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	claim.prepared = true
	return nil
}

// lockClaim waits until no other pod works on a claim. A recreated claim has a new UID, and so another lock.
func (c *Claims) lockClaim(ctx context.Context, name string, uid types.UID) (unlock func(), err error) {
	return c.claimLocks.Lock(ctx, fmt.Sprintf("ResourceClaim %s (%s)", name, uid))
}

func (c *Claims) addPod(pod types.UID, object *resourcev1.ResourceClaim) (*claimInfo, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	claim := c.claims[object.UID]
	if claim == nil {
		// Stock keys its checkpoint by namespace and name, so it could not tell the two apart.
		for _, old := range c.claims {
			if old.Namespace == object.Namespace && old.ClaimName == object.Name {
				return nil, fmt.Errorf("old ResourceClaim with same name %s and different UID %s still exists, and must be unprepared first", old.ClaimName, old.ClaimUID)
			}
		}
		claim = &claimInfo{ClaimUID: object.UID, ClaimName: object.Name, Namespace: object.Namespace, DriverState: map[string]driverState{}}
		c.claims[object.UID] = claim
	}
	for _, result := range object.Status.Allocation.Devices.Results {
		if _, has := claim.DriverState[result.Driver]; !has {
			claim.DriverState[result.Driver] = driverState{}
		}
	}
	claim.PodUIDs = claim.PodUIDs.Union(sets.New(pod))
	return claim, nil
}

// Unprepare removes a pod from its claims, and unprepares those that no other pod uses. It needs
// neither the pod's spec nor the API server.
func (c *Claims) Unprepare(ctx context.Context, pod types.UID) (err error) {
	if !c.restored.Wait(ctx) {
		return ctx.Err()
	}
	c.mu.Lock()
	used := slices.DeleteFunc(slices.Collect(maps.Values(c.claims)), func(claim *claimInfo) bool { return !claim.PodUIDs.Has(pod) })
	c.mu.Unlock()
	if len(used) == 0 {
		return nil
	}
	defer c.observe("UnprepareResources", time.Now(), &err)
	for _, claim := range used {
		if failed := c.removePod(ctx, pod, claim); failed != nil {
			err = errors.Join(err, fmt.Errorf("ResourceClaim %s/%s: %w", claim.Namespace, claim.ClaimName, failed))
		}
	}
	return err
}

func (c *Claims) removePod(ctx context.Context, pod types.UID, claim *claimInfo) error {
	unlock, err := c.lockClaim(ctx, claim.ClaimName, claim.ClaimUID)
	if err != nil {
		return err
	}
	defer unlock()
	c.mu.Lock()
	last := claim.PodUIDs.Equal(sets.New(pod))
	// If a call below fails, the claim may be partly unprepared.
	claim.prepared = claim.prepared && !last
	c.mu.Unlock()
	if last {
		for _, name := range slices.Sorted(maps.Keys(claim.DriverState)) {
			driver, err := c.Drivers.get(name, pod)
			if err != nil {
				return err
			}
			steps.Report(ctx, "waiting for DRA driver %s to unprepare ResourceClaim %s", name, claim.ClaimName)
			if err := driver.unprepare(ctx, claim); err != nil {
				return err
			}
		}
	}
	c.mu.Lock()
	claim.PodUIDs.Delete(pod)
	if last {
		delete(c.claims, claim.ClaimUID)
		c.Drivers.healthChanged.Send()
	}
	c.mu.Unlock()
	c.StatusChanged(pod) // its final phase has waited for this
	// A full disk must not block the removal of the pod's volumes, which follows. A stale record only repeats the call.
	if err := c.save(); err != nil {
		slog.Warn("Cannot record that a pod has given up a claim", "claim", claim.Namespace+"/"+claim.ClaimName, "err", err)
	}
	return nil
}
