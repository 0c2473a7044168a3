package dra

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
)

// serves reports whether a container that names a request, or "" for all, gets a device.
// A driver may name the subrequest that was chosen, as in "gpu/large".
func (d device) serves(request string) bool {
	return request == "" || len(d.RequestNames) == 0 || slices.ContainsFunc(d.RequestNames, func(name string) bool {
		return name == request || strings.HasPrefix(name, request+"/")
	})
}

// devicesFor returns, by driver, the devices that a container has from the claim that its pod calls entry.
func (held *claim) devicesFor(container *v1.Container, entry string) map[string][]device {
	devices := map[string][]device{}
	for driver, state := range held.DriverState {
		for _, d := range state.Devices {
			if slices.ContainsFunc(container.Resources.Claims, func(use v1.ResourceClaim) bool { return use.Name == entry && d.serves(use.Request) }) {
				devices[driver] = append(devices[driver], d)
			}
		}
	}
	return devices
}

// Apply puts the CDI devices of a container's claims in its configuration.
func (c *Claims) Apply(_ context.Context, pod *v1.Pod, container *v1.Container, config *rt.ContainerConfig) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var record []claim
	for _, entry := range pod.Spec.ResourceClaims {
		name, err := claimName(pod, entry)
		if err != nil {
			return err
		} else if name == "" {
			continue
		}
		held := c.find(pod, name)
		if held == nil {
			return fmt.Errorf("ResourceClaim %s/%s is not prepared", pod.Namespace, name)
		}
		own := *held
		own.PodUIDs = sets.New(pod.UID)
		record = append(record, own)
		devices := held.devicesFor(container, entry.Name)
		for _, driver := range slices.Sorted(maps.Keys(devices)) {
			for _, d := range devices[driver] {
				for _, id := range d.CDIDeviceIDs {
					if !slices.ContainsFunc(config.CDIDevices, func(has *rt.CDIDevice) bool { return has.Name == id }) {
						config.CDIDevices = append(config.CDIDevices, &rt.CDIDevice{Name: id})
					}
				}
			}
		}
	}
	if len(record) == 0 {
		return nil
	}
	text, err := json.Marshal(record)
	config.Annotations[annotation] = string(text)
	return err
}

// Held lists a container's claims for the pod-resources API.
func (c *Claims) Held(pod *v1.Pod, container *v1.Container) []*api.DynamicResource {
	c.mu.Lock()
	defer c.mu.Unlock()
	var all []*api.DynamicResource
	for _, entry := range pod.Spec.ResourceClaims {
		name, _ := claimName(pod, entry) // a claim that does not exist yet is not held
		held := c.find(pod, name)
		if held == nil || !slices.ContainsFunc(container.Resources.Claims, func(use v1.ResourceClaim) bool { return use.Name == entry.Name }) {
			continue
		}
		item := &api.DynamicResource{ClaimName: held.ClaimName, ClaimNamespace: held.Namespace}
		devices := held.devicesFor(container, entry.Name)
		for _, driver := range slices.Sorted(maps.Keys(devices)) {
			for _, d := range devices[driver] {
				part := &api.ClaimResource{DriverName: driver, PoolName: d.PoolName, DeviceName: d.DeviceName}
				for _, id := range d.CDIDeviceIDs {
					part.CdiDevices = append(part.CdiDevices, &api.CDIDevice{Name: id})
				}
				item.ClaimResources = append(item.ClaimResources, part)
			}
		}
		all = append(all, item)
	}
	return all
}
