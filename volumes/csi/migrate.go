package csi

import (
	"fmt"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	translation "k8s.io/csi-translation-lib"
)

// migratedPlugins is the CSINode annotation that tells the attach/detach controller which in-tree
// plugins this node migrates to CSI.
const migratedPlugins = "kubernetes.io/aws-ebs,kubernetes.io/azure-disk,kubernetes.io/azure-file,kubernetes.io/cinder," +
	"kubernetes.io/gce-pd,kubernetes.io/portworx-volume,kubernetes.io/vsphere-volume"

// Migrate returns the CSI form of an in-tree cloud PersistentVolume, or nil for any other.
func Migrate(pv *v1.PersistentVolume) (*v1.PersistentVolume, error) {
	if !translation.New().IsPVMigratable(pv) {
		return nil, nil
	}
	return translated(translation.New().TranslateInTreePVToCSI(logr.Discard(), pv))
}

// MigrateInline is Migrate for a volume that a pod in the given namespace describes itself.
func MigrateInline(volume *v1.Volume, namespace string) (*v1.PersistentVolume, error) {
	if !translation.New().IsInlineMigratable(volume) {
		return nil, nil
	}
	return translated(translation.New().TranslateInTreeInlineVolumeToCSI(logr.Discard(), volume.DeepCopy(), namespace))
}

func translated(pv *v1.PersistentVolume, err error) (*v1.PersistentVolume, error) {
	if err != nil {
		return nil, fmt.Errorf("translate it for its CSI driver: %w", err)
	}
	return pv, nil
}
