package volumes

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/volumes/internal/disk"
)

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
	return &mountedVolume{name: pv.Name, path: link, device: true, mounts: []string{bind}, entries: []string{link}}, disk.BindFile(device, bind)
}

func (v *Volumes) unmapLocal(uid types.UID, name string) error {
	bind := v.layout.localDeviceBind(uid, name)
	if err := disk.UnbindDevice(bind); err != nil {
		return err
	}
	_ = unix.Rmdir(filepath.Dir(bind)) // stays while other pods have binds in it
	return os.Remove(v.layout.pod(uid, devicesDir, localPlugin.dir(), name))
}
