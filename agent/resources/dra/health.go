package dra

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/wake"
)

// healthInterval is the least time between two changes of health in a pod's status, however fast a driver reports.
const healthInterval = time.Second

// Health returns the health of a container's devices, for its status. The claim for extended resources
// is left out, as in stock: an API server before 1.37 would refuse the whole status.
func (c *Claims) Health(pod *v1.Pod, container *v1.Container) (all []v1.ResourceStatus) {
	if !c.Gates.On("ResourceHealthStatus") {
		return nil
	}
	claims, _ := references(pod) // a claim that does not exist yet has no devices
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, ref := range claims {
		claim := c.find(pod, ref.name)
		if claim == nil || ref.entry == "" {
			continue
		}
		for _, request := range ref.requestsOf(pod, container) {
			status := v1.ResourceStatus{Name: v1.ResourceName("claim:" + ref.entry)}
			if request != "" {
				status.Name += v1.ResourceName("/" + request)
			}
			for driver, d := range claim.devicesFor(request) {
				status.Resources = addHealth(status.Resources, c.deviceHealth(driver, d))
			}
			if len(status.Resources) > 0 {
				all = append(all, status)
			}
		}
	}
	return all
}

// deviceHealth names a device by its first CDI ID, if it has one. The caller holds the lock.
func (c *Claims) deviceHealth(driver string, d device) v1.ResourceHealth {
	id := deviceID{driver, d.PoolName, d.DeviceName}
	r, shown := c.shown[id]
	if !shown { // it has only just been prepared
		r, _ = c.Drivers.report(id, time.Now())
	}
	health := v1.ResourceHealth{ResourceID: v1.ResourceID(driver + "/" + d.PoolName + "/" + d.DeviceName), Health: cmp.Or(r.Health, v1.ResourceHealthStatusUnknown)}
	if len(d.CDIDeviceIDs) > 0 {
		health.ResourceID = v1.ResourceID(d.CDIDeviceIDs[0])
	}
	if r.Message != "" && c.Gates.On("ResourceHealthStatusMessage") {
		health.Message = &r.Message
	}
	return health
}

// addHealth keeps the IDs unique, as the API requires. Of devices that share one, an unhealthy one is shown.
func addHealth(list []v1.ResourceHealth, health v1.ResourceHealth) []v1.ResourceHealth {
	i := slices.IndexFunc(list, func(other v1.ResourceHealth) bool { return other.ResourceID == health.ResourceID })
	if i < 0 {
		return append(list, health)
	}
	if health.Health == v1.ResourceHealthStatusUnhealthy {
		list[i] = health
	}
	return list
}

// followHealth wakes the pods whose devices' health changes, and keeps the health checkpoint, until ctx ends.
// It has a timer only while a pod's device has a report, which will expire.
func (c *Claims) followHealth(ctx context.Context) {
	var saved map[deviceID]report
	for released := c.Gates.Changed(); ; {
		stopping := ctx.Err() != nil
		reports, changed, untilExpiry := c.showHealth()
		for uid := range changed {
			c.StatusChanged(uid)
		}
		// The last write has the latest times, so that the next agent does not find the reports expired.
		if stopping && len(reports) > 0 || !maps.EqualFunc(reports, saved, report.repeats) {
			c.saveHealth(reports)
			saved = reports
		}
		if stopping {
			return
		}
		expiry := time.After(untilExpiry)
		wake.Sleep(ctx, healthInterval, nil)
		select {
		case <-ctx.Done():
		case <-c.Drivers.healthChanged:
		case <-expiry:
		case <-released:
			released = c.Gates.Changed()
			for _, uid := range c.Pods() {
				c.StatusChanged(uid)
			}
		}
	}
}

// showHealth brings c.shown up to date. It returns the reports for the devices that pods have,
// the pods for which any has changed, and the time until the first expires.
func (c *Claims) showHealth() (reports map[deviceID]report, changed sets.Set[types.UID], untilExpiry time.Duration) {
	now, shown := time.Now(), map[deviceID]report{}
	reports, changed, untilExpiry = map[deviceID]report{}, sets.New[types.UID](), math.MaxInt64
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, claim := range c.claims {
		for driver, d := range claim.devicesFor("") {
			id := deviceID{driver, d.PoolName, d.DeviceName}
			r, found := c.Drivers.report(id, now)
			if found {
				reports[id], untilExpiry = r, min(untilExpiry, r.expiry().Sub(now))
			}
			if last, had := c.shown[id]; !had || !r.repeats(last) {
				maps.Copy(changed, claim.PodUIDs)
			}
			shown[id] = r
		}
	}
	c.shown = shown
	return reports, changed, untilExpiry
}
