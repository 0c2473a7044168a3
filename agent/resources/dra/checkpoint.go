package dra

import (
	"cmp"
	"context"
	"encoding/json"
	"hash/crc32"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/agent/resources/checkpoint"
)

// annotation has the claims of a container's pod, from which the checkpoint can be rebuilt.
const annotation = "keelson.io/claims"

type savedFile struct {
	// Data is a savedState as JSON.
	Data     string
	Checksum uint32
}

type savedState struct {
	metav1.TypeMeta
	ClaimInfoStateList []claim
}

func (c *Claims) path() string { return filepath.Join(c.Dir, "dra_manager_state") }

func (c *Claims) load() error {
	var state savedState
	found, err := checkpoint.Load(c.path(), new(savedFile), func(file *savedFile) error {
		if file.Checksum != crc32.ChecksumIEEE([]byte(file.Data)) {
			return checkpoint.ErrChecksum
		}
		return json.Unmarshal([]byte(file.Data), &state)
	})
	if found {
		c.restore(state.ClaimInfoStateList)
		close(c.restored)
	}
	return err
}

// restore takes in saved claims. The same claim may come once for each of its pods.
func (c *Claims) restore(saved []claim) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, record := range saved {
		if len(record.PodUIDs) == 0 {
			continue
		}
		held := c.claims[record.ClaimUID]
		if held == nil {
			held = &claim{ClaimUID: record.ClaimUID, ClaimName: record.ClaimName, Namespace: record.Namespace, DriverState: map[string]driverState{}}
			c.claims[record.ClaimUID] = held
		}
		held.PodUIDs = held.PodUIDs.Union(record.PodUIDs)
		for driver, state := range record.DriverState {
			held.DriverState[driver] = driverState{distinct(state.Devices)}
		}
	}
}

// distinct drops the copies that stock adds each time that it prepares a claim again.
func distinct(devices []device) []device {
	seen := sets.New[string]()
	return slices.DeleteFunc(devices, func(d device) bool {
		key, _ := json.Marshal(d) // strings always marshal
		defer seen.Insert(string(key))
		return seen.Has(string(key))
	})
}

// rebuild learns the claims from the containers, if there was no checkpoint.
func (c *Claims) rebuild(ctx context.Context) error {
	select {
	case <-c.restored:
		return nil
	default:
	}
	defer close(c.restored)
	containers, err := c.Containers(ctx)
	if err != nil {
		return err
	}
	var all []claim
	for _, container := range containers {
		var record []claim
		if text, has := container.Annotations[annotation]; !has {
			continue
		} else if err := json.Unmarshal([]byte(text), &record); err != nil {
			slog.Warn("Cannot tell which claims a container has", "container", container.Id, "err", err)
			continue
		}
		all = append(all, record...)
	}
	if len(all) > 0 {
		c.restore(all)
		if err := c.save(); err != nil {
			slog.Warn("Cannot record the claims of running pods", "err", err)
		}
	}
	return nil
}

func (c *Claims) save() error {
	c.saving.Lock()
	defer c.saving.Unlock()
	state := savedState{TypeMeta: metav1.TypeMeta{Kind: "DRACheckpoint", APIVersion: "checkpoint.dra.kubelet.k8s.io/v1"}}
	c.mu.Lock()
	for _, held := range slices.SortedFunc(maps.Values(c.claims), func(a, b *claim) int { return cmp.Compare(a.ClaimUID, b.ClaimUID) }) {
		state.ClaimInfoStateList = append(state.ClaimInfoStateList, *held)
	}
	data, err := json.Marshal(state)
	c.mu.Unlock()
	if err != nil {
		return err
	}
	return checkpoint.Save(c.path(), savedFile{string(data), crc32.ChecksumIEEE(data)})
}
