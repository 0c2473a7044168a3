package volumes

import (
	"errors"
	"fmt"
	"reflect"
	"strings"

	v1 "k8s.io/api/core/v1"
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
