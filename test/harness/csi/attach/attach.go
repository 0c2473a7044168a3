// Package attach does the work of the external-attacher sidecar, for tests: it turns a driver's
// VolumeAttachments into calls to its controller.
package attach

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
)

const (
	finalizer = "keelson.test/attacher"
	// These annotations say what to detach, when the volume or the node's driver has gone.
	volumeKey, nodeKey = "keelson.test/volume", "keelson.test/node"
	retry              = time.Second
)

// Dial connects to a driver's socket. Calls wait for the driver to be there.
func Dial(socket string) (*grpc.ClientConn, error) {
	return grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.5, MaxDelay: retry}, MinConnectTimeout: time.Minute,
		}))
}

// An Attacher serves one driver, a volume at a time.
type Attacher struct {
	Client     kubernetes.Interface
	Driver     string
	Controller csi.ControllerClient
}

// Run works until ctx ends.
func (a Attacher) Run(ctx context.Context) {
	for {
		if err := a.follow(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("the attacher will try again", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(retry):
		}
	}
}

// follow returns soon after a failure. The next watch begins with every attachment, which retries it.
func (a Attacher) follow(ctx context.Context) (failure error) {
	w, err := a.Client.StorageV1().VolumeAttachments().Watch(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	defer w.Stop()
	for event := range w.ResultChan() {
		va, ok := event.Object.(*storagev1.VolumeAttachment)
		if !ok || va.Spec.Attacher != a.Driver {
			continue
		}
		if err := a.sync(ctx, va.Name); err != nil && failure == nil {
			failure = fmt.Errorf("attachment %s: %w", va.Name, err)
			time.AfterFunc(retry, w.Stop)
		}
	}
	return failure
}

func (a Attacher) sync(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	va, err := a.Client.StorageV1().VolumeAttachments().Get(ctx, name, metav1.GetOptions{}) // the event may be old
	switch {
	case apierrors.IsNotFound(err):
		return nil
	case err != nil:
		return err
	case va.DeletionTimestamp != nil:
		return a.detach(ctx, va)
	case !va.Status.Attached && va.Spec.Source.PersistentVolumeName != nil:
		return a.attach(ctx, va)
	}
	return nil
}

func (a Attacher) attach(ctx context.Context, va *storagev1.VolumeAttachment) error {
	pv, err := a.Client.CoreV1().PersistentVolumes().Get(ctx, *va.Spec.Source.PersistentVolumeName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	node, err := a.Client.StorageV1().CSINodes().Get(ctx, va.Spec.NodeName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	i := slices.IndexFunc(node.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == a.Driver })
	if i < 0 || pv.Spec.CSI == nil {
		return fmt.Errorf("CSINode %s or volume %s lacks the driver %s", node.Name, pv.Name, a.Driver)
	}
	request := &csi.ControllerPublishVolumeRequest{
		VolumeId: pv.Spec.CSI.VolumeHandle, NodeId: node.Spec.Drivers[i].NodeID, VolumeContext: pv.Spec.CSI.VolumeAttributes,
		VolumeCapability: Capability(*pv.Spec.VolumeMode, pv.Spec.CSI.FSType),
	}
	// With the version, this fails if the attachment was deleted meanwhile.
	meta := metav1.ObjectMeta{
		ResourceVersion: va.ResourceVersion, Finalizers: []string{finalizer},
		Annotations: map[string]string{volumeKey: request.VolumeId, nodeKey: request.NodeId},
	}
	if err := patch(ctx, a.Client, va.Name, map[string]metav1.ObjectMeta{"metadata": meta}); err != nil {
		return err
	}
	reply, err := a.Controller.ControllerPublishVolume(ctx, request)
	outcome := map[string]any{"attached": true, "attachmentMetadata": reply.GetPublishContext(), "attachError": nil}
	if err != nil {
		// An API server before 1.35 drops the code.
		outcome = map[string]any{"attachError": map[string]any{"message": err.Error(), "errorCode": int32(status.Code(err))}}
	}
	return errors.Join(err, patch(ctx, a.Client, va.Name, map[string]any{"status": outcome}, "status"))
}

func (a Attacher) detach(ctx context.Context, va *storagev1.VolumeAttachment) error {
	if !slices.Contains(va.Finalizers, finalizer) {
		return nil
	}
	_, err := a.Controller.ControllerUnpublishVolume(ctx, &csi.ControllerUnpublishVolumeRequest{VolumeId: va.Annotations[volumeKey], NodeId: va.Annotations[nodeKey]})
	if err != nil && status.Code(err) != codes.NotFound {
		return err
	}
	return patch(ctx, a.Client, va.Name, json.RawMessage(`{"metadata": {"finalizers": null}}`))
}

// patch is used because the sidecar's role may not update.
func patch[T any](ctx context.Context, client kubernetes.Interface, name string, change T, subresource ...string) error {
	text, err := json.Marshal(change)
	if err != nil {
		return err
	}
	_, err = client.StorageV1().VolumeAttachments().Patch(ctx, name, types.MergePatchType, text, metav1.PatchOptions{}, subresource...)
	return err
}

// Capability describes a volume that one node writes.
func Capability(mode v1.PersistentVolumeMode, fsType string) *csi.VolumeCapability {
	c := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: fsType}},
	}
	if mode == v1.PersistentVolumeBlock {
		c.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	return c
}
