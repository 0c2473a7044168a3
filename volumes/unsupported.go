package volumes

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/safepath"
	"keelson/volumes/internal/disk"
)

// unsupported names the kind of a source that cannot be mounted, as a manifest spells it.
func unsupported[T v1.VolumeSource | v1.PersistentVolumeSource | v1.VolumeProjection](source *T) error {
	for field, value := range reflect.ValueOf(source).Elem().Fields() {
		if !value.IsZero() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			return fmt.Errorf("this node's agent, Keelson, does not support %s volumes%s", name, advice(name))
		}
	}
	return errors.New("it has no source of a kind that this node's agent, Keelson, knows")
}

// advice says what to use in place of a kind.
func advice(kind string) string {
	switch kind {
	case "iscsi":
		return ": use the CSI driver iscsi.csi.k8s.io, or that of the storage's vendor"
	case "rbd":
		return ": use the CSI driver rbd.csi.ceph.com"
	case "cephfs":
		return ": use the CSI driver cephfs.csi.ceph.com"
	case "gitRepo":
		return ": clone into an emptyDir from an init container"
	case "fc", "flexVolume", "glusterfs", "flocker", "quobyte", "scaleIO", "storageos", "photonPersistentDisk":
		return ": use the CSI driver of the storage's vendor"
	default:
		return ""
	}
}

// tearDownUnsupported unmounts a volume that a stock kubelet set up. With the last pod, it also unmounts
// the file system that the pods shared, since another node may mount it next.
func (v *Volumes) tearDownUnsupported(ctx context.Context, uid types.UID, area string, k kind, name string) error {
	done, err := v.locks.Take(ctx, "volumes of the kind "+string(k))
	if err != nil {
		return err
	}
	defer done()
	root, err := filepath.EvalSymlinks(string(v.layout))
	if err != nil {
		return err
	}
	all, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	dir := layout(root).pod(uid, area, string(k), name)
	// The pod's mount goes last: it is how a later try finds the others.
	for _, path := range append(pluginMounts(all, layout(root), uid, k, dir), dir) {
		if area == devicesDir {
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

// pluginMounts returns the mounts in a kind's plugin folder that serve only the pod's volume at dir:
// the bind of a raw device, which is named after the pod, or a file system that is mounted nowhere else.
func pluginMounts(all []*mountinfo.Info, l layout, uid types.UID, k kind, dir string) (paths []string) {
	vendor, plugin, _ := strings.Cut(string(k), "~")
	folder := filepath.Join(string(l), "plugins", vendor, plugin) + "/"
	if vendor != "kubernetes.io" {
		folder = filepath.Join(string(l), "plugins", "kubernetes.io", "flexvolume", vendor, plugin) + "/"
	}
	own := slices.IndexFunc(all, func(m *mountinfo.Info) bool { return m.Mountpoint == dir })
	for _, m := range all {
		inFolder := strings.HasPrefix(m.Mountpoint, folder)
		switch {
		case own < 0:
			if inFolder && filepath.Base(m.Mountpoint) == string(uid) {
				paths = append(paths, m.Mountpoint)
			}
		case m.Major != all[own].Major || m.Minor != all[own].Minor || m.Mountpoint == dir:
		case inFolder:
			paths = append(paths, m.Mountpoint)
		default:
			return nil
		}
	}
	return paths
}
