package loop

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	defaultSize = 16 << 20
	// nodeKey is in the publish context, which the node agent must hand on.
	nodeKey = "node"
)

// ControllerGetCapabilities offers provisioning, attachment and expansion.
func (*Driver) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	reply := &csi.ControllerGetCapabilitiesResponse{}
	for _, kind := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME,
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
	} {
		reply.Capabilities = append(reply.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: kind}},
		})
	}
	return reply, nil
}

// CreateVolume makes a sparse file, whose ID is its name, and formats it unless it is a block volume.
// The parameter "fsType" replaces the default of ext4, and "inodes" sets how many files ext4 has room for.
func (d *Driver) CreateVolume(_ context.Context, r *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	if r.Name == "" || len(r.VolumeCapabilities) == 0 {
		return nil, missing("name and volume_capabilities")
	}
	wanted := cmp.Or(r.CapacityRange.GetRequiredBytes(), r.CapacityRange.GetLimitBytes(), defaultSize)
	reply := &csi.CreateVolumeResponse{Volume: &csi.Volume{VolumeId: r.Name, CapacityBytes: wanted}}
	if size, err := d.size(r.Name); err == nil && size != wanted {
		return nil, status.Errorf(codes.AlreadyExists, "it has %d bytes", size)
	} else if err == nil {
		return reply, nil
	}
	partial := d.Store.file(r.Name, "partial")
	if err := errors.Join(os.WriteFile(partial, nil, 0o600), os.Truncate(partial, wanted)); err != nil {
		return nil, err
	}
	if mount := r.VolumeCapabilities[0].GetMount(); mount != nil {
		command := []string{"mkfs." + cmp.Or(mount.FsType, r.Parameters["fsType"], "ext4"), "-q"}
		if inodes := r.Parameters["inodes"]; inodes != "" {
			command = append(command, "-N", inodes)
		}
		if _, err := run(append(command, partial)...); err != nil {
			return nil, err
		}
	}
	return reply, os.Rename(partial, d.Store.Image(r.Name))
}

// DeleteVolume removes a volume that is not in use.
func (d *Driver) DeleteVolume(_ context.Context, r *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	if err := d.unused(r.VolumeId); err != nil {
		return nil, err
	}
	return &csi.DeleteVolumeResponse{}, errors.Join(remove(d.Store.Image(r.VolumeId)), remove(d.Store.file(r.VolumeId, "attached")))
}

func (d *Driver) unused(id string) error {
	device, err := d.Store.Device(id)
	if device != "" {
		return outOfOrder("the volume is still staged, on %s", device)
	}
	return err
}

// ValidateVolumeCapabilities confirms any for a volume that exists.
func (d *Driver) ValidateVolumeCapabilities(_ context.Context, r *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if len(r.VolumeCapabilities) == 0 {
		return nil, missing("volume_capabilities")
	}
	_, err := d.size(r.VolumeId)
	return &csi.ValidateVolumeCapabilitiesResponse{Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{VolumeCapabilities: r.VolumeCapabilities}}, err
}

// ControllerPublishVolume lets one node stage the volume.
func (d *Driver) ControllerPublishVolume(_ context.Context, r *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error) {
	if r.NodeId == "" || r.VolumeCapability == nil {
		return nil, missing("node_id and volume_capability")
	}
	if _, err := d.size(r.VolumeId); err != nil {
		return nil, err
	}
	if !exists(d.Store.file(r.NodeId, "host")) {
		return nil, status.Errorf(codes.NotFound, "no node has the ID %q", r.NodeId)
	}
	reply := &csi.ControllerPublishVolumeResponse{PublishContext: map[string]string{nodeKey: r.NodeId}}
	switch holder := d.Store.AttachedTo(r.VolumeId); holder {
	case r.NodeId:
		return reply, nil
	case "":
		return reply, os.Symlink(r.NodeId, d.Store.file(r.VolumeId, "attached"))
	default:
		return nil, outOfOrder("the volume is attached to %s", holder)
	}
}

// ControllerUnpublishVolume refuses to detach a volume that is in use.
func (d *Driver) ControllerUnpublishVolume(_ context.Context, r *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error) {
	reply := &csi.ControllerUnpublishVolumeResponse{}
	if r.NodeId != "" && d.Store.AttachedTo(r.VolumeId) != r.NodeId {
		return reply, nil
	}
	if err := d.unused(r.VolumeId); err != nil {
		return nil, err
	}
	return reply, remove(d.Store.file(r.VolumeId, "attached"))
}

// ControllerExpandVolume grows the file. The device and the file system are the node's to grow.
func (d *Driver) ControllerExpandVolume(_ context.Context, r *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	if r.CapacityRange == nil {
		return nil, missing("capacity_range")
	}
	size, err := d.size(r.VolumeId)
	if err != nil {
		return nil, err
	}
	size = max(size, r.CapacityRange.RequiredBytes)
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: size, NodeExpansionRequired: true}, os.Truncate(d.Store.Image(r.VolumeId), size)
}
