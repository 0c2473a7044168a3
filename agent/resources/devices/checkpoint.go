package devices

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	quantity "k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"keelson/agent/resources/checkpoint"
)

// annotation holds a container's checkpoint entries, from which a lost checkpoint is rebuilt.
const annotation = "keelson.io/devices"

// noNode stands for the NUMA node of a device whose plugin names none.
const noNode = -1

type devicesPerNUMA map[int64][]string

// An allocation is the devices of one resource that one container has. Only confirmed ever changes.
type allocation struct {
	devices  devicesPerNUMA
	response *api.ContainerAllocateResponse
	// confirmed is true once the plugin has listed the devices as healthy since the agent started.
	// Until then the machine may have just booted, with no driver loaded.
	confirmed bool
}

func (a *allocation) ids() []string {
	return sets.List(sets.New(slices.Concat(slices.Collect(maps.Values(a.devices))...)...))
}

func (a *allocation) entry(key allocationKey) podDevicesEntry {
	response, _ := proto.MarshalOptions{Deterministic: true}.Marshal(a.response) // it was decoded from the same format
	return podDevicesEntry{string(key.pod), key.container, key.resource, a.devices, response}
}

// The checksum covers the names and the order of these types' fields.
type (
	checkpointFile struct {
		Data     checkpointData
		Checksum uint64
	}
	checkpointData struct {
		PodDeviceEntries  []podDevicesEntry
		RegisteredDevices map[string][]string
	}
	podDevicesEntry struct {
		PodUID        string
		ContainerName string
		ResourceName  string
		DeviceIDs     devicesPerNUMA
		AllocResp     []byte
	}
)

func (c checkpointData) sum() uint64 {
	return checkpoint.Sum(c, "devices.checkpointData", "checkpoint.checkpointData",
		"devices.podDevicesEntry", "checkpoint.PodDevicesEntry", "devices.devicesPerNUMA", "checkpoint.DevicesPerNUMA")
}

func decode(entries []podDevicesEntry) (map[allocationKey]*allocation, error) {
	allocated := map[allocationKey]*allocation{}
	for _, e := range entries {
		a := &allocation{devices: e.DeviceIDs, response: &api.ContainerAllocateResponse{}}
		if err := proto.Unmarshal(e.AllocResp, a.response); err != nil {
			return nil, fmt.Errorf("what pod %s has of %s: %w", e.PodUID, e.ResourceName, err)
		}
		allocated[allocationKey{types.UID(e.PodUID), e.ContainerName, e.ResourceName}] = a
	}
	return allocated, nil
}

func (d *Devices) path() string { return filepath.Join(d.Dir, "kubelet_internal_checkpoint") }

func (d *Devices) load() error {
	_, statErr := os.Stat(d.path())
	entries, err := os.ReadDir(d.Dir)
	d.dirWasEmpty = err == nil && len(entries) == 0
	var file checkpointFile
	var allocated map[allocationKey]*allocation
	found, err := checkpoint.Load(d.path(), &file, func(file *checkpointFile) (err error) {
		if file.Checksum != file.Data.sum() {
			return checkpoint.ErrChecksum
		}
		allocated, err = decode(file.Data.PodDeviceEntries)
		return err
	})
	if !found {
		d.freedDuringRebuild = sets.New[types.UID]()
		if statErr == nil {
			d.waitUnknownUntil = time.Now().Add(gracePeriod)
		}
		return err
	}
	d.allocated = allocated
	for key := range allocated {
		d.ensureResource(key.resource)
	}
	for name, ids := range file.Data.RegisteredDevices {
		devices := inventory{}
		for _, id := range ids {
			devices[id] = device{}
		}
		d.ensureResource(name).devices = devices
	}
	close(d.restored)
	return nil
}

// rebuild restores the allocations from the containers' annotations, if there was no usable checkpoint.
func (d *Devices) rebuild(ctx context.Context) error {
	if d.freedDuringRebuild == nil { // Only load and rebuild assign this field.
		return nil
	}
	defer close(d.restored)
	start := time.Now().UnixNano()
	containers, err := d.Containers(ctx)
	if err == nil && d.dirWasEmpty && !slices.ContainsFunc(containers, func(c *rt.Container) bool { return c.CreatedAt < start }) {
		err = d.resetExtendedResources(ctx)
	}
	if err != nil {
		return err
	}
	allocated := fromAnnotations(containers)
	d.mu.Lock()
	defer d.mu.Unlock()
	for key, a := range allocated {
		if r := d.ensureResource(key.resource); !d.freedDuringRebuild.Has(key.pod) {
			a.confirmed = r.current() && len(r.devices.unhealthy(a.ids())) == 0
			d.allocated[key] = a
		}
	}
	d.freedDuringRebuild = nil
	d.notify()
	return nil
}

// fromAnnotations returns the allocations that the newest instance of each container had.
func fromAnnotations(containers []*rt.Container) map[allocationKey]*allocation {
	all := map[allocationKey]*allocation{}
	for _, c := range slices.SortedFunc(slices.Values(containers), func(a, b *rt.Container) int { return cmp.Compare(a.CreatedAt, b.CreatedAt) }) {
		text, has := c.Annotations[annotation]
		if !has {
			continue
		}
		var entries []podDevicesEntry
		var allocated map[allocationKey]*allocation
		err := json.Unmarshal([]byte(text), &entries)
		if err == nil {
			allocated, err = decode(entries)
		}
		if err != nil {
			slog.Warn("Cannot tell which devices a container has", "container", c.Id, "err", err)
		}
		maps.Copy(all, allocated)
	}
	return all
}

func (d *Devices) save() error {
	d.saving.Lock()
	defer d.saving.Unlock()
	state := checkpointData{RegisteredDevices: map[string][]string{}}
	d.mu.Lock()
	if len(d.resources) == 0 { // a node without device plugins has no checkpoint
		d.mu.Unlock()
		return nil
	}
	for key, a := range d.allocated {
		state.PodDeviceEntries = append(state.PodDeviceEntries, a.entry(key))
	}
	for name, r := range d.resources {
		if !r.expired() {
			state.RegisteredDevices[name] = sets.List(sets.KeySet(r.devices))
		}
	}
	d.mu.Unlock()
	slices.SortFunc(state.PodDeviceEntries, func(a, b podDevicesEntry) int {
		return cmp.Or(cmp.Compare(a.PodUID, b.PodUID), cmp.Compare(a.ContainerName, b.ContainerName), cmp.Compare(a.ResourceName, b.ResourceName))
	})
	return checkpoint.Save(d.path(), checkpointFile{state, state.sum()})
}

const (
	// watchLag is ample time for the agent's cached Node to show a change.
	watchLag   = 30 * time.Second
	resetRetry = 10 * time.Second
)

// resetExtendedResources zeroes the extended resources of a Node that a new machine has taken over. The
// machine has no checkpoint to say that they belong to a plugin, so pods would start without their devices.
func (d *Devices) resetExtendedResources(ctx context.Context) error {
	select {
	case <-d.Node.Synced():
	case <-ctx.Done():
		return ctx.Err()
	}
	return wait.PollUntilContextCancel(ctx, resetRetry, true, func(ctx context.Context) (bool, error) {
		return d.zeroUnknown(ctx) == nil, nil
	})
}

func (d *Devices) zeroUnknown(ctx context.Context) error {
	capacity, zeroes := d.Node.Current().Status.Capacity, v1.ResourceList{}
	d.mu.Lock()
	for _, listed := range requests(capacity) {
		if d.resources[listed.resource] == nil {
			zeroes[v1.ResourceName(listed.resource)] = quantity.Quantity{}
		}
	}
	d.mu.Unlock()
	if len(zeroes) == 0 {
		return nil
	}
	err := d.PatchNodeResources(ctx, zeroes)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.waitUnknownUntil = time.Now().Add(watchLag)
	return err
}
