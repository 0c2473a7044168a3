package volumes

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"keelson/volumes/csi"
	"keelson/volumes/internal/disk"
)

const (
	groupAnnotation = "pv.beta.kubernetes.io/gid"
	// claimProtection is the finalizer that keeps a deleted claim usable by the pods that already have it.
	claimProtection = "kubernetes.io/pvc-protection"
)

// A binding is a PersistentVolumeClaim and the PersistentVolume that it is bound to.
type binding struct {
	claim *v1.PersistentVolumeClaim
	pv    *v1.PersistentVolume
	// migrated means that pv is the CSI translation of an in-tree volume.
	migrated bool
}

func referencedClaimName(_ *v1.Pod, volume *v1.Volume) string {
	return volume.PersistentVolumeClaim.ClaimName
}

func ephemeralClaimName(pod *v1.Pod, volume *v1.Volume) string { return pod.Name + "-" + volume.Name }

// setUpClaim sets up the PersistentVolume of a claim. It reads the API only the first time. If
// that fails, a volume that is still mounted is reconstructed from its record on disk.
func (v *Volumes) setUpClaim(ctx context.Context, r request) (*mountedVolume, error) {
	if r.previous != nil && r.previous.binding != nil {
		return v.setUpBinding(ctx, r, r.previous.binding.claim, r.previous.binding.pv)
	}
	path := v.layout.pod(r.pod.UID, claimsDir, r.volume.Name)
	recorded := readClaimRecord(path)
	claim, pv, err := v.boundVolume(ctx, r.pod, r.volume)
	switch {
	case err != nil && (recorded == nil || ctx.Err() != nil):
		return nil, err
	case err != nil:
		if r.previous == nil {
			v.warn(r.pod, "FailedMount", fmt.Sprintf("check volume %q, which stays mounted: %v", r.volume.Name, err))
		}
		return recorded, nil
	case recorded == nil:
		// Remove any record from before a reboot, or an interrupted set-up would later look complete.
		if err := disk.Remove(path); err != nil {
			return nil, err
		}
	}
	return v.setUpBinding(ctx, r, claim, pv)
}

func (v *Volumes) setUpBinding(ctx context.Context, r request, claim *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) (*mountedVolume, error) {
	ready, err := v.setUpPersistent(ctx, r, claim, pv)
	if err != nil {
		return nil, fmt.Errorf("PersistentVolume %s: %w", pv.Name, err)
	}
	if ready.Device {
		v.options.Event(r.pod, v1.EventTypeNormal, "SuccessfulMountVolume",
			fmt.Sprintf("MapVolume.MapPodDevice succeeded for volume %q volumeMapPath %q", pv.Name, filepath.Dir(ready.Path)))
	}
	ready.Claim, ready.binding = claim.Name, &binding{claim: claim, pv: pv}
	if k := kindOf(&pv.Spec.PersistentVolumeSource); k.expandPV != nil {
		ready.resync = k.expandPV(v, ctx, r, ready.binding)
	}
	ready.ReadOnly = r.volume.PersistentVolumeClaim != nil && r.volume.PersistentVolumeClaim.ReadOnly
	if group, err := strconv.ParseInt(pv.Annotations[groupAnnotation], 10, 64); err == nil {
		ready.Group = &group
	}
	return ready, writeClaimRecord(v.layout.pod(r.pod.UID, claimsDir, r.volume.Name), ready)
}

// setUpPersistent checks that the pod may use a PersistentVolume, and calls the set-up function of its kind.
func (v *Volumes) setUpPersistent(ctx context.Context, r request, claim *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) (*mountedVolume, error) {
	if err := checkVolumeMode(r, pv); err != nil {
		return nil, err
	}
	r.state.device.Store(r.asDevice)
	migrated, err := csi.Migrate(pv)
	if err != nil {
		return nil, err
	}
	pv = cmp.Or(migrated, pv)
	if !v.hasPV(r, pv.Name) {
		if err := v.admitPV(r, pv); err != nil {
			return nil, err
		}
	}
	k := kindOf(&pv.Spec.PersistentVolumeSource)
	if k.setUpPV == nil {
		return nil, unsupportedError(fieldOf(&pv.Spec.PersistentVolumeSource))
	}
	return k.setUpPV(v, ctx, r, binding{claim, pv, migrated != nil})
}

// hasPV reports whether the pod has the named PersistentVolume already.
func (v *Volumes) hasPV(r request, name string) bool {
	isSetUp := func(k kind) bool { return k.hasPV != nil && k.hasPV(v, r.pod.UID, name) }
	return r.previous != nil || slices.ContainsFunc(kinds(), isSetUp) || exists(v.layout.pod(r.pod.UID, claimsDir, r.volume.Name))
}

// admitPV has the checks for a volume that is new to its pod. A pod keeps one that it has, even if the node's labels or
// the release have changed since.
func (v *Volumes) admitPV(r request, pv *v1.PersistentVolume) error {
	if err := checkAffinity(pv, v.options.Node()); err != nil || v.csi == nil {
		return err
	}
	return v.csi.CheckLabels(r.pod, r.volume, pv)
}

// mountsReadOnly reports whether every volume of the pod that names this claim is read-only. They all share one mount.
func (r request) mountsReadOnly() bool {
	own := r.volume.PersistentVolumeClaim
	return own != nil && !slices.ContainsFunc(r.pod.Spec.Volumes, func(volume v1.Volume) bool {
		claim := volume.PersistentVolumeClaim
		return claim != nil && claim.ClaimName == own.ClaimName && !claim.ReadOnly
	})
}

// boundVolume reads a claim and its PersistentVolume, and checks that they are bound to each other.
func (v *Volumes) boundVolume(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (*v1.PersistentVolumeClaim, *v1.PersistentVolume, error) {
	name, _ := ClaimName(pod, volume)
	claim, err := v.options.Objects.PersistentVolumeClaim(ctx, pod.Namespace, name)
	id := pod.Namespace + "/" + name
	switch {
	case err != nil:
		return nil, nil, fmt.Errorf("read PVC %s: %w", id, err)
	case volume.PersistentVolumeClaim == nil && !metav1.IsControlledBy(claim, pod):
		return nil, nil, fmt.Errorf("PVC %s was not created for pod %s/%s (pod is not owner)", id, pod.Namespace, pod.Name)
	case claim.DeletionTimestamp != nil && !slices.Contains(claim.Finalizers, claimProtection):
		return nil, nil, fmt.Errorf("PVC %s is being deleted", id)
	case claim.Status.Phase != v1.ClaimBound || claim.Spec.VolumeName == "":
		return nil, nil, fmt.Errorf("PVC %s is not bound", id)
	}
	pv, err := v.options.Objects.PersistentVolume(ctx, claim.Spec.VolumeName)
	if err != nil {
		return nil, nil, fmt.Errorf("read PersistentVolume %s of PVC %s: %w", claim.Spec.VolumeName, id, err)
	}
	if pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID {
		return nil, nil, fmt.Errorf("PersistentVolume %s is not bound to PVC %s", pv.Name, id)
	}
	return claim, pv, nil
}

// checkVolumeMode checks that the volumeMode suits the pod's use of the volume, and that its name is safe in a path.
func checkVolumeMode(r request, pv *v1.PersistentVolume) error {
	switch block := ptr.Deref(pv.Spec.VolumeMode, "") == v1.PersistentVolumeBlock; {
	case block && r.asMount:
		return errors.New("it has volumeMode Block, but is specified in volumeMounts")
	case !block && r.asDevice:
		return errors.New("it has volumeMode Filesystem, but is specified in volumeDevices")
	}
	return checkName("name", pv.Name)
}

func checkAffinity(pv *v1.PersistentVolume, node *v1.Node) error {
	if affinity := pv.Spec.NodeAffinity; affinity != nil && affinity.Required != nil {
		selector, err := nodeaffinity.NewNodeSelector(affinity.Required)
		if err != nil {
			return fmt.Errorf("NodeAffinity check failed: %w", err)
		}
		if !selector.Match(node) {
			return fmt.Errorf("NodeAffinity check failed: no matching NodeSelectorTerms for node %s", node.Name)
		}
	}
	return nil
}

func mountOptions(pv *v1.PersistentVolume) []string {
	if text := pv.Annotations[v1.MountOptionAnnotation]; text != "" {
		return strings.Split(text, ",")
	}
	return slices.Clone(pv.Spec.MountOptions)
}

// writeClaimRecord saves a claim's mountedVolume, so that containers can restart on it when the agent has restarted
// and cannot read the claim. It does not fsync: the record is valid only while the mounts exist, which a reboot ends.
func writeClaimRecord(path string, ready *mountedVolume) error {
	data, err := json.Marshal(ready)
	if err != nil {
		return err
	}
	ready.metadata = append(ready.metadata, metadataFile{path, data})
	if err := os.MkdirAll(filepath.Dir(path), disk.Private); err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o640)
}

// readClaimRecord returns the volume that a record describes, or nil unless it is still mounted.
func readClaimRecord(path string) *mountedVolume {
	data, err := os.ReadFile(path)
	ready := &mountedVolume{reconstructed: true, metadata: []metadataFile{{path, data}}}
	if err != nil || json.Unmarshal(data, ready) != nil || len(ready.Mounts) == 0 && !ready.OnHost || !ready.isMounted() {
		return nil
	}
	return ready
}
