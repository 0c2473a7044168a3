package staticpod

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

func (f *validator) volume(at *field.Path, v *v1.VolumeSource) {
	exactlyOne(f, at, *v, "volume type")
	f.reference(v.ConfigMap != nil, at.Child("configMap"), "configmaps")
	f.reference(v.Secret != nil, at.Child("secret"), "secrets")
	f.reference(v.AzureFile != nil, at.Child("azureFile"), "secrets")
	f.reference(v.CSI != nil, at.Child("csi"), "csidrivers")
	f.reference(v.Glusterfs != nil, at.Child("glusterfs"), "endpoints")
	f.reference(v.PersistentVolumeClaim != nil, at.Child("persistentVolumeClaim"), "persistentvolumeclaims")
	f.reference(v.Ephemeral != nil, at.Child("ephemeral"), "persistentvolumeclaims")
	switch {
	case v.HostPath != nil:
		f.present(at.Child("hostPath", "path"), v.HostPath.Path)
		f.noParent(at.Child("hostPath", "path"), v.HostPath.Path)
		optionalOneOf(f, at.Child("hostPath", "type"), v.HostPath.Type, v1.HostPathUnset, v1.HostPathDirectory, v1.HostPathDirectoryOrCreate,
			v1.HostPathFile, v1.HostPathFileOrCreate, v1.HostPathSocket, v1.HostPathCharDev, v1.HostPathBlockDev)
	case v.EmptyDir != nil && v.EmptyDir.SizeLimit != nil:
		require(f, v.EmptyDir.SizeLimit.Sign() >= 0, at.Child("emptyDir", "sizeLimit"), v.EmptyDir.SizeLimit.String(), "must not be negative")
	case v.NFS != nil:
		f.present(at.Child("nfs", "server"), v.NFS.Server)
		require(f, strings.HasPrefix(v.NFS.Path, "/"), at.Child("nfs", "path"), v.NFS.Path, "must be an absolute path")
	case v.DownwardAPI != nil:
		f.mode(at.Child("downwardAPI", "defaultMode"), v.DownwardAPI.DefaultMode)
	case v.Projected != nil:
		f.mode(at.Child("projected", "defaultMode"), v.Projected.DefaultMode)
		for i, s := range v.Projected.Sources {
			at := at.Child("projected", "sources").Index(i)
			exactlyOne(f, at, s, "source")
			f.reference(s.ConfigMap != nil, at.Child("configMap"), "configmaps")
			f.reference(s.Secret != nil, at.Child("secret"), "secrets")
			f.reference(s.ServiceAccountToken != nil, at.Child("serviceAccountToken"), "serviceaccounts")
			f.reference(s.ClusterTrustBundle != nil, at.Child("clusterTrustBundle"), "clustertrustbundles")
			f.reference(s.PodCertificate != nil, at.Child("podCertificate"), "podcertificates")
		}
	}
	forEachDownwardFile(v, at, func(at *field.Path, file v1.DownwardAPIVolumeFile) {
		f.present(at.Child("path"), file.Path)
		f.descending(at.Child("path"), file.Path)
		require(f, !strings.HasPrefix(file.Path, ".."), at.Child("path"), file.Path, "must not start with '..'")
		f.mode(at.Child("mode"), file.Mode)
		f.addIf((file.FieldRef == nil) == (file.ResourceFieldRef == nil), field.Required(at, "must have exactly one of fieldRef and resourceFieldRef"))
		f.fieldRef(at.Child("fieldRef"), file.FieldRef, "metadata.labels", "metadata.annotations")
		if ref := file.ResourceFieldRef; ref != nil {
			f.present(at.Child("resourceFieldRef", "containerName"), ref.ContainerName)
			f.resourceRef(at.Child("resourceFieldRef"), ref)
		}
	})
}

// forEachDownwardFile visits the files of a downwardAPI volume, or of the downwardAPI sources of a projected one.
func forEachDownwardFile(v *v1.VolumeSource, at *field.Path, visit func(*field.Path, v1.DownwardAPIVolumeFile)) {
	each := func(at *field.Path, files []v1.DownwardAPIVolumeFile) {
		for i, file := range files {
			visit(at.Child("downwardAPI", "items").Index(i), file)
		}
	}
	if v.DownwardAPI != nil {
		each(at, v.DownwardAPI.Items)
	}
	if v.Projected != nil {
		for i, s := range v.Projected.Sources {
			if s.DownwardAPI != nil {
				each(at.Child("projected", "sources").Index(i), s.DownwardAPI.Items)
			}
		}
	}
}

func (f *validator) mode(at *field.Path, mode *int32) {
	if mode != nil {
		require(f, *mode >= 0 && *mode <= 0o777, at, *mode, "must be a number between 0 and 0777 (octal), both inclusive")
	}
}

func (f *validator) mounts(at *field.Path, c *v1.Container, volumes sets.Set[string]) {
	f.reference(len(c.VolumeDevices) > 0, at.Child("volumeDevices"), "persistentvolumeclaims")
	privileged := c.SecurityContext != nil && ptr.Deref(c.SecurityContext.Privileged, false)
	paths := sets.New[string]()
	for i, m := range c.VolumeMounts {
		at := at.Child("volumeMounts").Index(i)
		f.addIf(!volumes.Has(m.Name), field.NotFound(at.Child("name"), m.Name))
		if f.present(at.Child("mountPath"), m.MountPath) {
			f.unique(at.Child("mountPath"), m.MountPath, paths)
		}
		f.descending(at.Child("subPath"), m.SubPath)
		f.descending(at.Child("subPathExpr"), m.SubPathExpr)
		require(f, m.SubPath == "" || m.SubPathExpr == "", at.Child("subPathExpr"), m.SubPathExpr, "subPathExpr and subPath are mutually exclusive")
		propagation := ptr.Deref(m.MountPropagation, v1.MountPropagationNone)
		oneOf(f, at.Child("mountPropagation"), propagation, v1.MountPropagationNone, v1.MountPropagationHostToContainer, v1.MountPropagationBidirectional)
		require(f, privileged || propagation != v1.MountPropagationBidirectional, at.Child("mountPropagation"), propagation, "is available only to privileged containers")
		if mode := m.RecursiveReadOnly; mode != nil && *mode != v1.RecursiveReadOnlyDisabled {
			oneOf(f, at.Child("recursiveReadOnly"), *mode, v1.RecursiveReadOnlyDisabled, v1.RecursiveReadOnlyIfPossible, v1.RecursiveReadOnlyEnabled)
			require(f, m.ReadOnly && propagation == v1.MountPropagationNone, at.Child("recursiveReadOnly"), *mode, "needs readOnly, and no mountPropagation")
		}
	}
}
