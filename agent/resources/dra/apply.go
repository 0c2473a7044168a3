package dra

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
)

// Apply puts the CDI devices of a container's claims in its configuration.
func (c *Claims) Apply(_ context.Context, pod *v1.Pod, container *v1.Container, config *rt.ContainerConfig) error {
	claims, err := references(pod)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var saved []claimInfo
	for _, ref := range claims {
		claim := c.find(pod, ref.name)
		if claim == nil {
			return fmt.Errorf("ResourceClaim %s/%s is not prepared", pod.Namespace, ref.name)
		}
		own := *claim
		own.PodUIDs = sets.New(pod.UID)
		saved = append(saved, own)
		for _, d := range claim.devicesFor(ref.requestsOf(pod, container)...) {
			for _, id := range d.CDIDeviceIDs {
				if !slices.ContainsFunc(config.CDIDevices, func(has *rt.CDIDevice) bool { return has.Name == id }) {
					config.CDIDevices = append(config.CDIDevices, &rt.CDIDevice{Name: id})
				}
			}
		}
	}
	if len(saved) == 0 {
		return nil
	}
	text, err := json.Marshal(saved)
	config.Annotations[annotation] = string(text)
	return err
}

// Held lists a container's claims for the pod-resources API.
func (c *Claims) Held(pod *v1.Pod, container *v1.Container) []*api.DynamicResource {
	c.mu.Lock()
	defer c.mu.Unlock()
	var all []*api.DynamicResource
	claims, _ := references(pod) // a claim that does not exist yet is not held
	for _, ref := range claims {
		claim, requests := c.find(pod, ref.name), ref.requestsOf(pod, container)
		if claim == nil || len(requests) == 0 {
			continue
		}
		item := &api.DynamicResource{ClaimName: claim.ClaimName, ClaimNamespace: claim.Namespace}
		for driver, d := range claim.devicesFor(requests...) {
			part := &api.ClaimResource{DriverName: driver, PoolName: d.PoolName, DeviceName: d.DeviceName, ShareId: d.ShareID}
			for _, id := range d.CDIDeviceIDs {
				part.CdiDevices = append(part.CdiDevices, &api.CDIDevice{Name: id})
			}
			item.ClaimResources = append(item.ClaimResources, part)
		}
		all = append(all, item)
	}
	return all
}
