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

// reconstruct fills the ledger from the disk. It never looks into a mount, which may be dead.
func (v *Volumes) reconstruct() {
	for _, driver := range listNames(v.layout.plugin()) {
		for _, name := range listNames(v.layout.plugin(driver)) {
			if dir := v.layout.plugin(driver, name); driver != "volumeDevices" && len(name) == 2*sha256.Size {
				v.reconstructGlobalMount(dir, "", func() error { return removeVolumeDir(context.Background(), dir, filepath.Join(dir, "globalmount")) })
			}
		}
	}
	for _, name := range listNames(v.layout.devices()) {
		if name == "staging" || name == "publish" {
			continue
		}
		s := globalMount{device: name}
		if !v.reconstructGlobalMount(v.layout.globalDataDir(s), name, func() error { return v.removeGlobalDirs(context.Background(), s) }) {
			continue
		}
		// A stock kubelet makes the pod's link last, and removes it before it unpublishes.
		for _, pod := range slices.Concat(listNames(v.layout.devices("publish", name)), listNames(v.layout.devices(name, "dev"))) {
			logReconstructError(v.layout.linkDevice(podMount{types.UID(pod), name, true}))
		}
	}
	for _, pod := range listNames(filepath.Join(string(v.layout), "pods")) {
		for _, u := range v.layout.podMounts(types.UID(pod)) {
			dir := v.layout.podPath(u)
			if u.block {
				dir = v.layout.globalDataDir(globalMount{device: u.name})
			}
			if data, err := readVolData(dir); err == nil {
				v.reconstructPodMount(u, data)
			} else if !errors.Is(err, fs.ErrNotExist) {
				logReconstructError(err)
			}
		}
	}
}

// reconstructPodMount also makes good a stage's lost record, without which the volume would be detached while it is mounted.
func (v *Volumes) reconstructPodMount(u podMount, data volumeData) {
	v.tracker.setPodMount(u, podMountState{volumeID: data.volumeID(), mayBePublished: true})
	s := u.globalMount(data.volumeID())
	if _, known := v.tracker.globalMount(s); !known && mayBeMounted(v.layout.stagingPath(s)) {
		v.tracker.setGlobalMount(s, globalMountState{context: data.Context})
		logReconstructError(writeVolData(v.layout.globalDataDir(s), volumeData{Driver: s.driver, Handle: s.handle, Context: data.Context}))
	}
}

// reconstructGlobalMount reports whether dir has a record. A folder without one was being made or removed.
func (v *Volumes) reconstructGlobalMount(dir, device string, remove func() error) bool {
	data, err := readVolData(dir)
	if err != nil {
		if stuck := remove(); stuck != nil {
			logReconstructError(errors.Join(err, stuck))
		}
		return false
	}
	v.tracker.setGlobalMount(globalMount{data.volumeID(), device}, globalMountState{context: data.Context})
	return true
}

// podMounts returns the uses that have left something in a pod's folder.
func (l layout) podMounts(pod types.UID) []podMount {
	var found []podMount
	for _, block := range []bool{false, true} {
		for _, name := range listNames(l.podPath(podMount{pod: pod, block: block})) {
			found = append(found, podMount{pod, name, block})
		}
	}
	return found
}

func listNames(dir string) []string {
	if info, err := os.Stat(dir); err == nil && !info.IsDir() {
		return nil
	}
	entries, err := disk.List(dir)
	logReconstructError(err)
	var all []string
	for _, entry := range entries {
		all = append(all, entry.Name())
	}
	return all
}

func logReconstructError(err error) {
	if err != nil {
		slog.Warn("Cannot make sense of a CSI volume on disk", "err", err)
	}
}
