package csi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"keelson/internal/secret"
	"keelson/internal/steps"
)

const (
	// recheckInterval is how long a wait lasts before it looks for the cause of the delay.
	recheckInterval = 5 * time.Second
	// waitLimit bounds a wait for an attachment or a driver. It is shorter than the caller's timeout,
	// so that the caller gets the cause.
	waitLimit = 100 * time.Second
)

// awaitAttachment waits until the volume is attached, and returns the VolumeAttachment's publish
// context. By then the Node's volumesInUse lists the volume, so it will not be detached.
//
// The error is ErrAttachLimit only if the node has no room for the volume at the end of the wait, because a detachment
// that is in progress may still make some.
func (p *PublishedVolume) awaitAttachment(ctx context.Context) (publishContext map[string]string, err error) {
	v, volume := p.volumes, p.request.volumeID()
	name, began := volume.attachment(v.options.NodeName), time.Now()
	cause := errors.New("the Node's status does not list it")
	steps.Report(ctx, "waiting for the volume to be attached (VolumeAttachment %s)", name)
	var noRoom error
	for round := 1; ctx.Err() == nil && time.Since(began) < waitLimit; round++ {
		if required, err := p.needsAttachment(ctx); !required {
			return nil, err
		}
		// Until the Node lists the volume, reading the VolumeAttachment can only explain the delay, so do
		// it only in rounds 1, 2, 4, 8...
		listed := v.awaitNodeStatus(ctx, volume, true)
		if !listed && bits.OnesCount(uint(round)) != 1 {
			continue
		}
		// Once the volume is staged it stays in use, so an attachment that the controller no longer wants would stay too.
		if required, err := p.needsAttachment(ctx); !required {
			return nil, err
		}
		attachment, err := v.options.Objects.VolumeAttachment(ctx, name)
		if cause = checkAttached(attachment, p.request.PV, err); cause == nil && listed {
			return attachment.Status.AttachmentMetadata, nil
		} else if cause == nil {
			cause = errors.New("it is attached, but the Node's status does not yet list it as attached and in use")
		}
		steps.Report(ctx, "waiting for the volume to be attached (VolumeAttachment %s): %v", name, cause)
		if attachment != nil && attachment.Status.AttachError != nil {
			p.warnStepFailed("WaitForAttach", cause)
			if noRoom == nil {
				noRoom = v.checkAttachLimit(ctx, volume.driver, attachment)
			}
		}
		// The Node's status is older than the VolumeAttachment. Wait for it to change, or this loop would spin.
		if listed {
			v.awaitNodeStatus(ctx, volume, false)
		}
	}
	if noRoom != nil && ctx.Err() == nil {
		attachment, err := v.options.Objects.VolumeAttachment(ctx, name)
		if err == nil && v.checkAttachLimit(ctx, volume.driver, attachment) != nil {
			return nil, fmt.Errorf("%w: %w", noRoom, checkAttached(attachment, p.request.PV, nil))
		}
	}
	return nil, cmp.Or(ctx.Err(), fmt.Errorf("still waiting for the volume to be attached (VolumeAttachment %s): %w", name, cause))
}

// needsAttachment reports whether the controller attaches the volume, and records that for volumesInUse. The answer may
// change while a pod waits: a CSIDriver may be created after its first pod, or be replaced.
func (p *PublishedVolume) needsAttachment(ctx context.Context) (bool, error) {
	volume := p.request.volumeID()
	settings, err := p.volumes.options.Objects.CSIDriver(ctx, volume.driver)
	if err != nil {
		return false, err
	}
	required := p.request.PV != nil && (settings == nil || ptr.Deref(settings.AttachRequired, true))
	p.volumes.tracker.setAttachable(volume, required)
	return required, nil
}

// awaitNodeStatus waits up to recheckInterval until the Node lists the volume as attached and in use, or
// with listed false until it does not. It returns false on a timeout.
func (v *Volumes) awaitNodeStatus(ctx context.Context, volume volumeID, listed bool) bool {
	ctx, cancel := context.WithTimeout(ctx, recheckInterval)
	defer cancel()
	name := volume.uniqueName()
	return v.options.Node.Await(ctx, func(node *v1.Node) bool {
		attached := slices.ContainsFunc(node.Status.VolumesAttached, func(a v1.AttachedVolume) bool { return a.Name == name })
		return listed == (attached && slices.Contains(node.Status.VolumesInUse, name))
	}) == nil
}

// checkAttached returns nil if the volume is attached, and otherwise the reason. err is the error
// from reading the VolumeAttachment.
func checkAttached(attachment *storagev1.VolumeAttachment, pv *v1.PersistentVolume, err error) error {
	switch {
	case apierrors.IsNotFound(err), apierrors.IsForbidden(err): // a node may not ask about one that does not exist
		return errors.New("the attach controller has not asked for it; another node may still have the volume")
	case err != nil:
		return err
	case attachment.DeletionTimestamp != nil:
		return errors.New("it is still being detached")
	case attachment.Status.Attached:
		return nil
	case attachment.Status.AttachError != nil:
		return errors.New(secret.Redact(attachment.Status.AttachError.Message, secret.InOptions(pv.Spec.MountOptions)))
	default:
		return errors.New("the driver's controller has not answered")
	}
}
