package volumes

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/safepath"
	"keelson/volumes/csi"
	"keelson/volumes/internal/disk"
)

// UnsupportedKind returns the JSON name of the kind of a pod's volume if Keelson cannot mount it, or else "".
// It does not follow a claim. The error means that CSI migration cannot translate the volume.
func UnsupportedKind(volume *v1.Volume, namespace string) (string, error) {
	if kindOf(&volume.VolumeSource).setUp != nil {
		return "", nil
	}
	if migrated, err := csi.MigrateInline(volume, namespace); migrated != nil || err != nil {
		return "", err
	}
	return fieldOf(&volume.VolumeSource), nil
}

// UnsupportedPVKind is UnsupportedKind for a PersistentVolume.
func UnsupportedPVKind(pv *v1.PersistentVolume) (string, error) {
	if migrated, err := csi.Migrate(pv); migrated != nil || err != nil || kindOf(&pv.Spec.PersistentVolumeSource).setUpPV != nil {
		return "", err
	}
	return fieldOf(&pv.Spec.PersistentVolumeSource), nil
}

// UnsupportedFields returns the JSON paths, relative to a volume of a supported kind, of the fields
// and projected sources that it sets and Keelson does not implement. It does no I/O.
func UnsupportedFields(volume *v1.Volume) (paths []string) {
	add := func(prefix, field string) {
		if field != "" {
			paths = append(paths, prefix+field)
		}
	}
	k, p := kindOf(&volume.VolumeSource), projectionOf(volume)
	if k.unsupportedField != nil {
		add(k.field+".", k.unsupportedField(volume))
	}
	add(k.field+".", fieldIf(p.defaultUser != nil, "defaultUser"))
	for i := range p.sources {
		add(p.sourcesPath, sourceOf(&p.sources[i]).unsupportedField)
	}
	return paths
}

func fieldIf(set bool, field string) string {
	if set {
		return field
	}
	return ""
}

// unsupportedError is the error for a volume or a projected source with this JSON name, which may be "".
func unsupportedError(field string) error {
	var advice string
	switch field {
	case "":
		return errors.New("it has no source of a kind that this node's agent, Keelson, knows")
	case "iscsi":
		advice = ": use the CSI driver iscsi.csi.k8s.io, or that of the storage's vendor"
	case "rbd", "cephfs":
		advice = ": use the CSI driver " + field + ".csi.ceph.com"
	case "gitRepo":
		advice = ": clone into an emptyDir from an init container"
	case "fc", "flexVolume", "glusterfs", "flocker", "quobyte", "scaleIO", "storageos", "photonPersistentDisk":
		advice = ": use the CSI driver of the storage's vendor"
	}
	return fmt.Errorf("this node's agent, Keelson, does not support %s volumes%s", field, advice)
}

// tearDownUnsupported unmounts a volume of an unsupported kind that a stock kubelet set up. For the
// last pod it also unmounts the global mount, because another node may mount the file system next.
func (v *Volumes) tearDownUnsupported(ctx context.Context, d volumeDir) error {
	unlock, err := v.locks.Lock(ctx, "volumes of the kind "+d.plugin.dir())
	if err != nil {
		return err
	}
	defer unlock()
	root, err := filepath.EvalSymlinks(string(v.layout))
	if err != nil {
		return err
	}
	all, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	dir := layout(root).path(d)
	// Unmount the pod's mount last, because a retry finds the others through it.
	for _, path := range append(pluginMounts(all, layout(root), d), dir) {
		if d.area == devicesDir {
			err = disk.UnbindDevice(path)
		} else if err = disk.RemoveCovered(path); err == nil {
			err = safepath.Unmount(path)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// pluginMounts returns the mounts in the plugin's directory that only this volume uses: the bind mount of a
// block device, which is named after the pod, or a global mount whose file system is mounted nowhere else.
func pluginMounts(all []*mountinfo.Info, l layout, d volumeDir) (paths []string) {
	dir := l.path(d)
	vendor, plugin, _ := strings.Cut(string(d.plugin), "/")
	pluginDir := filepath.Join(string(l), "plugins", vendor, plugin) + "/"
	if vendor != "kubernetes.io" {
		pluginDir = filepath.Join(string(l), "plugins", "kubernetes.io", "flexvolume", vendor, plugin) + "/"
	}
	own := slices.IndexFunc(all, func(m *mountinfo.Info) bool { return m.Mountpoint == dir })
	for _, m := range all {
		inPluginDir := strings.HasPrefix(m.Mountpoint, pluginDir)
		switch {
		case own < 0:
			if inPluginDir && filepath.Base(m.Mountpoint) == string(d.pod) {
				paths = append(paths, m.Mountpoint)
			}
		case m.Major != all[own].Major || m.Minor != all[own].Minor || m.Mountpoint == dir:
		case inPluginDir:
			paths = append(paths, m.Mountpoint)
		default:
			return nil
		}
	}
	return paths
}
