package volumes

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	mountutils "k8s.io/mount-utils"

	"keelson/internal/secret"
	"keelson/internal/steps"
	"keelson/volumes/internal/disk"
)

func (v *Volumes) setUpNFS(ctx context.Context, r request) (*mountedVolume, error) {
	return v.mountNFS(ctx, r, r.volume.Name, r.volume.NFS, r.volume.NFS.ReadOnly, nil)
}

func (v *Volumes) setUpNFSPV(ctx context.Context, r request, b binding) (*mountedVolume, error) {
	if r.asDevice {
		return nil, errors.New("nfs volumes do not support block mode")
	}
	return v.mountNFS(ctx, r, b.pv.Name, b.pv.Spec.NFS, r.mountsReadOnly(), mountOptions(b.pv))
}

func (v *Volumes) hasNFSPV(pod types.UID, name string) bool {
	return isMountPoint(v.layout.volume(pod, nfsPlugin, name))
}

func (v *Volumes) tearDownNFS(ctx context.Context, d volumeDir) error {
	steps.Report(ctx, "unmounting NFS volume %s", d.name)
	return disk.RemoveMountPoint(v.layout.path(d))
}

// mountNFS mounts an export with the node's mount.nfs. The server controls file ownership, so fsGroup is not applied.
func (v *Volumes) mountNFS(ctx context.Context, r request, name string, source *v1.NFSVolumeSource, readOnly bool, options []string) (*mountedVolume, error) {
	r.state.setPlugin(nfsPlugin, false)
	dir := v.layout.volume(r.pod.UID, nfsPlugin, name)
	ready := &mountedVolume{Name: name, Path: dir, ReadOnly: readOnly, measure: measureMount(dir), Mounts: []string{dir}}
	export, err := exportOf(source)
	if err != nil {
		return nil, err
	}
	if mounted, err := disk.MakeMountPoint(dir); err != nil || mounted {
		return ready, err
	}
	if readOnly {
		options = append(options, "ro")
	}
	steps.Report(ctx, "waiting for the NFS server of %q", export)
	open, sensitive := secret.Split(options)
	if err := new(mountutils.Mounter).MountSensitiveWithoutSystemd(export, dir, "nfs", open, sensitive); err != nil {
		return nil, fmt.Errorf("mount %q with the node's mount.nfs: %w", export, err)
	}
	return ready, nil
}

// exportOf returns server:path for mount(8). It rejects a leading dash, which would be parsed as an option.
func exportOf(source *v1.NFSVolumeSource) (string, error) {
	if source.Server == "" || strings.HasPrefix(source.Server, "-") {
		return "", fmt.Errorf("nfs.server %q is not a host", source.Server)
	}
	if address, err := netip.ParseAddr(source.Server); err == nil && address.Is6() {
		return "[" + source.Server + "]:" + source.Path, nil
	}
	return source.Server + ":" + source.Path, nil
}
