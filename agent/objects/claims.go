package objects

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
	"keelson/internal/writes"
)

// UpdateClaimStatus changes a claim's status from before to after. It fails if the claim's resize
// has progressed since before was read, but not because of other edits.
func (s *Store) UpdateClaimStatus(ctx context.Context, before, after *v1.PersistentVolumeClaim) (*v1.PersistentVolumeClaim, error) {
	if s.client == nil {
		return nil, errNoServer
	}
	stored, err := s.updateClaimStatus(ctx, before, after)
	s.reportClaim(ctx, before, err)
	if err != nil {
		return nil, fmt.Errorf("write the status of PVC %s/%s: %w", before.Namespace, before.Name, err)
	}
	return stored, nil
}

func (s *Store) updateClaimStatus(ctx context.Context, before, after *v1.PersistentVolumeClaim) (*v1.PersistentVolumeClaim, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	claims := s.client.PersistentVolumeClaims(before.Namespace)
	stored, conflict := claims.UpdateStatus(ctx, after, metav1.UpdateOptions{})
	// NodeRestriction admission runs before the resourceVersion check, and blames this node for
	// another writer's edit. So Forbidden may also mean a conflict.
	if !apierrors.IsConflict(conflict) && !apierrors.IsForbidden(conflict) {
		return stored, conflict
	}
	stored, err := claims.Get(ctx, before.Name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	} else if !sameResize(before, stored) {
		return nil, conflict
	}
	patch, err := kube.StrategicPatch(before, after)
	if err != nil {
		return nil, err
	}
	return claims.Patch(ctx, before.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
}

// sameResize reports whether two versions of a claim are at the same step of the same resize.
func sameResize(a, b *v1.PersistentVolumeClaim) bool {
	resize := func(c *v1.PersistentVolumeClaim) []any {
		return []any{c.UID, c.Spec.Resources, c.Status.Capacity, c.Status.AllocatedResources, c.Status.AllocatedResourceStatuses}
	}
	return equality.Semantic.DeepEqual(resize(a), resize(b))
}

func (s *Store) reportClaim(ctx context.Context, before *v1.PersistentVolumeClaim, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	uid := kube.PodOf(ctx)
	s.report(ctx, uid, writes.Write{Kind: "claim status", Object: before.Namespace + "/" + before.Name}, err)
	if delete(s.pods[uid].failedClaims, before.Name); err != nil && s.pods[uid].failedClaims != nil {
		s.pods[uid].failedClaims[before.Name] = before
	}
}

// clearObsoleteFailure clears a failed status write that is no longer needed, because the claim's resize has progressed.
func (s *Store) clearObsoleteFailure(ctx context.Context, claim *v1.PersistentVolumeClaim) {
	s.mu.Lock()
	before := s.pods[kube.PodOf(ctx)].failedClaims[claim.Name]
	s.mu.Unlock()
	if before != nil && !sameResize(before, claim) {
		s.reportClaim(ctx, claim, nil)
	}
}
