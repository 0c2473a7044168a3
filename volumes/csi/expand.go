package csi

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/podspec"
)

const noNodeExpansion = "volume.kubernetes.io/node-expansion-not-required"

// An expansion says what the node must do for the resize of a claim.
type expansion int

const (
	noExpansion expansion = iota
	// expandByStatus is requested by the claim's allocatedResourceStatuses, which the node updates as it proceeds.
	expandByStatus
	// expandByCapacity is requested by an older external-resizer, which only makes the
	// PersistentVolume larger than the claim.
	expandByCapacity
	// expandNodeOnly repeats on this node an expansion that another node has done and has recorded on the claim.
	expandNodeOnly
)

// expansionOf returns the expansion that is needed, and its target size. volumeSize is the
// capacity of the PersistentVolume, and known the size that the volume has on this node.
func expansionOf(claim *v1.PersistentVolumeClaim, volumeSize, known resource.Quantity) (expansion, resource.Quantity) {
	capacity := *claim.Status.Capacity.Storage()
	switch state := claim.Status.AllocatedResourceStatuses[v1.ResourceStorage]; {
	case state == v1.PersistentVolumeClaimNodeResizePending, state == v1.PersistentVolumeClaimNodeResizeInProgress:
		if allocated, ok := claim.Status.AllocatedResources[v1.ResourceStorage]; ok {
			return expandByStatus, allocated
		}
		return expandByStatus, volumeSize
	case state != "":
	case claim.Status.AllocatedResources == nil && capacity.Cmp(volumeSize) < 0:
		return expandByCapacity, volumeSize
	case known.Cmp(capacity) < 0 && slices.Contains(claim.Spec.AccessModes, v1.ReadWriteMany) && !metav1.HasAnnotation(claim.ObjectMeta, noNodeExpansion):
		return expandNodeOnly, capacity
	}
	return noExpansion, capacity
}

func isResizing(claim *v1.PersistentVolumeClaim) bool {
	return claim.Status.AllocatedResourceStatuses[v1.ResourceStorage] != "" ||
		slices.ContainsFunc(claim.Status.Conditions, isResizeCondition)
}

func awaitsController(claim *v1.PersistentVolumeClaim) bool {
	return hasCondition(claim, v1.PersistentVolumeClaimResizing) &&
		!hasCondition(claim, v1.PersistentVolumeClaimControllerResizeError) && !hasCondition(claim, v1.PersistentVolumeClaimNodeResizeError)
}

func isResizeCondition(condition v1.PersistentVolumeClaimCondition) bool {
	return slices.Contains([]v1.PersistentVolumeClaimConditionType{
		v1.PersistentVolumeClaimResizing, v1.PersistentVolumeClaimFileSystemResizePending,
		v1.PersistentVolumeClaimControllerResizeError, v1.PersistentVolumeClaimNodeResizeError,
	}, condition.Type)
}

// expand expands the volume if the claim asks for it. soon reports that the controller is still
// expanding, so a request will follow.
func (p *PublishedVolume) expand(ctx context.Context, atMount bool) (soon bool, err error) {
	v, r := p.volumes, p.request
	// Usually there is nothing to do. Check that without the lock, so that a slow API server does not
	// block the volume's other pods.
	if !atMount {
		claim, err := v.options.Objects.PersistentVolumeClaim(ctx, r.Claim.Namespace, r.Claim.Name)
		if err != nil {
			slog.Debug("Cannot see whether a claim is being resized", "claim", r.Claim.Namespace+"/"+r.Claim.Name, "err", err)
			return false, nil
		}
		if kind, _ := expansionOf(claim, *r.PV.Spec.Capacity.Storage(), p.size); kind == noExpansion && !hasCondition(claim, v1.PersistentVolumeClaimFileSystemResizePending) {
			return awaitsController(claim), nil
		}
	}
	// Read the claim again under the volume's lock, so that two pods do not both act on it.
	unlock, err := v.lockVolume(ctx, r.volumeID())
	if err != nil {
		return false, err
	}
	defer unlock()
	pv := r.PV
	claim, err := v.options.Objects.PersistentVolumeClaim(ctx, r.Claim.Namespace, r.Claim.Name)
	if err == nil && isResizing(claim) {
		pv, err = v.options.Objects.PersistentVolume(ctx, r.PV.Name)
	}
	if err != nil || claim.UID != r.Claim.UID {
		return false, err
	}
	kind, size := expansionOf(claim, *pv.Spec.Capacity.Storage(), p.size)
	d, err := v.awaitDriver(ctx, r.volumeID().driver, 0)
	switch {
	case err != nil:
		return false, err
	case kind == noExpansion:
		return awaitsController(claim), nil
	case p.offlineExpansionOnly, kind != expandByStatus && !d.capabilities.Has(spec.NodeServiceCapability_RPC_EXPAND_VOLUME):
		return false, nil
	case r.ReadOnly:
		p.offlineExpansionOnly = true
		p.recordEvent(claim, v1.EventTypeWarning, "FileSystemResizeFailed", fmt.Sprintf("MountVolume.NodeExpandVolume failed for volume %q requested read-only file system", r.name()))
		return false, nil
	}
	return false, p.expandTo(ctx, d, claim, kind, size)
}

func (p *PublishedVolume) expandTo(ctx context.Context, d *driver, claim *v1.PersistentVolumeClaim, kind expansion, size resource.Quantity) (err error) {
	v, r := p.volumes, p.request
	request := &spec.NodeExpandVolumeRequest{
		VolumeId: r.volumeID().handle, VolumePath: v.layout.targetPath(r.podMount()), StagingTargetPath: p.stagingPath(d),
		CapacityRange: &spec.CapacityRange{RequiredBytes: size.Value()}, VolumeCapability: r.capability(d, ""),
	}
	if request.Secrets, err = v.secrets(ctx, r.source().NodeExpandSecretRef); err != nil {
		return err
	}
	if kind == expandByStatus && claim.Status.AllocatedResourceStatuses[v1.ResourceStorage] != v1.PersistentVolumeClaimNodeResizeInProgress {
		inProgress := claim.DeepCopy()
		inProgress.Status.AllocatedResourceStatuses[v1.ResourceStorage] = v1.PersistentVolumeClaimNodeResizeInProgress
		if claim, err = v.options.Objects.UpdateClaimStatus(ctx, claim, inProgress); err != nil {
			return err
		}
	}
	err = &callError{d.name, "NodeExpandVolume", status.New(codes.Unimplemented, "the driver does not expand volumes on a node")}
	if d.capabilities.Has(spec.NodeServiceCapability_RPC_EXPAND_VOLUME) {
		err = callToCompletion(ctx, call{driver: d, migrated: r.Migrated}, spec.NodeClient.NodeExpandVolume, request)
	}
	if err != nil {
		var statusErr error
		if kind == expandByStatus && isFinal(err) {
			_, statusErr = v.options.Objects.UpdateClaimStatus(ctx, claim, failedClaim(claim, size, err, metav1.Now()))
		}
		if p.offlineExpansionOnly = codeOf(err) == codes.FailedPrecondition; p.offlineExpansionOnly {
			p.warn("VolumeResizeFailed", fmt.Sprintf("Volume %q cannot be expanded while it is in use : %v", r.name(), err))
			return statusErr
		}
		return errors.Join(err, statusErr)
	}
	if kind != expandNodeOnly {
		if _, err := v.options.Objects.UpdateClaimStatus(ctx, claim, expandedClaim(claim, size)); err != nil {
			return err
		}
	}
	p.size = size
	p.recordEvent(claim, v1.EventTypeNormal, "FileSystemResizeSuccessful", fmt.Sprintf("MountVolume.NodeExpandVolume succeeded for volume %q %s", r.name(), v.options.NodeName))
	return nil
}

// Expanded returns the claim with the status that it should have after node expansion, or nil if
// it asks for no expansion.
func Expanded(claim *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) *v1.PersistentVolumeClaim {
	if kind, size := expansionOf(claim, *pv.Spec.Capacity.Storage(), *claim.Status.Capacity.Storage()); kind != noExpansion {
		return expandedClaim(claim, size)
	}
	return nil
}

func expandedClaim(claim *v1.PersistentVolumeClaim, size resource.Quantity) *v1.PersistentVolumeClaim {
	claim = claim.DeepCopy()
	if claim.Status.Capacity == nil {
		claim.Status.Capacity = v1.ResourceList{}
	}
	claim.Status.Capacity[v1.ResourceStorage] = size
	delete(claim.Status.AllocatedResourceStatuses, v1.ResourceStorage)
	claim.Status.Conditions = slices.DeleteFunc(claim.Status.Conditions, isResizeCondition)
	return claim
}

// failedClaim returns the claim with a final error recorded. Marking the size infeasible lets the resizer
// try another, so that is also done for a repeated failure if the user now requests another size.
func failedClaim(claim *v1.PersistentVolumeClaim, size resource.Quantity, err error, now metav1.Time) *v1.PersistentVolumeClaim {
	claim = claim.DeepCopy()
	sizeChanged := hasCondition(claim, v1.PersistentVolumeClaimNodeResizeError) && !claim.Spec.Resources.Requests.Storage().Equal(size)
	if sizeChanged || slices.Contains([]codes.Code{codes.InvalidArgument, codes.OutOfRange, codes.NotFound}, codeOf(err)) {
		claim.Status.AllocatedResourceStatuses[v1.ResourceStorage] = v1.PersistentVolumeClaimNodeResizeInfeasible
	}
	failure := v1.PersistentVolumeClaimCondition{
		Type: v1.PersistentVolumeClaimNodeResizeError, Status: v1.ConditionTrue, LastTransitionTime: now, Message: "failed to expand pvc with " + err.Error(),
	}
	if i := slices.IndexFunc(claim.Status.Conditions, func(c v1.PersistentVolumeClaimCondition) bool { return c.Type == failure.Type }); i >= 0 {
		claim.Status.Conditions[i].Message = failure.Message
	} else {
		claim.Status.Conditions = append(claim.Status.Conditions, failure)
	}
	return claim
}

func hasCondition(claim *v1.PersistentVolumeClaim, kind v1.PersistentVolumeClaimConditionType) bool {
	return slices.ContainsFunc(claim.Status.Conditions, func(c v1.PersistentVolumeClaimCondition) bool { return c.Type == kind })
}

// recordEvent records an event on both the pod and its claim.
func (p *PublishedVolume) recordEvent(claim *v1.PersistentVolumeClaim, kind, reason, message string) {
	events := p.volumes.options.Events
	events.Event(podspec.Reference(p.request.Pod, ""), kind, reason, message)
	events.Event(&v1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}, kind, reason, message)
}
