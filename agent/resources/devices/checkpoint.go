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
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"keelson/agent/resources/checkpoint"
)

// annotation has a container's entries of the checkpoint, which can so be rebuilt.
const annotation = "keelson.io/devices"

// noNode stands for the NUMA node of a device whose plugin names none.
const noNode = -1

type idsByNode map[int64][]string

// A share is what one holder has. Only confirmed ever changes.
type share struct {
	devices idsByNode
	grant   *api.ContainerAllocateResponse
	// confirmed says that the plugin has called the devices healthy since the agent started.
	// Until then the machine may have just booted, with no driver loaded.
	confirmed bool
}

func (s *share) ids() []string {
	return sets.List(sets.New(slices.Concat(slices.Collect(maps.Values(s.devices))...)...))
}

func (s *share) entry(h holder) savedEntry {
	grant, _ := proto.MarshalOptions{Deterministic: true}.Marshal(s.grant) // it was decoded from the same format
	return savedEntry{string(h.pod), h.container, h.resource, s.devices, grant}
}

// The checksum covers the names and the order of these types' fields.
type (
	savedFile struct {
		Data     savedState
		Checksum uint64
	}
	savedState struct {
		PodDeviceEntries  []savedEntry
		RegisteredDevices map[string][]string
	}
	savedEntry struct {
		PodUID        string
		ContainerName string
		ResourceName  string
		DeviceIDs     idsByNode
		AllocResp     []byte
	}
)

func (s savedState) sum() uint64 {
	return checkpoint.Sum(s, "devices.savedState", "checkpoint.checkpointData",
		"devices.savedEntry", "checkpoint.PodDevicesEntry", "devices.idsByNode", "checkpoint.DevicesPerNUMA")
}

func decode(entries []savedEntry) (map[holder]*share, error) {
	held := map[holder]*share{}
	for _, e := range entries {
		s := &share{devices: e.DeviceIDs, grant: &api.ContainerAllocateResponse{}}
		if err := proto.Unmarshal(e.AllocResp, s.grant); err != nil {
			return nil, fmt.Errorf("what pod %s has of %s: %w", e.PodUID, e.ResourceName, err)
		}
		held[holder{types.UID(e.PodUID), e.ContainerName, e.ResourceName}] = s
	}
	return held, nil
}

func (d *Devices) path() string { return filepath.Join(d.Dir, "kubelet_internal_checkpoint") }

func (d *Devices) load() error {
	_, missing := os.Stat(d.path())
	entries, err := os.ReadDir(d.Dir)
	d.unused = err == nil && len(entries) == 0
	var file savedFile
	var held map[holder]*share
	found, err := checkpoint.Load(d.path(), &file, func(file *savedFile) (err error) {
		if file.Checksum != file.Data.sum() {
			return checkpoint.ErrChecksum
		}
		held, err = decode(file.Data.PodDeviceEntries)
		return err
	})
	if !found {
		d.freedEarly = sets.New[types.UID]()
		if missing == nil {
			d.doubt = time.Now().Add(grace)
		}
		return err
	}
	d.held = held
	for h := range held {
		d.know(h.resource)
	}
	for name, ids := range file.Data.RegisteredDevices {
		devices := inventory{}
		for _, id := range ids {
			devices[id] = device{}
		}
		d.know(name).devices = devices
	}
	close(d.restored)
	return nil
}

// rebuild learns from the containers who holds what, if there was no checkpoint to say.
func (d *Devices) rebuild(ctx context.Context) error {
	select {
	case <-d.restored:
		return nil
	default:
	}
	defer close(d.restored)
	start := time.Now().UnixNano()
	containers, err := d.Containers(ctx)
	if err == nil && d.unused && !slices.ContainsFunc(containers, func(c *rt.Container) bool { return c.CreatedAt < start }) {
		err = d.disown(ctx)
	}
	if err != nil {
		return err
	}
	held := recorded(containers)
	d.mu.Lock()
	defer d.mu.Unlock()
	for h, s := range held {
		if r := d.know(h.resource); !d.freedEarly.Has(h.pod) {
			s.confirmed = r.live() && len(r.devices.unfit(s.ids())) == 0
			d.held[h] = s
		}
	}
	d.freedEarly = nil
	d.announce()
	return nil
}

// recorded returns what the latest run of each container had.
func recorded(containers []*rt.Container) map[holder]*share {
	all := map[holder]*share{}
	for _, c := range slices.SortedFunc(slices.Values(containers), func(a, b *rt.Container) int { return cmp.Compare(a.CreatedAt, b.CreatedAt) }) {
		text, has := c.Annotations[annotation]
		if !has {
			continue
		}
		var entries []savedEntry
		var held map[holder]*share
		err := json.Unmarshal([]byte(text), &entries)
		if err == nil {
			held, err = decode(entries)
		}
		if err != nil {
			slog.Warn("Cannot tell which devices a container has", "container", c.Id, "err", err)
		}
		maps.Copy(all, held)
	}
	return all
}

func (d *Devices) save() error {
	d.saving.Lock()
	defer d.saving.Unlock()
	state := savedState{RegisteredDevices: map[string][]string{}}
	d.mu.Lock()
	none := len(d.resources) == 0
	for h, s := range d.held {
		state.PodDeviceEntries = append(state.PodDeviceEntries, s.entry(h))
	}
	for name, r := range d.resources {
		if !r.expired() {
			state.RegisteredDevices[name] = sets.List(sets.KeySet(r.devices))
		}
	}
	d.mu.Unlock()
	if none {
		return nil
	}
	slices.SortFunc(state.PodDeviceEntries, func(a, b savedEntry) int {
		return cmp.Or(cmp.Compare(a.PodUID, b.PodUID), cmp.Compare(a.ContainerName, b.ContainerName), cmp.Compare(a.ResourceName, b.ResourceName))
	})
	return checkpoint.Save(d.path(), savedFile{state, state.sum()})
}
