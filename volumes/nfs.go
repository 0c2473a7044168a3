package volumes

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"strings"

	v1 "k8s.io/api/core/v1"
	mountutils "k8s.io/mount-utils"

	"keelson/internal/safepath"
	"keelson/internal/secret"
	"keelson/internal/steps"
	"keelson/volumes/internal/disk"
)

// mountNFS mounts an export with the node's mount.nfs. Its owners are the server's affair, so fsGroup is not applied.
func (v *Volumes) mountNFS(ctx context.Context, r request, name string, source *v1.NFSVolumeSource, readOnly bool, options []string) (*mountedVolume, error) {
	r.state.setPlugin("kubernetes.io/nfs", false)
	dir := v.layout.volume(r.pod.UID, kindNFS, name)
	ready := &mountedVolume{name: name, path: dir, readOnly: readOnly, measure: measureMount(dir), mounts: []string{dir}}
	if mounted, err := safepath.IsMountPoint(dir); err != nil || mounted {
		return ready, err
	}
	export, err := exportOf(source)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, disk.Private); err != nil {
		return nil, err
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

// exportOf spells a source for the mount program, which would take a leading dash for an option.
func exportOf(source *v1.NFSVolumeSource) (string, error) {
	if source.Server == "" || strings.HasPrefix(source.Server, "-") {
		return "", fmt.Errorf("nfs.server %q is not a host", source.Server)
	}
	if address, err := netip.ParseAddr(source.Server); err == nil && address.Is6() {
		return "[" + source.Server + "]:" + source.Path, nil
	}
	return source.Server + ":" + source.Path, nil
}
