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

// annotation holds the claims of a container's pod, from which a lost checkpoint is rebuilt.
const annotation = "keelson.io/claims"

type checkpointFile struct {
	// Data is a checkpointData as JSON.
	Data     string
	Checksum uint32
}

type checkpointData struct {
	metav1.TypeMeta
	ClaimInfoStateList []claimInfo
}

func (c *Claims) path() string { return filepath.Join(c.Dir, "dra_manager_state") }

func (c *Claims) load() error {
	var state checkpointData
	found, err := checkpoint.Load(c.path(), new(checkpointFile), func(file *checkpointFile) error {
		if file.Checksum != crc32.ChecksumIEEE([]byte(file.Data)) {
			return checkpoint.ErrChecksum
		}
		return json.Unmarshal([]byte(file.Data), &state)
	})
	if found {
		c.restore(state.ClaimInfoStateList)
		c.restored.Open()
	}
	return err
}

// restore merges saved claims into c.claims. The same claim may appear once for each of its pods.
func (c *Claims) restore(infos []claimInfo) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, info := range infos {
		if len(info.PodUIDs) == 0 {
			continue
		}
		claim := c.claims[info.ClaimUID]
		if claim == nil {
			claim = &claimInfo{ClaimUID: info.ClaimUID, ClaimName: info.ClaimName, Namespace: info.Namespace, DriverState: map[string]driverState{}}
			c.claims[info.ClaimUID] = claim
		}
		claim.PodUIDs = claim.PodUIDs.Union(info.PodUIDs)
		for driver, state := range info.DriverState {
			claim.DriverState[driver] = driverState{distinct(state.Devices)}
		}
	}
}

// distinct drops the duplicates that stock appends each time it prepares a claim again.
func distinct(devices []device) []device {
	seen := sets.New[string]()
	return slices.DeleteFunc(devices, func(d device) bool {
		key, _ := json.Marshal(d) // strings always marshal
		defer seen.Insert(string(key))
		return seen.Has(string(key))
	})
}

// rebuild restores the claims from the containers' annotations, if there was no usable checkpoint.
func (c *Claims) rebuild(ctx context.Context) error {
	select {
	case <-c.restored.Done():
		return nil
	default:
	}
	defer c.restored.Open()
	containers, err := c.Containers(ctx)
	if err != nil {
		return err
	}
	var all []claimInfo
	for _, container := range containers {
		var saved []claimInfo
		if text, has := container.Annotations[annotation]; !has {
			continue
		} else if err := json.Unmarshal([]byte(text), &saved); err != nil {
			slog.Warn("Cannot tell which claims a container has", "container", container.Id, "err", err)
			continue
		}
		all = append(all, saved...)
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
	state := checkpointData{TypeMeta: metav1.TypeMeta{Kind: "DRACheckpoint", APIVersion: "checkpoint.dra.kubelet.k8s.io/v1"}}
	c.mu.Lock()
	for _, claim := range slices.SortedFunc(maps.Values(c.claims), func(a, b *claimInfo) int { return cmp.Compare(a.ClaimUID, b.ClaimUID) }) {
		state.ClaimInfoStateList = append(state.ClaimInfoStateList, *claim)
	}
	data, err := json.Marshal(state)
	c.mu.Unlock()
	if err != nil {
		return err
	}
	return checkpoint.Save(c.path(), checkpointFile{string(data), crc32.ChecksumIEEE(data)})
}
