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
	// Name is its name on disk, and Path the folder or device to give to containers.
	Name, Path string
	// NeedsFSGroup means that the caller has still to apply the pod's fsGroup.
	NeedsFSGroup bool
	// Relabel means that the runtime should give the files the pod's SELinux label.
	Relabel bool

	volumes *Volumes
	request Request
	// confirmed means that the driver has published it in this run.
	confirmed      bool
	publishContext map[string]string
	// tokensDue is when the driver's tokens can be replaced, or zero.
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

// Publish waits for a volume's driver and attachment, and has it staged and published.
// Whatever the outcome, the volume is held until the pod's Release. A pod that is
// already running on the volume gets it at once, and Tend later checks with the driver.
func (v *Volumes) Publish(ctx context.Context, r Request) (*PublishedVolume, error) {
	u := r.podMount()
	if err := checkDriverName(r.volumeID().driver); err != nil {
		return nil, err
	} else if u.block && (u.name == "staging" || u.name == "publish") {
		return nil, fmt.Errorf("a raw block volume cannot be named %q, which is a folder that all of them share", u.name)
	} else if u.name == "" || u.name == "." || u.name == ".." {
		return nil, fmt.Errorf("%q cannot name a folder", u.name)
	}
	p := &PublishedVolume{Name: u.name, Path: v.layout.targetPath(u), volumes: v, request: r}
	if u.block {
		p.Path = v.layout.podPath(u)
	}
	if r.Claim != nil {
		p.size = *r.Claim.Status.Capacity.Storage()
	}
	state := v.tracker.addPodMount(u, r.volumeID(), r.Migrated)
	if state.volumeID != r.volumeID() {
		return nil, fmt.Errorf("%s is taken by the volume %s", p.Path, state.uniqueName())
	}
	if !state.mayBePublished || !r.isRunning() || !mayBeMounted(v.layout.targetPath(u)) {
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
	p.Relabel = v.options.FileContext != "" && !r.ReadOnly && !u.block && supportsRelabel(p.Path)
	return p, nil
}

// publish makes the calls that put the volume in place. All of them may be repeated.
func (p *PublishedVolume) Publish(ctx context.Context) (needsGroup bool, err error) {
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
	label, err := r.seLinuxLabel(settings, v.options.FileContext)
	if err != nil {
		return false, err
	}
	request := &spec.NodePublishVolumeRequest{
		VolumeId: r.volumeID().handle, PublishContext: p.publishContext, StagingTargetPath: p.stagingPath(d), TargetPath: v.layout.targetPath(r.podMount()),
		VolumeCapability: r.capability(d, label), Readonly: r.ReadOnly, VolumeContext: r.attributes(settings),
	}
	if request.Secrets, err = v.secrets(ctx, r.source().NodePublishSecretRef); err != nil {
		return false, err
	}
	tokens, err := p.addTokens(ctx, settings.TokenRequests, request.VolumeContext)
	if err != nil {
		return false, err
	}

	done, err := v.lockVolume(ctx, r.volumeID())
	if err != nil {
		return false, err
	}
	defer done()
	if r.isReadWriteOncePod() && !v.tracker.mayBePublished(r.podMount()) && v.tracker.publishedForAnother(r.volumeID(), r.Pod.UID) {
		err := errors.New("volume uses the ReadWriteOncePod access mode and is already in use by another pod")
		if state, ok := v.tracker.globalMount(r.podMount().globalMount(r.volumeID())); ok && state.context != label {
			err = fmt.Errorf("conflicting SELinux labels of volume %s: %q and %q: %w", r.name(), state.context, label, err)
		}
		return false, err
	}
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
	v, r, u := p.volumes, p.request, p.request.podMount()
	first := !v.tracker.mayBePublished(u)
	if u.block {
		err = errors.Join(v.layout.linkDevice(u), os.MkdirAll(filepath.Dir(request.TargetPath), disk.Private))
	} else {
		data := p.volData(label)
		data.Lifecycle = string(r.lifecycle())
		err = writeVolData(v.layout.podPath(u), data)
	}
	if err != nil {
		return err
	}
	v.tracker.setPodMount(u, podMountState{r.volumeID(), true, r.Migrated})
	err = callToCompletion(ctx, c, spec.NodeClient.NodePublishVolume, request)
	if state, ok := v.tracker.globalMount(u.globalMount(r.volumeID())); ok && codeOf(err) == codes.FailedPrecondition {
		state.staged = false // this is how a driver says that the volume is not staged
		v.tracker.setGlobalMount(u.globalMount(r.volumeID()), state)
	}
	switch {
	case first && isFinal(err) && v.removePodPath(ctx, u) == nil:
		v.tracker.setPodMount(u, podMountState{r.volumeID(), false, r.Migrated})
	case err == nil && u.block:
		return disk.BindFile(request.TargetPath, v.layout.deviceBind(u))
	}
	return err
}

func (p *PublishedVolume) volData(label string) volumeData {
	volume, node := p.request.volumeID(), p.volumes.options.NodeName
	return volumeData{Driver: volume.driver, Handle: volume.handle, Name: p.request.name(), Node: node, Attachment: volume.attachment(node), Context: label}
}

func (v *Volumes) lockVolume(ctx context.Context, volume volumeID) (done func(), err error) {
	return v.locks.Take(ctx, string(volume.uniqueName()))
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

// addTokens puts among the attributes the tokens of the pod that the driver asks for, and returns them.
func (p *PublishedVolume) addTokens(ctx context.Context, requests []storagev1.TokenRequest, attributes map[string]string) (tokens []string, err error) {
	if p.tokensDue = (time.Time{}); len(requests) == 0 {
		return nil, nil
	}
	byAudience := map[string]authenticationv1.TokenRequestStatus{}
	for _, request := range requests {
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
	attributes[attributePrefix+"serviceAccount.tokens"] = string(text)
	return tokens, err
}

// warn records an event on the pod, unless it is the same as the last.
func (p *PublishedVolume) warn(reason, message string) {
	if p.lastWarning != message {
		p.lastWarning = message
		p.volumes.options.Events.Event(podspec.Reference(p.request.Pod, ""), v1.EventTypeWarning, reason, message)
	}
}

// warnStepFailed tells of a step that has failed so far, in the words that stock has for the volume's mode.
func (p *PublishedVolume) warnStepFailed(step string, err error) {
	reason, operation := "FailedMount", "MountVolume"
	if p.request.podMount().block {
		reason, operation = "FailedMapVolume", "MapVolume"
	}
	p.warn(reason, fmt.Sprintf("%s.%s failed for volume %q : %v", operation, step, p.request.name(), err))
}
