package devices

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"keelson/cri/spec"
	"keelson/internal/expand"
	"keelson/internal/steps"
)

// maxCommand limits the bytes of a command line after the plugins' environment variables are expanded in it.
const maxCommand = 16 << 20

// Apply adds a container's devices to its configuration. It waits for a plugin that the container needs to start.
func (d *Devices) Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error {
	var entries []podDevicesEntry
	variables := len(config.Envs)
	for _, want := range requestsOf(pod, c) {
		p, err := d.waitReady(ctx, pod, c, want)
		if err != nil {
			return err
		}
		// This allocates only if the record of an earlier allocation was lost.
		if err := d.allocate(ctx, pod, c, want, 0); err != nil {
			return err
		}
		key := allocationKey{pod.UID, c.Name, want.resource}
		d.mu.Lock()
		a := d.allocated[key]
		d.mu.Unlock()
		if a == nil {
			continue
		}
		if p != nil {
			if err := preStart(ctx, p, want.resource, a.ids()); err != nil {
				return err
			}
		}
		applyResponse(config, a.response)
		entries = append(entries, a.entry(key))
	}
	if len(entries) == 0 {
		return nil
	}
	if len(config.Envs) > variables {
		words, fits := expand.Words(slices.Concat(c.Command, c.Args), spec.EnvMap(config.Envs), maxCommand)
		if !fits {
			return errors.New("command and args are too long with the variables of device plugins")
		}
		n := len(c.Command)
		config.Command, config.Args = words[:n:n], words[n:]
	}
	text, err := json.Marshal(entries)
	config.Annotations[annotation] = string(text)
	return err
}

// waitReady waits until waitReason is nil. It returns the plugin if that requires PreStartContainer.
func (d *Devices) waitReady(ctx context.Context, pod *v1.Pod, c *v1.Container, want request) (*plugin, error) {
	for {
		active := d.Options.Pods.Active()
		d.mu.Lock()
		err, changed := d.waitReason(pod, c, want, active), d.changed
		r := d.resources[want.resource]
		var p *plugin
		if r != nil && r.preStart {
			p = r.plugin
		}
		// The other reasons can end without closing d.changed, so they are returned for the pod to retry.
		signalled := d.freedDuringRebuild != nil || r != nil && (!r.ready() || d.allocated[allocationKey{pod.UID, c.Name, want.resource}] != nil)
		d.mu.Unlock()
		if err == nil || !signalled {
			return p, err
		}
		steps.Report(ctx, "%v", err)
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: %w", err, ctx.Err())
		}
	}
}

func preStart(ctx context.Context, p *plugin, name string, ids []string) error {
	steps.Report(ctx, "waiting for the device plugin for %s to prepare %q", name, ids)
	ctx, cancel := context.WithTimeout(ctx, preStartTimeout)
	defer cancel()
	if _, err := p.PreStartContainer(ctx, &api.PreStartContainerRequest{DevicesIds: ids}); err != nil {
		return fmt.Errorf("PreStartContainer of the device plugin for %s: %w", name, err)
	}
	return nil
}

// applyResponse adds a plugin's Allocate response to a container's configuration. Existing entries win.
func applyResponse(config *rt.ContainerConfig, response *api.ContainerAllocateResponse) {
	for _, name := range slices.Sorted(maps.Keys(response.GetEnvs())) {
		config.Envs = appendUnique(config.Envs, &rt.KeyValue{Key: name, Value: []byte(response.Envs[name])}, (*rt.KeyValue).GetKey)
	}
	var mounts []*rt.Mount
	for _, m := range response.GetMounts() {
		if !slices.ContainsFunc(config.Mounts, func(own *rt.Mount) bool { return own.ContainerPath == m.ContainerPath }) {
			mounts = appendUnique(mounts, &rt.Mount{ContainerPath: m.ContainerPath, HostPath: m.HostPath, Readonly: m.ReadOnly}, (*rt.Mount).GetContainerPath)
		}
	}
	// The plugin's mounts go first, since a volume may be mounted inside one of them.
	config.Mounts = append(mounts, config.Mounts...)
	for _, node := range response.GetDevices() {
		config.Devices = appendUnique(config.Devices, &rt.Device{ContainerPath: node.ContainerPath, HostPath: node.HostPath, Permissions: node.Permissions}, (*rt.Device).GetContainerPath)
	}
	for _, cdi := range response.GetCdiDevices() {
		config.CDIDevices = appendUnique(config.CDIDevices, &rt.CDIDevice{Name: cdi.Name}, (*rt.CDIDevice).GetName)
	}
	annotations := map[string]string{}
	maps.Copy(annotations, response.GetAnnotations())
	maps.Copy(annotations, config.Annotations)
	config.Annotations = annotations
}

func appendUnique[T any](list []T, item T, key func(T) string) []T {
	if slices.ContainsFunc(list, func(other T) bool { return key(other) == key(item) }) {
		return list
	}
	return append(list, item)
}

// Held lists a container's devices for the pod-resources API.
func (d *Devices) Held(uid types.UID, c *v1.Container) []*podresourcesapi.ContainerDevices {
	d.mu.Lock()
	defer d.mu.Unlock()
	var all []*podresourcesapi.ContainerDevices
	for _, want := range requests(c.Resources.Limits) {
		if a := d.allocated[allocationKey{uid, c.Name, want.resource}]; a != nil {
			all = append(all, containerDevices(want.resource, a.devices)...)
		}
	}
	return all
}

// Allocatable lists the healthy devices, whether held or not, for the pod-resources API.
func (d *Devices) Allocatable() []*podresourcesapi.ContainerDevices {
	d.mu.Lock()
	defer d.mu.Unlock()
	var all []*podresourcesapi.ContainerDevices
	for _, name := range slices.Sorted(maps.Keys(d.resources)) {
		r := d.resources[name]
		all = append(all, containerDevices(name, r.devices.byNode(r.healthy()))...)
	}
	return all
}

// containerDevices returns one item for each device and NUMA node, as clients expect from stock.
func containerDevices(name string, devices devicesPerNUMA) []*podresourcesapi.ContainerDevices {
	var all []*podresourcesapi.ContainerDevices
	for _, node := range slices.Sorted(maps.Keys(devices)) {
		for _, id := range devices[node] {
			item := &podresourcesapi.ContainerDevices{ResourceName: name, DeviceIds: []string{id}}
			if node != noNode {
				item.Topology = &podresourcesapi.TopologyInfo{Nodes: []*podresourcesapi.NUMANode{{ID: node}}}
			}
			all = append(all, item)
		}
	}
	return all
}
