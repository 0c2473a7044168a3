package volumes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/safepath"
)

// mapLocal gives a pod a link to a raw device of the node.
func (v *Volumes) mapLocal(uid types.UID, pv *v1.PersistentVolume, readOnly bool) (*prepared, error) {
	device := pv.Spec.Local.Path
	if fileType, err := localType(pv.Spec.Local); err != nil {
		return nil, err
	} else if fileType != fs.ModeDevice {
		return nil, fmt.Errorf("%s is not a block device", device)
	}
	// The link comes first: it is how Release learns of the record.
	link := v.layout.pod(uid, devicesDir, string(kindLocal), pv.Name)
	if err := os.MkdirAll(filepath.Dir(link), privateDir); err != nil {
		return nil, err
	}
	if err := os.Symlink(device, link); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	ready := &prepared{name: pv.Name, path: link, device: true, readOnly: readOnly}
	record := v.layout.localDevice(uid, pv.Name)
	if mounted, err := safepath.IsMountPoint(record); err != nil || mounted {
		return ready, err
	}
	if err := touch(record); err != nil {
		return nil, err
	}
	return ready, bind(device, record)
}

// unmapLocal undoes mapLocal.
func (v *Volumes) unmapLocal(uid types.UID, name string) error {
	record := v.layout.localDevice(uid, name)
	if err := detachLoops(record); err != nil {
		return err
	}
	if err := removeMountPoint(record); err != nil {
		return err
	}
	_ = unix.Rmdir(filepath.Dir(record)) // stays while other pods have records in it
	return os.Remove(v.layout.pod(uid, devicesDir, string(kindLocal), name))
}

// detachLoops frees the loop devices over a file. A stock kubelet holds each raw device open with one.
func detachLoops(path string) error {
	path, err := filepath.EvalSymlinks(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	devices, err := list("/sys/block")
	if err != nil {
		return err
	}
	for _, device := range devices {
		backing, err := os.ReadFile(filepath.Join("/sys/block", device.Name(), "loop", "backing_file"))
		if err != nil || strings.TrimSuffix(string(backing), "\n") != path {
			continue
		}
		loop, err := os.Open(filepath.Join("/dev", device.Name()))
		if err != nil {
			return err
		}
		err = unix.IoctlSetInt(int(loop.Fd()), unix.LOOP_CLR_FD, 0)
		discard(loop)
		if err != nil && !errors.Is(err, unix.ENXIO) {
			return fmt.Errorf("detach %s: %w", loop.Name(), err)
		}
	}
	return nil
}
