package volumes

import (
	"context"
	"reflect"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/volumes/csi"
)

// A pluginName is the name of one of the stock kubelet's volume plugins. Metrics and paths contain it.
type pluginName string

const (
	emptyDirPlugin pluginName = "kubernetes.io/empty-dir"
	hostPathPlugin pluginName = "kubernetes.io/host-path"
	localPlugin    pluginName = "kubernetes.io/local-volume"
	nfsPlugin      pluginName = "kubernetes.io/nfs"
	csiPlugin      pluginName = csi.Plugin
)

// dir returns the name of the directory that holds a pod's volumes of this plugin.
func (p pluginName) dir() string { return strings.Replace(string(p), "/", "~", 1) }

// A kind is a type of volume that Keelson supports. A function is nil if it does not apply to the kind.
type kind struct {
	// field is the JSON name of the field of VolumeSource or PersistentVolumeSource that selects the kind.
	field  string
	plugin pluginName

	// setUp sets up a volume that the pod's spec describes, and setUpPV one that a PersistentVolume does.
	// Both are idempotent, and take over what an earlier run or a stock kubelet left on disk.
	setUp   func(*Volumes, context.Context, request) (*mountedVolume, error)
	setUpPV func(*Volumes, context.Context, request, binding) (*mountedVolume, error)
	// hasPV reports whether the named PersistentVolume is set up for a pod.
	hasPV func(v *Volumes, pod types.UID, name string) bool
	// expandPV grows the volume's file system if its claim asks for that, and returns the resync that does so later.
	expandPV func(*Volumes, context.Context, request, *binding) *resync
	// tearDown undoes either set-up, knowing only the volume's directory.
	tearDown func(*Volumes, context.Context, volumeDir) error

	// claimName returns the PersistentVolumeClaim that a volume stands for.
	claimName func(*v1.Pod, *v1.Volume) string
	// projection describes a volume whose files are generated from API objects.
	projection func(*v1.Volume) projection
	// unsupportedField returns the JSON name of a field of the source that is set and is not implemented, or "".
	unsupportedField func(*v1.Volume) string
	// outsidePodDir means that set-up writes nothing in the pod's directory, so tear-down need not wait for it.
	outsidePodDir bool
}

// kinds is the one list of the supported types of volume. Set-up, tear-down, metrics, admission and
// `keelson doctor` all read it. In-tree cloud volumes are not listed: CSI migration turns them into csi ones.
func kinds() []kind {
	projected := func(field string, plugin pluginName, describe func(*v1.Volume) projection) kind {
		return kind{field: field, plugin: plugin, projection: describe, setUp: (*Volumes).setUpProjection, tearDown: (*Volumes).tearDownEmptyDir}
	}
	return []kind{
		{field: "persistentVolumeClaim", setUp: (*Volumes).setUpClaim, claimName: referencedClaimName},
		{field: "ephemeral", setUp: (*Volumes).setUpClaim, claimName: ephemeralClaimName},
		projected("configMap", "kubernetes.io/configmap", configMapProjection),
		projected("secret", "kubernetes.io/secret", secretProjection),
		projected("downwardAPI", "kubernetes.io/downward-api", downwardProjection),
		projected("projected", "kubernetes.io/projected", combinedProjection),
		{
			field: "emptyDir", plugin: emptyDirPlugin, unsupportedField: unsupportedEmptyDirField,
			setUp: (*Volumes).setUpEmptyDir, tearDown: (*Volumes).tearDownEmptyDir,
		},
		{
			field: "hostPath", plugin: hostPathPlugin, outsidePodDir: true,
			setUp: (*Volumes).setUpHostPath, setUpPV: (*Volumes).setUpHostPathPV,
		},
		{field: "image", plugin: "kubernetes.io/image", setUp: (*Volumes).setUpImage},
		{
			field: "local", plugin: localPlugin, expandPV: (*Volumes).expandLocal,
			setUpPV: (*Volumes).setUpLocalPV, hasPV: (*Volumes).hasLocalPV, tearDown: (*Volumes).tearDownLocal,
		},
		{
			field: "nfs", plugin: nfsPlugin,
			setUp: (*Volumes).setUpNFS, setUpPV: (*Volumes).setUpNFSPV, hasPV: (*Volumes).hasNFSPV, tearDown: (*Volumes).tearDownNFS,
		},
		{
			field: "csi", plugin: csiPlugin,
			setUp: (*Volumes).setUpInlineCSI, setUpPV: (*Volumes).setUpCSIPV, hasPV: (*Volumes).hasCSIPV, tearDown: (*Volumes).tearDownCSIWithoutDriver,
		},
	}
}

// findKind returns the first kind that matches, or the zero kind.
func findKind(matches func(kind) bool) kind {
	for _, k := range kinds() {
		if matches(k) {
			return k
		}
	}
	return kind{}
}

// kindOf returns the kind of a source, or the zero kind if it is not supported.
func kindOf[T v1.VolumeSource | v1.PersistentVolumeSource](source *T) kind {
	field := fieldOf(source)
	return findKind(func(k kind) bool { return k.field == field })
}

// fieldOf returns the JSON name of the one field of a source that is set, or "".
func fieldOf[T v1.VolumeSource | v1.PersistentVolumeSource | v1.VolumeProjection](source *T) string {
	for field, value := range reflect.ValueOf(source).Elem().Fields() {
		if !value.IsZero() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			return name
		}
	}
	return ""
}

// ClaimName returns the PersistentVolumeClaim that a pod's volume stands for. ok is false if it is not a claim.
func ClaimName(pod *v1.Pod, volume *v1.Volume) (name string, ok bool) {
	if k := kindOf(&volume.VolumeSource); k.claimName != nil {
		return k.claimName(pod, volume), true
	}
	return "", false
}

// ProjectedSources returns the sources of a volume's files, in the form that a projected volume has.
// It is empty unless the files are generated from API objects.
func ProjectedSources(volume *v1.Volume) []v1.VolumeProjection { return projectionOf(volume).sources }
