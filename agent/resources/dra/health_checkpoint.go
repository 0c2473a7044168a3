package dra

import (
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/resources/checkpoint"
)

// A healthFile is stock's health checkpoint, by driver. It bridges a restart of the agent, until the drivers report again.
type healthFile map[string]driverHealth

// driverHealth has a driver's reports by "pool/device".
type driverHealth struct{ Devices map[string]report }

func (c *Claims) healthPath() string { return filepath.Join(c.Dir, "dra_health_state") }

// loadHealth does without a file that it cannot read.
func (c *Claims) loadHealth() map[deviceID]report {
	reports := map[deviceID]report{}
	found, err := checkpoint.Load(c.healthPath(), new(healthFile), func(file *healthFile) error {
		valid := []v1.ResourceHealthStatus{v1.ResourceHealthStatusHealthy, v1.ResourceHealthStatusUnhealthy, v1.ResourceHealthStatusUnknown}
		for driver, state := range *file {
			for key, r := range state.Devices {
				if !slices.Contains(valid, r.Health) || len(r.Message) > v1.ResourceHealthMessageMaxLength {
					return fmt.Errorf("the health or the message of device %s/%s is invalid", driver, key)
				}
				reports[deviceID{driver, r.PoolName, r.DeviceName}] = r
			}
		}
		return nil
	})
	if err != nil {
		slog.Warn("Devices' health is unknown until their drivers report it", "err", err)
	}
	if !found {
		return nil
	}
	return reports
}

func (c *Claims) saveHealth(reports map[deviceID]report) {
	file := healthFile{}
	for id, r := range reports {
		if file[id.driver].Devices == nil {
			file[id.driver] = driverHealth{map[string]report{}}
		}
		file[id.driver].Devices[id.pool+"/"+id.name] = r
	}
	if err := checkpoint.Save(c.healthPath(), file); err != nil {
		slog.Warn("Cannot record the health of devices", "err", err)
	}
}
