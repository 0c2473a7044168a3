package volumes

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	mountutils "k8s.io/mount-utils"
	"k8s.io/utils/exec"

	"keelson/internal/safepath"
)

// mountLocal binds a folder of the node, or the file system on one of its devices,
// into the pod's folder. The bind comes last, so its presence means that all is done.
func (v *Volumes) mountLocal(ctx context.Context, r request, pv *v1.PersistentVolume, readOnly bool) (*prepared, error) {
	dir := v.layout.volume(r.pod.UID, kindLocal, pv.Name)
	ready := &prepared{name: pv.Name, path: dir, readOnly: readOnly, relabel: !readOnly, measure: measureMount(dir)}
	if mounted, err := safepath.IsMountPoint(dir); err != nil || mounted {
		return ready, err
	}
	// The folder comes first: it is how Release learns of a staged device.
	if err := os.MkdirAll(dir, privateDir); err != nil {
		return nil, err
	}
	readOnly = readOnly && !writesClaim(r.pod, r.volume.PersistentVolumeClaim.ClaimName)
	options := mountOptions(pv)
	if readOnly {
		options = append(options, "ro")
	}
	source, err := v.stageLocal(pv, options)
	if err != nil {
		return nil, err
	}
	if !readOnly {
		if err := v.shareLocal(ctx, r.pod, pv.Name, source); err != nil {
			return nil, err
		}
	}
	if len(options) == 0 {
		return ready, bind(source, dir)
	}
	// Only the mount program knows every option's spelling.
	if err := new(mountutils.Mounter).Mount(source, dir, "", append(options, "bind")); err != nil {
		_ = safepath.Unmount(dir) // the bind may stand without its options
		return nil, err
	}
	return ready, nil
}

// hasLocal reports whether a local volume is in place for a pod, as a folder or as a device.
func (v *Volumes) hasLocal(uid types.UID, name string) bool {
	return slices.ContainsFunc([]string{v.layout.volume(uid, kindLocal, name), v.layout.localDevice(uid, name)}, func(path string) bool {
		mounted, err := safepath.IsMountPoint(path)
		return err == nil && mounted
	})
}

// writesClaim reports whether any of a pod's volumes, which share one mount, may write to a claim.
func writesClaim(pod *v1.Pod, name string) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(volume v1.Volume) bool {
		claim := volume.PersistentVolumeClaim
		return claim != nil && claim.ClaimName == name && !claim.ReadOnly
	})
}

// stageLocal returns the folder that holds a volume's files. A blank device is formatted.
func (v *Volumes) stageLocal(pv *v1.PersistentVolume, options []string) (string, error) {
	local := pv.Spec.Local
	switch fileType, err := localType(local); {
	case err != nil:
		return "", err
	case fileType == fs.ModeDir:
		return local.Path, nil
	case fileType != fs.ModeDevice:
		return "", fmt.Errorf("%s is neither a directory nor a block device", local.Path)
	}
	stage := v.layout.localStage(pv.Name)
	if mounted, err := safepath.IsMountPoint(stage); err != nil || mounted {
		return stage, err
	}
	if err := os.MkdirAll(stage, privateDir); err != nil {
		return "", err
	}
	fsType := "ext4"
	if local.FSType != nil && *local.FSType != "" {
		fsType = *local.FSType
	}
	formatter := mountutils.NewSafeFormatAndMount(new(mountutils.Mounter), exec.New())
	if err := formatter.FormatAndMount(local.Path, stage, fsType, options); err != nil {
		return "", fmt.Errorf("mount device %s as %s: %w", local.Path, fsType, err)
	}
	return stage, nil
}

func localType(local *v1.LocalVolumeSource) (fs.FileMode, error) {
	if hasBackstep(local.Path) {
		return 0, fmt.Errorf("invalid path %q: it must not contain '..'", local.Path)
	}
	info, err := os.Stat(local.Path)
	if err != nil {
		return 0, err
	}
	return info.Mode().Type(), nil
}

// shareLocal applies a pod's fsGroup, unless that would take the files from a pod that has them.
func (v *Volumes) shareLocal(ctx context.Context, pod *v1.Pod, name, source string) error {
	group := fsGroup(pod)
	if group == nil {
		return nil
	}
	root, err := os.Stat(source)
	if err != nil {
		return err
	}
	inUse, err := v.usedByOthers(pod.UID, name)
	if err != nil {
		return err
	}
	policy := pod.Spec.SecurityContext.FSGroupChangePolicy
	switch {
	case inUse && groupOf(root) != *group:
		v.warn(pod, "AlreadyMountedVolume", fmt.Sprintf(
			"The requested fsGroup is %d, but the volume %s has GID %d. Another pod is using it, so it is left as it is.", *group, name, groupOf(root)))
		return nil
	case inUse, policy != nil && *policy == v1.FSGroupChangeOnRootMismatch && belongsTo(root, *group, readWrite):
		return nil
	}
	return v.applyFSGroup(ctx, pod, source, readWrite)
}

// usedByOthers reports whether a local volume is mounted for a pod other than this one.
func (v *Volumes) usedByOthers(uid types.UID, name string) (bool, error) {
	pods, err := v.PodDirs()
	if err != nil {
		return false, err
	}
	for _, other := range pods {
		if other == uid {
			continue
		}
		if mounted, err := safepath.IsMountPoint(v.layout.volume(other, kindLocal, name)); err != nil || mounted {
			return mounted, err
		}
	}
	return false, nil
}

// unmountLocal undoes mountLocal. The pod's folder goes last, so that a crash leaves a trail.
func (v *Volumes) unmountLocal(uid types.UID, name string) error {
	dir, stage := v.layout.volume(uid, kindLocal, name), v.layout.localStage(name)
	if err := safepath.Unmount(dir); err != nil {
		return err
	}
	inUse, err := v.usedByOthers(uid, name)
	if err != nil {
		return err
	}
	if !inUse {
		if err := removeMountPoint(stage); err != nil {
			return err
		}
	}
	return removeMountPoint(dir)
}

func bind(source, target string) error {
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind mount at %s: %w", target, err)
	}
	return nil
}
