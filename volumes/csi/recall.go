package csi

import (
	"context"
	"crypto/sha256"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"keelson/volumes/internal/disk"
)

// recall fills the ledger from the disk. It never looks into a mount, which may be dead.
func (v *Volumes) recall() {
	for _, driver := range names(v.layout.plugin()) {
		for _, name := range names(v.layout.plugin(driver)) {
			if dir := v.layout.plugin(driver, name); driver != "volumeDevices" && len(name) == 2*sha256.Size {
				v.recallStage(dir, "", func() error { return removeFolder(context.Background(), dir, filepath.Join(dir, "globalmount")) })
			}
		}
	}
	for _, name := range names(v.layout.devices()) {
		if name == "staging" || name == "publish" {
			continue
		}
		s := stage{device: name}
		if !v.recallStage(v.layout.stageRecord(s), name, func() error { return v.removeStage(context.Background(), s) }) {
			continue
		}
		// A stock kubelet makes the pod's link last, and removes it before it unpublishes.
		for _, pod := range slices.Concat(names(v.layout.devices("publish", name)), names(v.layout.devices(name, "dev"))) {
			warnOf(v.layout.link(use{types.UID(pod), name, true}))
		}
	}
	for _, pod := range names(filepath.Join(string(v.layout), "pods")) {
		for _, u := range v.layout.trails(types.UID(pod)) {
			dir := v.layout.trail(u)
			if u.block {
				dir = v.layout.stageRecord(stage{device: u.name})
			}
			if data, err := readRecord(dir); err == nil {
				v.recallUse(u, data)
			} else if !errors.Is(err, fs.ErrNotExist) {
				warnOf(err)
			}
		}
	}
}

// recallUse also makes good a stage's lost record, without which the volume would be detached while it is mounted.
func (v *Volumes) recallUse(u use, data volumeData) {
	v.ledger.setUse(u, useState{id: data.id(), recorded: true})
	s := u.stage(data.id())
	if _, known := v.ledger.stage(s); !known && mayBeMounted(v.layout.staging(s)) {
		v.ledger.setStage(s, stageState{context: data.Context})
		warnOf(writeRecord(v.layout.stageRecord(s), volumeData{Driver: s.driver, Handle: s.handle, Context: data.Context}))
	}
}

// recallStage reports whether dir has a record. A folder without one was being made or removed.
func (v *Volumes) recallStage(dir, device string, remove func() error) bool {
	data, err := readRecord(dir)
	if err != nil {
		if stuck := remove(); stuck != nil {
			warnOf(errors.Join(err, stuck))
		}
		return false
	}
	v.ledger.setStage(stage{data.id(), device}, stageState{context: data.Context})
	return true
}

// trails returns the uses that have left something in a pod's folder.
func (l layout) trails(pod types.UID) []use {
	var found []use
	for _, block := range []bool{false, true} {
		for _, name := range names(l.trail(use{pod: pod, block: block})) {
			found = append(found, use{pod, name, block})
		}
	}
	return found
}

func names(dir string) []string {
	if info, err := os.Stat(dir); err == nil && !info.IsDir() {
		return nil
	}
	entries, err := disk.List(dir)
	warnOf(err)
	var all []string
	for _, entry := range entries {
		all = append(all, entry.Name())
	}
	return all
}

func warnOf(err error) {
	if err != nil {
		slog.Warn("Cannot make sense of a CSI volume on disk", "err", err)
	}
}
