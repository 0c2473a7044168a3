package volumes

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"
)

var propagations = map[v1.MountPropagationMode]rt.MountPropagation{
	v1.MountPropagationNone:            rt.MountPropagation_PROPAGATION_PRIVATE,
	v1.MountPropagationHostToContainer: rt.MountPropagation_PROPAGATION_HOST_TO_CONTAINER,
	v1.MountPropagationBidirectional:   rt.MountPropagation_PROPAGATION_BIDIRECTIONAL,
}

// Mounts returns a container's CRI mounts and devices. Sync must have set the volumes up. Mounts repairs
// them and binds each subPath again, so call it before each container instance starts. env supplies the
// variables of subPathExpr. The caller sets recursive read-only, which depends on the runtime.
func (v *Volumes) Mounts(ctx context.Context, pod *v1.Pod, c *v1.Container, env map[string]string) ([]*rt.Mount, []*rt.Device, error) {
	if err := v.reconcileFor(ctx, pod, c); err != nil {
		return nil, nil, err
	}
	var mounts []*rt.Mount
	copies := map[string][]subPathMount{}
	for i, mount := range c.VolumeMounts {
		s, ready := v.find(pod.UID, mount.Name)
		if ready == nil || ready.Device {
			return nil, nil, fmt.Errorf("cannot find volume %q to mount into container %q", mount.Name, c.Name)
		}
		propagation, known := propagations[ptr.Deref(mount.MountPropagation, v1.MountPropagationNone)]
		if !known {
			return nil, nil, fmt.Errorf("volumeMount %q of container %q: unknown mountPropagation %q", mount.Name, c.Name, *mount.MountPropagation)
		}
		hostPath := ready.Path
		subPath, err := subPathOf(&mount, env)
		if err == nil && subPath != "" && ready.image == nil {
			hostPath, err = v.layout.subPath(pod.UID, ready.Name, c.Name, i)
			if ready.contents != nil && filepath.Clean(subPath) != "." {
				copies[mount.Name] = append(copies[mount.Name], subPathMount{subPath, hostPath})
			} else if err == nil {
				err = s.run(ctx, func() error { return bindSubPath(ready, subPath, hostPath) })
			}
		}
		if err != nil {
			return nil, nil, subPathError(mount.Name, c, err)
		}
		mounts = append(mounts, &rt.Mount{
			ContainerPath:  "/" + strings.TrimPrefix(mount.MountPath, "/"),
			HostPath:       hostPath,
			Readonly:       mount.ReadOnly || ready.ReadOnly,
			SelinuxRelabel: ready.Relabel,
			Propagation:    propagation,
		})
		if ready.image != nil {
			mounts[i].ImageSubPath = subPath
			if mounts[i].Image, err = v.options.FindImage(ctx, pod, ready.image); err != nil {
				return nil, nil, fmt.Errorf("image of volume %q: %w", mount.Name, err)
			}
		}
	}
	for name, subPaths := range copies {
		s, ready := v.find(pod.UID, name)
		err := s.run(ctx, func() error {
			defer s.acquireDisk()()
			return v.bindCopies(s.podCtx, pod, ready.contents, subPaths)
		})
		if err != nil {
			return nil, nil, subPathError(name, c, err)
		}
	}
	devices, err := v.devices(pod, c)
	return mounts, devices, err
}

func subPathError(volume string, c *v1.Container, err error) error {
	return fmt.Errorf("failed to prepare subPath for volumeMount %q of container %q: %w", volume, c.Name, err)
}

// reconcileFor refreshes the projections that a container uses, and sets up again those of its volumes that are missing.
func (v *Volumes) reconcileFor(ctx context.Context, pod *v1.Pod, c *v1.Container) error {
	names := sets.New[string]()
	addUsedVolumes(c, names, names)
	for name := range names {
		if s, ready := v.find(pod.UID, name); ready != nil && (ready.contents != nil || !ready.isPresent()) {
			if err := v.reconcile(ctx, s); err != nil {
				return &Error{Volume: name, Device: ready.Device, Err: err}
			}
		}
	}
	return nil
}

func (v *Volumes) devices(pod *v1.Pod, c *v1.Container) ([]*rt.Device, error) {
	var devices []*rt.Device
	for _, device := range c.VolumeDevices {
		_, ready := v.find(pod.UID, device.Name)
		if ready == nil || !ready.Device {
			return nil, fmt.Errorf("cannot find block volume %q to pass into container %q", device.Name, c.Name)
		}
		if !filepath.IsAbs(device.DevicePath) {
			return nil, fmt.Errorf("devicePath %q of container %q must be an absolute path", device.DevicePath, c.Name)
		}
		permissions := "mrw"
		if ready.ReadOnly {
			permissions = "r"
		}
		devices = append(devices, &rt.Device{ContainerPath: device.DevicePath, HostPath: ready.Path, Permissions: permissions})
	}
	return devices, nil
}
