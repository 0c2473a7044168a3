package volumes

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
)

const (
	groupAnnotation = "pv.beta.kubernetes.io/gid"
	// claimProtection keeps a deleted claim usable by the pods that already have it.
	claimProtection = "kubernetes.io/pvc-protection"
)

func (v *Volumes) setUpClaim(ctx context.Context, r request) (*prepared, error) {
	pv, err := v.boundVolume(ctx, r.pod, r.volume)
	if err != nil {
		return nil, err
	}
	ready, err := v.setUpPersistent(ctx, r, pv)
	if err != nil {
		return nil, fmt.Errorf("PersistentVolume %s: %w", pv.Name, err)
	}
	if group, err := strconv.ParseInt(pv.Annotations[groupAnnotation], 10, 64); err == nil {
		ready.group = &group
	}
	return ready, nil
}

// setUpPersistent does the work for one kind of PersistentVolume.
func (v *Volumes) setUpPersistent(ctx context.Context, r request, pv *v1.PersistentVolume) (*prepared, error) {
	if err := checkUsable(r, pv); err != nil {
		return nil, err
	}
	// A pod keeps a volume that it has, even if the node's labels have changed since.
	if err := checkAffinity(pv, v.node()); err != nil && !v.hasLocal(r.pod.UID, pv.Name) {
		return nil, err
	}
	done, err := v.shared.take(ctx, pv.Name)
	if err != nil {
		return nil, err
	}
	defer done()
	readOnly := r.volume.PersistentVolumeClaim != nil && r.volume.PersistentVolumeClaim.ReadOnly
	switch source := &pv.Spec.PersistentVolumeSource; {
	case source.Local != nil && r.asDevice:
		return v.mapLocal(r.pod.UID, pv, readOnly)
	case source.Local != nil:
		return v.mountLocal(ctx, r, pv, readOnly)
	case source.HostPath != nil && (r.asDevice || len(mountOptions(pv)) > 0):
		return nil, errors.New("hostPath volumes support neither block mode nor mount options")
	case source.HostPath != nil:
		return setUpHostPath(pv.Name, source.HostPath, readOnly)
	default:
		return nil, unsupported(source)
	}
}

// boundVolume follows a claim to its PersistentVolume, and checks that each names the other.
func (v *Volumes) boundVolume(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (*v1.PersistentVolume, error) {
	name := pod.Name + "-" + volume.Name
	if volume.PersistentVolumeClaim != nil {
		name = volume.PersistentVolumeClaim.ClaimName
	}
	claim, err := v.objects.PersistentVolumeClaim(ctx, pod.Namespace, name)
	id := pod.Namespace + "/" + name
	switch {
	case err != nil:
		return nil, fmt.Errorf("read PVC %s: %w", id, err)
	case volume.PersistentVolumeClaim == nil && !metav1.IsControlledBy(claim, pod):
		return nil, fmt.Errorf("PVC %s was not created for pod %s/%s (pod is not owner)", id, pod.Namespace, pod.Name)
	case claim.DeletionTimestamp != nil && !slices.Contains(claim.Finalizers, claimProtection):
		return nil, fmt.Errorf("PVC %s is being deleted", id)
	case claim.Status.Phase != v1.ClaimBound || claim.Spec.VolumeName == "":
		return nil, fmt.Errorf("PVC %s is not bound", id)
	}
	pv, err := v.objects.PersistentVolume(ctx, claim.Spec.VolumeName)
	if err != nil {
		return nil, fmt.Errorf("read PersistentVolume %s of PVC %s: %w", claim.Spec.VolumeName, id, err)
	}
	if pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID {
		return nil, fmt.Errorf("PersistentVolume %s is not bound to PVC %s", pv.Name, id)
	}
	return pv, nil
}

// checkUsable reports why a pod cannot use a volume in the way that it asks.
func checkUsable(r request, pv *v1.PersistentVolume) error {
	switch block := pv.Spec.VolumeMode != nil && *pv.Spec.VolumeMode == v1.PersistentVolumeBlock; {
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
