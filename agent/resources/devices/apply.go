package devices

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"keelson/cri/spec"
	"keelson/internal/expand"
	"keelson/internal/steps"
)

// maxCommand bounds a command line once the plugins' variables are in it.
const maxCommand = 16 << 20

// Apply puts a container's devices in its configuration. It waits for a plugin that the container cannot do without.
func (d *Devices) Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error {
	var record []savedEntry
	variables := len(config.Envs)
	for _, want := range requests(c.Resources.Limits) {
		p, err := d.await(ctx, pod, c, want)
		if err != nil {
			return err
		}
		// This does something only if the record of an earlier run was lost.
		if err := d.allocate(ctx, pod, c, want, 0); err != nil {
			return err
		}
		h := holder{pod.UID, c.Name, want.resource}
		d.mu.Lock()
		s := d.held[h]
		d.mu.Unlock()
		if s == nil {
			continue
		}
		if p != nil {
			if err := preStart(ctx, p, want.resource, s.ids()); err != nil {
				return err
			}
		}
		grant(config, s.grant)
		record = append(record, s.entry(h))
	}
	if len(record) == 0 {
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
	text, err := json.Marshal(record)
	config.Annotations[annotation] = string(text)
	return err
}

// await waits until nothing is in a request's way. It returns the plugin if that wants to hear of each start.
func (d *Devices) await(ctx context.Context, pod *v1.Pod, c *v1.Container, want request) (*plugin, error) {
	for {
		active := d.Options.Pods.Active()
		d.mu.Lock()
		err, changed := d.obstacle(pod, c, want, active), d.changed
		r := d.resources[want.resource]
		var p *plugin
		if r != nil && r.preStart {
			p = r.plugin
		}
		// The other obstacles can go with no change here, so they are retried instead.
		expected := d.freedEarly != nil || r != nil && (!r.ready() || d.held[holder{pod.UID, c.Name, want.resource}] != nil)
		d.mu.Unlock()
		if err == nil || !expected {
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

// grant adds what a plugin gives to a container. What is there already wins.
func grant(config *rt.ContainerConfig, given *api.ContainerAllocateResponse) {
	for _, name := range slices.Sorted(maps.Keys(given.GetEnvs())) {
		config.Envs = add(config.Envs, &rt.KeyValue{Key: name, Value: []byte(given.Envs[name])}, (*rt.KeyValue).GetKey)
	}
	var mounts []*rt.Mount
	for _, m := range given.GetMounts() {
		if !slices.ContainsFunc(config.Mounts, func(own *rt.Mount) bool { return own.ContainerPath == m.ContainerPath }) {
			mounts = add(mounts, &rt.Mount{ContainerPath: m.ContainerPath, HostPath: m.HostPath, Readonly: m.ReadOnly}, (*rt.Mount).GetContainerPath)
		}
	}
	// A volume may be mounted inside a plugin's folder.
	config.Mounts = append(mounts, config.Mounts...)
	for _, node := range given.GetDevices() {
		config.Devices = add(config.Devices, &rt.Device{ContainerPath: node.ContainerPath, HostPath: node.HostPath, Permissions: node.Permissions}, (*rt.Device).GetContainerPath)
	}
	for _, cdi := range given.GetCdiDevices() {
		config.CDIDevices = add(config.CDIDevices, &rt.CDIDevice{Name: cdi.Name}, (*rt.CDIDevice).GetName)
	}
	annotations := map[string]string{}
	maps.Copy(annotations, given.GetAnnotations())
	maps.Copy(annotations, config.Annotations)
	config.Annotations = annotations
}

// add appends an item unless one has the same key.
func add[T any](list []T, item T, key func(T) string) []T {
	if slices.ContainsFunc(list, func(other T) bool { return key(other) == key(item) }) {
		return list
	}
	return append(list, item)
}
