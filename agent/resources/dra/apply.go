package dra

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
)

// serves reports whether a device belongs to a request of its claim; "" means all requests. A
// driver may name the chosen subrequest, as in "gpu/large".
func (d device) serves(request string) bool {
	return request == "" || len(d.RequestNames) == 0 || slices.ContainsFunc(d.RequestNames, func(name string) bool {
		return name == request || strings.HasPrefix(name, request+"/")
	})
}

// devicesFor yields a container's devices and their drivers, in the order of the drivers' names.
// entry is the name of the claim in the pod's spec.
func (claim *claimInfo) devicesFor(container *v1.Container, entry string) iter.Seq2[string, device] {
	return func(yield func(string, device) bool) {
		for _, driver := range slices.Sorted(maps.Keys(claim.DriverState)) {
			for _, d := range claim.DriverState[driver].Devices {
				uses := func(use v1.ResourceClaim) bool { return use.Name == entry && d.serves(use.Request) }
				if slices.ContainsFunc(container.Resources.Claims, uses) && !yield(driver, d) {
					return
				}
			}
		}
	}
}

// Apply puts the CDI devices of a container's claims in its configuration.
func (c *Claims) Apply(_ context.Context, pod *v1.Pod, container *v1.Container, config *rt.ContainerConfig) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var saved []claimInfo
	for _, entry := range pod.Spec.ResourceClaims {
		name, err := claimName(pod, entry)
		if err != nil {
			return err
		} else if name == "" {
			continue
		}
		claim := c.find(pod, name)
		if claim == nil {
			return fmt.Errorf("ResourceClaim %s/%s is not prepared", pod.Namespace, name)
		}
		own := *claim
		own.PodUIDs = sets.New(pod.UID)
		saved = append(saved, own)
		for _, d := range claim.devicesFor(container, entry.Name) {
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
	for _, entry := range pod.Spec.ResourceClaims {
		name, _ := claimName(pod, entry) // a claim that does not exist yet is not held
		claim := c.find(pod, name)
		if claim == nil || !slices.ContainsFunc(container.Resources.Claims, func(use v1.ResourceClaim) bool { return use.Name == entry.Name }) {
			continue
		}
		item := &api.DynamicResource{ClaimName: claim.ClaimName, ClaimNamespace: claim.Namespace}
		for driver, d := range claim.devicesFor(container, entry.Name) {
			part := &api.ClaimResource{DriverName: driver, PoolName: d.PoolName, DeviceName: d.DeviceName}
			for _, id := range d.CDIDeviceIDs {
				part.CdiDevices = append(part.CdiDevices, &api.CDIDevice{Name: id})
			}
			item.ClaimResources = append(item.ClaimResources, part)
		}
		all = append(all, item)
	}
	return all
}
