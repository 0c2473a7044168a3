package rig

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/csi/attach"
	"keelson/test/harness/csi/loop"
)

// A Volume is a claim and what it is bound to.
type Volume struct {
	Namespace, Claim string
	Mode             v1.PersistentVolumeMode // the default is Filesystem
	FSType           string                  // the default is ext4
	MiB              int64                   // the default is 16; XFS needs 300
	Parameters       map[string]string
}

// ID is the volume's handle, and the name of its PersistentVolume.
func (v Volume) ID() string { return v.Namespace + "-" + v.Claim }

// UniqueName is the volume's name in a Node's status.
func (v Volume) UniqueName() v1.UniqueVolumeName {
	return v1.UniqueVolumeName("kubernetes.io/csi/" + loop.Name + "^" + v.ID())
}

// Source is the volume in a pod's spec, under its claim's name.
func (v Volume) Source() v1.Volume {
	return v1.Volume{Name: v.Claim, VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: v.Claim}}}
}

// Provision makes a claim and its volume, and waits until they are bound.
func (r *Rig) Provision(ctx context.Context, v Volume) error {
	mode, bytes, api := cmp.Or(v.Mode, v1.PersistentVolumeFilesystem), cmp.Or(v.MiB, 16)<<20, r.cluster.Client.CoreV1()
	source := &v1.CSIPersistentVolumeSource{Driver: loop.Name, VolumeHandle: v.ID()}
	if mode == v1.PersistentVolumeFilesystem {
		source.FSType = cmp.Or(v.FSType, "ext4")
	}
	size := v1.ResourceList{v1.ResourceStorage: *resource.NewQuantity(bytes, resource.BinarySI)}
	access := []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce}
	claim, err := api.PersistentVolumeClaims(v.Namespace).Create(ctx, &v1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: v.Claim},
		Spec: v1.PersistentVolumeClaimSpec{
			StorageClassName: new(Class), AccessModes: access, VolumeMode: &mode, Resources: v1.VolumeResourceRequirements{Requests: size},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	if _, err := r.controller.CreateVolume(ctx, &csi.CreateVolumeRequest{
		Name: v.ID(), CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}, Parameters: v.Parameters,
		VolumeCapabilities: []*csi.VolumeCapability{attach.Capability(mode, source.FSType)},
	}); err != nil {
		return fmt.Errorf("create volume %s: %w", v.ID(), err)
	}
	if _, err := api.PersistentVolumes().Create(ctx, &v1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: v.ID()},
		Spec: v1.PersistentVolumeSpec{
			StorageClassName: Class, AccessModes: access, VolumeMode: &mode, Capacity: size,
			ClaimRef:               &v1.ObjectReference{Kind: "PersistentVolumeClaim", APIVersion: "v1", Namespace: v.Namespace, Name: v.Claim, UID: claim.UID},
			PersistentVolumeSource: v1.PersistentVolumeSource{CSI: source},
		},
	}, metav1.CreateOptions{}); err != nil {
		return err
	}
	return await(ctx, "claim "+v.Claim+" to be bound", func(ctx context.Context) bool {
		claim, err := api.PersistentVolumeClaims(v.Namespace).Get(ctx, v.Claim, metav1.GetOptions{})
		return err == nil && claim.Status.Phase == v1.ClaimBound
	})
}

// Expand asks for a larger volume, and does the resizer's part. The node's part remains.
func (r *Rig) Expand(ctx context.Context, v Volume, mib int64) error {
	api := r.cluster.Client.CoreV1()
	patchClaim := func(format string, subresource ...string) error {
		_, err := api.PersistentVolumeClaims(v.Namespace).Patch(ctx, v.Claim, types.MergePatchType, fmt.Appendf(nil, format, mib), metav1.PatchOptions{}, subresource...)
		return err
	}
	if err := errors.Join(
		patchClaim(`{"spec": {"resources": {"requests": {"storage": "%dMi"}}}}`),
		patchClaim(`{"status": {"allocatedResources": {"storage": "%dMi"}, "allocatedResourceStatuses": {"storage": "ControllerResizeInProgress"}}}`, "status"),
	); err != nil {
		return err
	}
	if _, err := r.controller.ControllerExpandVolume(ctx, &csi.ControllerExpandVolumeRequest{VolumeId: v.ID(), CapacityRange: &csi.CapacityRange{RequiredBytes: mib << 20}}); err != nil {
		return fmt.Errorf("expand volume %s: %w", v.ID(), err)
	}
	capacity := fmt.Appendf(nil, `{"spec": {"capacity": {"storage": "%dMi"}}}`, mib)
	if _, err := api.PersistentVolumes().Patch(ctx, v.ID(), types.MergePatchType, capacity, metav1.PatchOptions{}); err != nil {
		return err
	}
	return patchClaim(`{"status": {"allocatedResources": {"storage": "%dMi"}, "allocatedResourceStatuses": {"storage": "NodeResizePending"},
		"conditions": [{"type": "FileSystemResizePending", "status": "True"}]}}`, "status")
}

// AwaitDetached waits until the controller has taken a volume from its node, which the agent must first give up.
func (r *Rig) AwaitDetached(ctx context.Context, v Volume) error {
	return await(ctx, "volume "+v.ID()+" to be detached", func(context.Context) bool { return r.Store.AttachedTo(v.ID()) == "" })
}
