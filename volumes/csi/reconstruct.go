package csi

import (
	"context"
	"crypto/sha256"
	"errors"
	"io/fs"
	"log/slog"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"keelson/volumes/internal/disk"
)

// reconstruct fills the tracker from the disk. It never looks inside a mount, which may hang.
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
		g := globalMount{device: name}
		if !v.reconstructGlobalMount(v.layout.globalDataDir(g), name, func() error { return v.removeGlobalDirs(context.Background(), g) }) {
			continue
		}
		// A stock kubelet creates the pod's symlink last, and removes it before it unpublishes, so it may be missing.
		for _, pod := range slices.Concat(listNames(v.layout.devices("publish", name)), listNames(v.layout.devices(name, "dev"))) {
			logReconstructError(v.layout.linkDevice(podMount{types.UID(pod), name, true}))
		}
	}
	for _, pod := range listNames(filepath.Join(string(v.layout), "pods")) {
		for _, m := range v.layout.podMounts(types.UID(pod)) {
			dir := v.layout.podPath(m)
			if m.block {
				dir = v.layout.globalDataDir(globalMount{device: m.name})
			}
			if data, err := readVolData(dir); err == nil {
				v.reconstructPodMount(m, data)
			} else if !errors.Is(err, fs.ErrNotExist) {
				logReconstructError(err)
			}
		}
	}
}

// reconstructPodMount also rewrites a lost vol_data.json of the global mount. Without it, the
// volume would be detached while mounted.
func (v *Volumes) reconstructPodMount(m podMount, data volumeData) {
	v.tracker.setPodMount(m, podMountState{volumeID: data.volumeID(), mayBePublished: true, labelUse: labelUse{context: data.Context}})
	g := m.globalMount(data.volumeID())
	if _, known := v.tracker.globalMount(g); !known && disk.MayBeMounted(v.layout.stagingPath(g)) {
		v.tracker.setGlobalMount(g, globalMountState{context: data.Context})
		logReconstructError(writeVolData(v.layout.globalDataDir(g), volumeData{Driver: g.driver, Handle: g.handle, Context: data.Context}))
	}
}

// reconstructGlobalMount reports whether dir has a valid vol_data.json. If not, its creation or
// removal was interrupted, and it is removed.
func (v *Volumes) reconstructGlobalMount(dir, device string, remove func() error) bool {
	data, err := readVolData(dir)
	if err == nil {
		v.tracker.setGlobalMount(globalMount{data.volumeID(), device}, globalMountState{context: data.Context})
	} else if removeErr := remove(); removeErr != nil {
		logReconstructError(errors.Join(err, removeErr))
	}
	return err == nil
}

// podMounts lists the CSI volumes in a pod's directory.
func (l layout) podMounts(pod types.UID) (found []podMount) {
	for _, block := range []bool{false, true} {
		for _, name := range listNames(l.podPath(podMount{pod: pod, block: block})) {
			found = append(found, podMount{pod, name, block})
		}
	}
	return found
}

func listNames(dir string) (all []string) {
	entries, err := disk.List(dir)
	if !errors.Is(err, unix.ENOTDIR) {
		logReconstructError(err)
	}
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
