package csi

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	translation "k8s.io/csi-translation-lib"
	"k8s.io/utils/ptr"
)

const attributePrefix = "csi.storage.k8s.io/"

// A Request is the input to the set-up of one volume of one pod.
type Request struct {
	Pod    *v1.Pod
	Volume *v1.Volume
	// PV has a CSI source. It is nil for an inline CSI volume.
	PV *v1.PersistentVolume
	// Claim is the one that PV is bound to, or nil.
	Claim              *v1.PersistentVolumeClaim
	ReadOnly, Migrated bool
}

// Plugin returns the plugin and driver name that label the volume's metrics.
func (r Request) Plugin() string { return r.volumeID().plugin() }

// source returns the CSI source of PV, or the equivalent for an inline volume.
func (r Request) source() *v1.CSIPersistentVolumeSource {
	if r.PV != nil {
		return r.PV.Spec.CSI
	}
	inline := r.Volume.CSI
	source := &v1.CSIPersistentVolumeSource{
		Driver: inline.Driver, VolumeHandle: "csi-" + digest(string(r.Pod.UID)+r.Volume.Name),
		FSType: ptr.Deref(inline.FSType, ""), VolumeAttributes: inline.VolumeAttributes,
	}
	if secret := inline.NodePublishSecretRef; secret != nil {
		source.NodePublishSecretRef = &v1.SecretReference{Namespace: r.Pod.Namespace, Name: secret.Name}
	}
	return source
}

func (r Request) volumeID() volumeID {
	source := r.source()
	return volumeID{source.Driver, source.VolumeHandle}
}

func (r Request) name() string {
	if r.PV != nil {
		return r.PV.Name
	}
	return r.Volume.Name
}

func (r Request) podMount() podMount {
	block := r.PV != nil && ptr.Deref(r.PV.Spec.VolumeMode, "") == v1.PersistentVolumeBlock
	// The name of a migrated inline volume may be a URL.
	return podMount{r.Pod.UID, strings.ReplaceAll(r.name(), "/", "~"), block}
}

func (r Request) lifecycle() storagev1.VolumeLifecycleMode {
	if r.PV == nil {
		return storagev1.VolumeLifecycleEphemeral
	}
	return storagev1.VolumeLifecyclePersistent
}

func (r Request) accessModes() []v1.PersistentVolumeAccessMode {
	if r.PV == nil || len(r.PV.Spec.AccessModes) == 0 {
		return []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce}
	}
	return r.PV.Spec.AccessModes
}

func (r Request) isReadWriteOncePod() bool {
	return slices.Contains(r.accessModes(), v1.ReadWriteOncePod)
}

func (r Request) security() v1.PodSecurityContext {
	return ptr.Deref(r.Pod.Spec.SecurityContext, v1.PodSecurityContext{})
}

// checkLifecycle checks the driver's volumeLifecycleModes. This keeps a pod from passing its own
// attributes, in an inline volume, to a driver that expects only an administrator's.
func (r Request) checkLifecycle(settings *storagev1.CSIDriverSpec) error {
	switch mode := r.lifecycle(); {
	case settings == nil && r.PV == nil:
		return fmt.Errorf("volume mode %q not supported by driver %s (no CSIDriver object)", mode, r.volumeID().driver)
	case settings != nil && !slices.Contains(settings.VolumeLifecycleModes, mode):
		return fmt.Errorf("volume mode %q not supported by driver %s (only supports %q)", mode, r.volumeID().driver, settings.VolumeLifecycleModes)
	}
	return nil
}

// capability returns the CSI volume capability. label is an SELinux context to mount the volume with, or "".
func (r Request) capability(d *driver, label string) *spec.VolumeCapability {
	singleNodeModes := d.capabilities.Has(spec.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER)
	capability := &spec.VolumeCapability{AccessMode: &spec.VolumeCapability_AccessMode{Mode: accessMode(r.accessModes()[0], singleNodeModes)}}
	if r.podMount().block {
		capability.AccessType = &spec.VolumeCapability_Block{Block: &spec.VolumeCapability_BlockVolume{}}
		return capability
	}
	mount := &spec.VolumeCapability_MountVolume{FsType: r.source().FSType}
	if r.PV != nil {
		mount.MountFlags = slices.Clone(r.PV.Spec.MountOptions)
	}
	if label != "" {
		mount.MountFlags = append(mount.MountFlags, "context="+strconv.Quote(label))
	}
	if group := r.security().FSGroup; group != nil && d.setsGroup() {
		mount.VolumeMountGroup = strconv.FormatInt(*group, 10)
	}
	capability.AccessType = &spec.VolumeCapability_Mount{Mount: mount}
	return capability
}

// accessMode translates an access mode to CSI's. singleNodeModes means that the driver has the
// SINGLE_NODE_MULTI_WRITER capability.
func accessMode(mode v1.PersistentVolumeAccessMode, singleNodeModes bool) spec.VolumeCapability_AccessMode_Mode {
	switch {
	case mode == v1.ReadOnlyMany:
		return spec.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	case mode == v1.ReadWriteMany:
		return spec.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	case !singleNodeModes:
		return spec.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	case mode == v1.ReadWriteOncePod:
		return spec.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	default:
		return spec.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
	}
}

// attributes returns the volume context: the volume's attributes, and the pod's details if the
// driver sets podInfoOnMount.
func (r Request) attributes(settings storagev1.CSIDriverSpec) map[string]string {
	attributes := map[string]string{}
	maps.Copy(attributes, r.source().VolumeAttributes)
	if ptr.Deref(settings.PodInfoOnMount, false) {
		attributes[attributePrefix+"pod.name"] = r.Pod.Name
		attributes[attributePrefix+"pod.namespace"] = r.Pod.Namespace
		attributes[attributePrefix+"pod.uid"] = string(r.Pod.UID)
		attributes[attributePrefix+"serviceAccount.name"] = r.Pod.Spec.ServiceAccountName
		attributes[attributePrefix+"ephemeral"] = strconv.FormatBool(r.PV == nil)
	}
	return attributes
}

// needsFSGroup reports whether the agent, and not the driver, must apply the pod's fsGroup.
func (r Request) needsFSGroup(d *driver, settings storagev1.CSIDriverSpec) bool {
	switch policy := ptr.Deref(settings.FSGroupPolicy, ""); {
	case r.security().FSGroup == nil, r.ReadOnly, r.podMount().block, d.setsGroup(), policy == storagev1.NoneFSGroupPolicy:
		return false
	case policy == storagev1.FileFSGroupPolicy:
		return true
	default:
		return r.source().FSType != "" && (r.isReadWriteOncePod() || slices.Contains(r.accessModes(), v1.ReadWriteOnce))
	}
}

// isRunning reports whether the pod has a running container, which implies that its volumes were set up.
func (r Request) isRunning() bool {
	return slices.ContainsFunc(slices.Concat(r.Pod.Status.InitContainerStatuses, r.Pod.Status.ContainerStatuses),
		func(c v1.ContainerStatus) bool { return c.State.Running != nil })
}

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
