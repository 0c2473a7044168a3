package csi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"keelson/internal/podspec"
	"keelson/volumes/internal/disk"
)

// A PublishedVolume is a volume that a pod's containers can use. Its exported fields never change.
type PublishedVolume struct {
	// Name is its name on disk, and Path the directory or device to give to containers.
	Name, Path string
	// NeedsFSGroup means that the caller has still to apply the pod's fsGroup.
	NeedsFSGroup bool
	// Relabel means that the runtime should give the files the pod's SELinux label.
	Relabel bool

	volumes *Volumes
	request Request
	// confirmed means that NodePublishVolume has succeeded in this run.
	confirmed      bool
	publishContext map[string]string
	// tokensDue is when the service account tokens passed to the driver can be refreshed, or zero.
	tokensDue time.Time
	// size is the largest that the volume is known to have on this node.
	size resource.Quantity
	// offlineExpansionOnly means that the driver has refused to expand it while it is in use.
	offlineExpansionOnly bool
	lastWarning          string
}

// MayBePublished reports whether a PersistentVolume may be published for a pod.
func (v *Volumes) MayBePublished(pod types.UID, name string) bool {
	return v.tracker.mayBePublished(podMount{pod, name, false}) || v.tracker.mayBePublished(podMount{pod, name, true})
}

// SetUp waits for a volume's attachment and driver, then stages, publishes and expands it.
// Whatever the outcome, the volume counts as in use until the pod's TearDown. For a pod that is
// already running on the volume it returns at once, and Resync publishes the volume again later.
func (v *Volumes) SetUp(ctx context.Context, r Request) (*PublishedVolume, error) {
	m := r.podMount()
	if err := checkDriverName(r.volumeID().driver); err != nil {
		return nil, err
	} else if m.block && (m.name == "staging" || m.name == "publish") {
		return nil, fmt.Errorf("a raw block volume cannot be named %q, which is a folder that all of them share", m.name)
	} else if m.name == "" || m.name == "." || m.name == ".." {
		return nil, fmt.Errorf("%q cannot name a folder", m.name)
	}
	p := &PublishedVolume{Name: m.name, Path: v.layout.targetPath(m), volumes: v, request: r}
	if m.block {
		p.Path = v.layout.podPath(m)
	}
	if r.Claim != nil {
		p.size = *r.Claim.Status.Capacity.Storage()
	}
	podLabel, _ := r.podLabel(v.options.FileContext) // Publish reports the error, if it matters
	state := v.tracker.addPodMount(m, r.volumeID(), r.Migrated, podLabel)
	if state.volumeID != r.volumeID() {
		return nil, fmt.Errorf("%s is taken by the volume %s", p.Path, state.uniqueName())
	}
	if !state.mayBePublished || !r.isRunning() || !disk.MayBeMounted(v.layout.targetPath(m)) {
		var err error
		if p.NeedsFSGroup, err = p.Publish(ctx); err != nil {
			return nil, err
		}
		if r.Claim != nil && (isResizing(r.Claim) || p.size.Cmp(*r.PV.Spec.Capacity.Storage()) < 0) {
			if _, err := p.expand(ctx, true); err != nil {
				return nil, fmt.Errorf("expand the volume: %w", err)
			}
		}
	}
	p.Relabel = v.options.FileContext != "" && !r.ReadOnly && !m.block && supportsRelabel(p.Path)
	return p, nil
}

// Publish stages and publishes the volume. It is idempotent, so it also restores a volume that was
// unmounted on the node. It must not overlap Resync.
func (p *PublishedVolume) Publish(ctx context.Context) (needsFSGroup bool, err error) {
	v, r := p.volumes, p.request
	if !p.confirmed {
		if p.publishContext, err = p.awaitAttachment(ctx); err != nil {
			return false, err
		}
	}
	d, err := v.awaitDriver(ctx, r.volumeID().driver, recheckInterval)
	if err != nil && ctx.Err() == nil {
		p.warnStepFailed("SetUp", err)
		d, err = v.awaitDriver(ctx, r.volumeID().driver, waitLimit)
	}
	if err != nil {
		return false, err
	}
	stored, err := v.options.Objects.CSIDriver(ctx, d.name)
	if err == nil {
		err = r.checkLifecycle(stored)
	}
	if err != nil {
		return false, err
	}
	settings := ptr.Deref(stored, storagev1.CSIDriverSpec{})
	request := &spec.NodePublishVolumeRequest{
		VolumeId: r.volumeID().handle, PublishContext: p.publishContext, StagingTargetPath: p.stagingPath(d), TargetPath: v.layout.targetPath(r.podMount()),
		Readonly: r.ReadOnly, VolumeContext: r.attributes(settings),
	}
	if request.Secrets, err = v.secrets(ctx, r.source().NodePublishSecretRef); err != nil {
		return false, err
	}
	tokens, err := p.addTokens(ctx, settings, request)
	if err != nil {
		return false, err
	}

	unlock, err := v.lockVolume(ctx, r.volumeID())
	if err != nil {
		return false, err
	}
	defer unlock()
	label, err := p.mountContext(settings)
	if err != nil {
		return false, err
	}
	if r.isReadWriteOncePod() && !v.tracker.mayBePublished(r.podMount()) && v.tracker.publishedForAnother(r.volumeID(), r.Pod.UID) {
		return false, errors.New("volume uses the ReadWriteOncePod access mode and is already in use by another pod")
	}
	request.VolumeCapability = r.capability(d, label)
	if err := p.stage(ctx, d, label); err != nil {
		return false, err
	} else if ctx.Err() != nil {
		return false, ctx.Err()
	}
	if err := p.recordAndPublish(ctx, call{d, r.Migrated, tokens}, request, label); err != nil {
		return false, err
	}
	p.confirmed = true
	return r.needsFSGroup(d, settings), nil
}

func (p *PublishedVolume) recordAndPublish(ctx context.Context, c call, request *spec.NodePublishVolumeRequest, label string) (err error) {
	v, r, m := p.volumes, p.request, p.request.podMount()
	first := !v.tracker.mayBePublished(m)
	data := p.volData(label)
	data.Lifecycle = string(r.lifecycle())
	if m.block {
		err = errors.Join(v.layout.linkDevice(m), os.MkdirAll(filepath.Dir(request.TargetPath), disk.Private))
	} else {
		err = writeVolData(v.layout.podPath(m), data)
	}
	if err != nil {
		return err
	}
	v.tracker.setPublished(m, true, label)
	err = callToCompletion(ctx, c, spec.NodeClient.NodePublishVolume, request)
	if state, ok := v.tracker.globalMount(m.globalMount(r.volumeID())); ok && codeOf(err) == codes.FailedPrecondition {
		state.staged = false // FailedPrecondition means that the volume is not staged
		v.tracker.setGlobalMount(m.globalMount(r.volumeID()), state)
	}
	switch {
	case first && isFinal(err) && v.removePodPath(ctx, m) == nil:
		v.tracker.setPublished(m, false, "")
	case err == nil && m.block:
		return disk.BindFile(request.TargetPath, v.layout.deviceBind(m))
	case err == nil:
		if _, err := os.Lstat(filepath.Join(v.layout.podPath(m), volDataFile)); err != nil {
			return writeVolData(v.layout.podPath(m), data) // it was removed during the call
		}
	}
	return err
}

func (p *PublishedVolume) volData(label string) volumeData {
	volume, node := p.request.volumeID(), p.volumes.options.NodeName
	return volumeData{Driver: volume.driver, Handle: volume.handle, Name: p.request.name(), Node: node, Attachment: volume.attachment(node), Context: label}
}

func (v *Volumes) lockVolume(ctx context.Context, volume volumeID) (unlock func(), err error) {
	return v.locks.Lock(ctx, string(volume.uniqueName()))
}

func (v *Volumes) secrets(ctx context.Context, ref *v1.SecretReference) (map[string]string, error) {
	if ref == nil {
		return nil, nil
	}
	secret, err := v.options.Objects.Secret(ctx, ref.Namespace, ref.Name)
	if err != nil {
		return nil, fmt.Errorf("read the driver's Secret %s/%s: %w", ref.Namespace, ref.Name, err)
	}
	values := map[string]string{}
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, nil
}

// addTokens adds the service account tokens that the CSIDriver asks for to a request, and returns them.
func (p *PublishedVolume) addTokens(ctx context.Context, settings storagev1.CSIDriverSpec, to *spec.NodePublishVolumeRequest) (tokens []string, err error) {
	if p.tokensDue = (time.Time{}); len(settings.TokenRequests) == 0 {
		return nil, nil
	}
	byAudience := map[string]authenticationv1.TokenRequestStatus{}
	for _, request := range settings.TokenRequests {
		var audiences []string
		if request.Audience != "" {
			audiences = []string{request.Audience}
		}
		token, refreshAt, expiresAt, err := p.volumes.options.Objects.ExpiringToken(ctx, p.request.Pod, audiences, ptr.Deref(request.ExpirationSeconds, 0))
		if err != nil {
			return nil, err
		}
		if p.tokensDue.IsZero() || refreshAt.Before(p.tokensDue) {
			p.tokensDue = refreshAt
		}
		tokens = append(tokens, token)
		byAudience[request.Audience] = authenticationv1.TokenRequestStatus{Token: token, ExpirationTimestamp: metav1.NewTime(expiresAt)}
	}
	text, err := json.Marshal(byAudience)
	// Drivers log the volume context, and keep secrets out of their logs.
	values := to.VolumeContext
	if ptr.Deref(settings.ServiceAccountTokenInSecrets, false) {
		if to.Secrets == nil {
			to.Secrets = map[string]string{}
		}
		values = to.Secrets
	}
	values[attributePrefix+"serviceAccount.tokens"] = string(text)
	return tokens, err
}

// warn records an event on the pod, unless it is the same as the last.
func (p *PublishedVolume) warn(reason, message string) {
	if p.lastWarning != message {
		p.lastWarning = message
		p.volumes.options.Events.Event(podspec.Reference(p.request.Pod, ""), v1.EventTypeWarning, reason, message)
	}
}

// warnStepFailed records stock's event for a failed step, which is worded differently for a raw block volume.
func (p *PublishedVolume) warnStepFailed(step string, err error) {
	reason, operation := "FailedMount", "MountVolume"
	if p.request.podMount().block {
		reason, operation = "FailedMapVolume", "MapVolume"
	}
	p.warn(reason, fmt.Sprintf("%s.%s failed for volume %q : %v", operation, step, p.request.name(), err))
}
