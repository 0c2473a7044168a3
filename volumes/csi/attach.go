package csi

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"keelson/internal/steps"
)

// lookAgain is how often a wait looks for the reason that it takes so long.
const lookAgain = 5 * time.Second

// awaitAttachment returns what the driver's controller passed on when it attached the
// volume. The Node says by then that the volume is in use, so it will not be detached.
func (p *Publication) awaitAttachment(ctx context.Context) (publishContext map[string]string, err error) {
	v, volume := p.volumes, p.request.id()
	name := volume.attachment(v.options.NodeName)
	steps.Report(ctx, "waiting for the volume to be attached (VolumeAttachment %s)", name)
	for {
		// A driver's CSIDriver may be created after its first pod.
		settings, err := v.options.Objects.CSIDriver(ctx, volume.driver)
		if err != nil {
			return nil, err
		}
		required := p.request.PV != nil && (settings == nil || ptr.Deref(settings.AttachRequired, true))
		if v.ledger.setAttachable(volume, required); !required {
			return nil, nil
		}

		waiting, cancel := context.WithTimeout(ctx, lookAgain)
		listed := v.options.Node.Await(waiting, func(stored *v1.Node) bool { return holds(stored, volume.uniqueName()) }) == nil
		attachment, err := v.options.Objects.VolumeAttachment(ctx, name)
		if err = checkAttached(attachment, err); err == nil && listed {
			cancel()
			return attachment.Status.AttachmentMetadata, nil
		} else if err == nil {
			err = errors.New("it is attached, but the Node's status does not yet list it as attached and in use")
		}
		steps.Report(ctx, "waiting for the volume to be attached (VolumeAttachment %s): %v", name, err)
		if attachment != nil && attachment.Status.AttachError != nil {
			p.warn("FailedMount", fmt.Sprintf("MountVolume.WaitForAttach failed for volume %q : %v", p.request.name(), err))
		}
		// If the Node is behind the VolumeAttachment, its next change is the one to wait for.
		if listed {
			_ = v.options.Node.Await(waiting, func(stored *v1.Node) bool { return !holds(stored, volume.uniqueName()) })
		}
		cancel()
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
}

func holds(node *v1.Node, name v1.UniqueVolumeName) bool {
	return slices.Contains(node.Status.VolumesInUse, name) &&
		slices.ContainsFunc(node.Status.VolumesAttached, func(attached v1.AttachedVolume) bool { return attached.Name == name })
}

// checkAttached explains the outcome of reading a VolumeAttachment, unless it is attached.
func checkAttached(attachment *storagev1.VolumeAttachment, err error) error {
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
		return errors.New(attachment.Status.AttachError.Message)
	default:
		return errors.New("the driver's controller has not answered")
	}
}
