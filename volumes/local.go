package volumes

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	mountutils "k8s.io/mount-utils"
	"k8s.io/utils/exec"
	"k8s.io/utils/ptr"

	"keelson/internal/safepath"
	"keelson/internal/secret"
	"keelson/volumes/internal/disk"
)

func (v *Volumes) setUpLocalPV(ctx context.Context, r request, b binding) (*mountedVolume, error) {
	r.state.setPlugin(localPlugin, false)
	unlock, err := v.lockPV(ctx, b.pv.Name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if r.asDevice {
		return v.mapLocal(r.pod.UID, b.pv)
	}
	return v.mountLocal(ctx, r, b.pv)
}

func (v *Volumes) hasLocalPV(pod types.UID, name string) bool {
	return isMountPoint(v.layout.volume(pod, localPlugin, name)) || isMountPoint(v.layout.localDeviceBind(pod, name))
}

func (v *Volumes) tearDownLocal(ctx context.Context, d volumeDir) error {
	unlock, err := v.lockPV(ctx, d.name)
	if err != nil {
		return err
	}
	defer unlock()
	if d.area == devicesDir {
		return v.unmapLocal(d.pod, d.name)
	}
	return v.unmountLocal(d.pod, d.name)
}

func (v *Volumes) lockPV(ctx context.Context, name string) (unlock func(), err error) {
	return v.locks.Lock(ctx, "PersistentVolume "+name)
}

// mountLocal bind-mounts a host directory, or the global mount of a device, into the pod's
// directory. The bind mount is the last step, so if it exists the set-up is complete.
func (v *Volumes) mountLocal(ctx context.Context, r request, pv *v1.PersistentVolume) (*mountedVolume, error) {
	readOnly := r.mountsReadOnly()
	dir := v.layout.volume(r.pod.UID, localPlugin, pv.Name)
	ready := &mountedVolume{Name: pv.Name, Path: dir, Relabel: !readOnly, measure: measureMount(dir), Mounts: []string{dir}}
	// Create the directory first, because tear-down finds the device's global mount through it.
	if mounted, err := disk.MakeMountPoint(dir); err != nil || mounted {
		return ready, err
	}
	options := mountOptions(pv)
	if readOnly {
		options = append(options, "ro")
	}
	source, err := v.mountLocalDevice(pv, options)
	if err != nil {
		return nil, err
	}
	if !readOnly {
		if err := v.applyLocalFSGroup(ctx, r.pod, pv.Name, source); err != nil {
			return nil, err
		}
	}
	if len(options) == 0 {
		return ready, disk.Bind(source, dir)
	}
	// Use mount(8), which can parse every mount option.
	open, sensitive := secret.Split(options)
	if err := new(mountutils.Mounter).MountSensitive(source, dir, "", append(open, "bind"), sensitive); err != nil {
		_ = safepath.Unmount(dir) // the bind mount may have been made without its options
		return nil, err
	}
	return ready, nil
}

// mountLocalDevice returns the directory to bind-mount: the volume's own path, or the global mount
// of its device. It formats a device that has no file system.
func (v *Volumes) mountLocalDevice(pv *v1.PersistentVolume, options []string) (string, error) {
	local := pv.Spec.Local
	switch fileType, err := localType(local); {
	case err != nil:
		return "", err
	case fileType == fs.ModeDir:
		return local.Path, nil
	case fileType != fs.ModeDevice:
		return "", fmt.Errorf("%s is neither a directory nor a block device", local.Path)
	}
	globalMount := v.layout.localGlobalMount(pv.Name)
	if mounted, err := disk.MakeMountPoint(globalMount); err != nil || mounted {
		return globalMount, err
	}
	fsType := cmp.Or(ptr.Deref(local.FSType, ""), "ext4")
	formatter := mountutils.NewSafeFormatAndMount(new(mountutils.Mounter), exec.New())
	open, sensitive := secret.Split(options)
	if err := formatter.FormatAndMountSensitive(local.Path, globalMount, fsType, open, sensitive); err != nil {
		return "", fmt.Errorf("mount device %s as %s: %w", local.Path, fsType, err)
	}
	return globalMount, nil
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

// applyLocalFSGroup applies a pod's fsGroup, unless another pod is using the volume and could lose access.
func (v *Volumes) applyLocalFSGroup(ctx context.Context, pod *v1.Pod, name, source string) error {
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
	if !inUse {
		return v.applyFSGroupByPolicy(ctx, pod, source)
	}
	if groupOf(root) != *group {
		v.warn(pod, "AlreadyMountedVolume", fmt.Sprintf(
			"The requested fsGroup is %d, but the volume %s has GID %d. Another pod is using it, so it is left as it is.", *group, name, groupOf(root)))
	}
	return nil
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
		if mounted, err := safepath.IsMountPoint(v.layout.volume(other, localPlugin, name)); err != nil || mounted {
			return mounted, err
		}
	}
	return false, nil
}

// unmountLocal undoes mountLocal. It removes the pod's directory last, so that a retry after a
// crash still finds the global mount.
func (v *Volumes) unmountLocal(uid types.UID, name string) error {
	dir, globalMount := v.layout.volume(uid, localPlugin, name), v.layout.localGlobalMount(name)
	if err := disk.RemoveCovered(dir); err != nil {
		return err
	}
	// RemoveCovered may have removed the directory, which a retry needs.
	if err := safepath.Unmount(dir); err != nil {
		return err
	} else if err := os.MkdirAll(dir, disk.Private); err != nil {
		return err
	}
	inUse, err := v.usedByOthers(uid, name)
	if err != nil {
		return err
	}
	if !inUse {
		if err := disk.RemoveMountPoint(globalMount); err != nil {
			return err
		}
	}
	return disk.RemoveMountPoint(dir)
}

// mapLocal sets up a local PersistentVolume in block mode: a symlink to the device, and a bind
// mount that marks it in use.
func (v *Volumes) mapLocal(uid types.UID, pv *v1.PersistentVolume) (*mountedVolume, error) {
	device := pv.Spec.Local.Path
	if fileType, err := localType(pv.Spec.Local); err != nil {
		return nil, err
	} else if fileType != fs.ModeDevice {
		return nil, fmt.Errorf("%s is not a block device", device)
	}
	// Create the symlink first, because tear-down finds the bind mount through it.
	link := v.layout.pod(uid, devicesDir, localPlugin.dir(), pv.Name)
	if err := disk.Symlink(device, link); err != nil {
		return nil, err
	}
	bind := v.layout.localDeviceBind(uid, pv.Name)
	return &mountedVolume{Name: pv.Name, Path: link, Device: true, Mounts: []string{bind}, entries: []string{link}}, disk.BindFile(device, bind)
}

func (v *Volumes) unmapLocal(uid types.UID, name string) error {
	bind := v.layout.localDeviceBind(uid, name)
	if err := disk.UnbindDevice(bind); err != nil {
		return err
	}
	_ = unix.Rmdir(filepath.Dir(bind)) // stays while other pods have binds in it
	return os.Remove(v.layout.pod(uid, devicesDir, localPlugin.dir(), name))
}
