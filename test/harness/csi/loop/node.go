package loop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// NodeGetInfo names the node.
func (d *Driver) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: d.Node}, nil
}

// NodeGetCapabilities offers staging, statistics and expansion.
func (*Driver) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	reply := &csi.NodeGetCapabilitiesResponse{}
	for _, kind := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME,
		csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		csi.NodeServiceCapability_RPC_EXPAND_VOLUME,
	} {
		reply.Capabilities = append(reply.Capabilities, &csi.NodeServiceCapability{
			Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}},
		})
	}
	return reply, nil
}

// A volumeState is a volume's loop device and mounts on this node.
type volumeState struct {
	device string // "" if it is not staged
	mounts []*mountinfo.Info
}

func (u volumeState) at(path string) bool {
	return slices.ContainsFunc(u.mounts, func(m *mountinfo.Info) bool { return m.Mountpoint == path })
}

// volumeState reads from the kernel, so that the driver keeps no state across a restart.
func (d *Driver) volumeState(id string) (u volumeState, err error) {
	if _, err := d.size(id); err != nil {
		return u, err
	}
	if u.device, err = d.Store.Device(id); err != nil || u.device == "" {
		return u, err
	}
	u.mounts, err = mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return m.Source != u.device && (m.FSType != "devtmpfs" || m.Root != "/"+filepath.Base(u.device)), false
	})
	return u, err
}

// NodeStageVolume gives the volume a loop device, and mounts its file system if it has one.
func (d *Driver) NodeStageVolume(_ context.Context, r *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	if r.StagingTargetPath == "" || r.VolumeCapability == nil {
		return nil, missing("staging_target_path and volume_capability")
	}
	u, err := d.volumeState(r.VolumeId)
	if err != nil {
		return nil, err
	}
	if holder := d.Store.AttachedTo(r.VolumeId); holder != d.Node || r.PublishContext[nodeKey] != d.Node {
		return nil, outOfOrder("the volume is attached to %q, and the publish context is %v", holder, r.PublishContext)
	}
	if !exists(r.StagingTargetPath) {
		return nil, outOfOrder("the caller has not made %s", r.StagingTargetPath)
	}
	if u.device == "" {
		if u.device, err = run("losetup", "--find", "--show", d.Store.Image(r.VolumeId)); err != nil {
			return nil, err
		}
	}
	if mount := r.VolumeCapability.GetMount(); mount != nil && !u.at(r.StagingTargetPath) {
		options := strings.Join(append([]string{"defaults"}, mount.MountFlags...), ",")
		_, err = run("mount", "-t", cmp.Or(mount.FsType, "auto"), "-o", options, u.device, r.StagingTargetPath)
	}
	return &csi.NodeStageVolumeResponse{}, err
}

// NodeUnstageVolume undoes NodeStageVolume, once nothing else of the volume is mounted.
func (d *Driver) NodeUnstageVolume(ctx context.Context, r *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	if r.StagingTargetPath == "" {
		return nil, missing("staging_target_path")
	}
	u, err := d.volumeState(r.VolumeId)
	if err != nil || u.device == "" {
		return &csi.NodeUnstageVolumeResponse{}, err
	}
	if holder := d.Store.AttachedTo(r.VolumeId); holder != d.Node {
		return &csi.NodeUnstageVolumeResponse{}, nil // the device is another node's
	}
	for _, m := range u.mounts {
		if m.Mountpoint != r.StagingTargetPath {
			return nil, outOfOrder("the volume is still mounted on %s", m.Mountpoint)
		}
	}
	if u.at(r.StagingTargetPath) {
		if err := unmount(r.StagingTargetPath); err != nil {
			return nil, err
		}
	}
	if _, err := run("losetup", "--detach", u.device); err != nil {
		return nil, err
	}
	// The kernel lets go of the file when the device's last user does.
	for d.unused(r.VolumeId) != nil {
		select {
		case <-ctx.Done():
			return nil, status.Errorf(codes.Aborted, "something still holds %s open", u.device)
		case <-time.After(20 * time.Millisecond):
		}
	}
	return &csi.NodeUnstageVolumeResponse{}, nil
}

// NodePublishVolume binds the staged file system, or the device, to the target.
func (d *Driver) NodePublishVolume(_ context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	if r.TargetPath == "" || r.VolumeCapability == nil {
		return nil, missing("target_path and volume_capability")
	}
	u, err := d.volumeState(r.VolumeId)
	block := r.VolumeCapability.GetBlock() != nil
	switch {
	case err != nil || u.at(r.TargetPath):
		return &csi.NodePublishVolumeResponse{}, err
	case u.device == "" || !block && !u.at(r.StagingTargetPath):
		return nil, outOfOrder("the volume is not staged on %q", r.StagingTargetPath)
	case !exists(filepath.Dir(r.TargetPath)):
		return nil, outOfOrder("the caller has not made the parent of %s", r.TargetPath)
	}
	source := r.StagingTargetPath
	if block {
		source, err = u.device, os.WriteFile(r.TargetPath, nil, 0o600)
	} else {
		err = os.MkdirAll(r.TargetPath, 0o750)
	}
	if err != nil {
		return nil, err
	}
	if err = unix.Mount(source, r.TargetPath, "", unix.MS_BIND, ""); err == nil && r.Readonly {
		err = unix.Mount("", r.TargetPath, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
	}
	return &csi.NodePublishVolumeResponse{}, err
}

// NodeUnpublishVolume unmounts and removes the target.
func (d *Driver) NodeUnpublishVolume(_ context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	if r.TargetPath == "" {
		return nil, missing("target_path")
	}
	u, err := d.volumeState(r.VolumeId)
	if err == nil && u.at(r.TargetPath) {
		err = unmount(r.TargetPath)
	}
	if err != nil {
		return nil, err
	}
	return &csi.NodeUnpublishVolumeResponse{}, remove(r.TargetPath)
}

func unmount(path string) error {
	if err := unix.Unmount(path, 0); err != nil {
		return fmt.Errorf("unmount %s: %w", path, err)
	}
	return nil
}

// mounted returns the device of a volume that is mounted on path, and the path's file system.
func (d *Driver) mounted(id, path string) (device string, fs unix.Statfs_t, block bool, err error) {
	if path == "" {
		return "", fs, false, missing("volume_path")
	}
	u, err := d.volumeState(id)
	if err != nil {
		return "", fs, false, err
	}
	// The path of a block volume may be a link to where it is published.
	if resolved, err := filepath.EvalSymlinks(path); err != nil || !u.at(resolved) {
		return "", fs, false, status.Errorf(codes.NotFound, "the volume is not mounted on %s", path)
	}
	info, err := os.Stat(path)
	err = errors.Join(err, unix.Statfs(path, &fs))
	return u.device, fs, err == nil && !info.IsDir(), err
}

// NodeGetVolumeStats measures a file system, or gives a block volume's size.
func (d *Driver) NodeGetVolumeStats(_ context.Context, r *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	_, fs, block, err := d.mounted(r.VolumeId, r.VolumePath)
	if err != nil {
		return nil, err
	}
	if block {
		size, err := d.size(r.VolumeId)
		return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{{Unit: csi.VolumeUsage_BYTES, Total: size}}}, err
	}
	return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{
		{Unit: csi.VolumeUsage_BYTES, Total: int64(fs.Blocks) * fs.Bsize, Available: int64(fs.Bavail) * fs.Bsize, Used: int64(fs.Blocks-fs.Bfree) * fs.Bsize},
		{Unit: csi.VolumeUsage_INODES, Total: int64(fs.Files), Available: int64(fs.Ffree), Used: int64(fs.Files - fs.Ffree)},
	}}, nil
}

// NodeExpandVolume grows the device, and the file system on it. Growing ext4 needs CAP_SYS_RESOURCE; XFS does not.
func (d *Driver) NodeExpandVolume(_ context.Context, r *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	device, fs, block, err := d.mounted(r.VolumeId, r.VolumePath)
	if err != nil {
		return nil, err
	}
	switch _, err = run("losetup", "--set-capacity", device); {
	case err != nil || block:
	case fs.Type == unix.XFS_SUPER_MAGIC:
		_, err = run("xfs_growfs", "-d", r.VolumePath)
	default:
		_, err = run("resize2fs", device)
	}
	if err != nil {
		return nil, err
	}
	size, err := d.size(r.VolumeId)
	return &csi.NodeExpandVolumeResponse{CapacityBytes: size}, err
}
