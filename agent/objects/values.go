package objects

import (
	"context"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// SecretValues returns the values of the Secrets that a pod names, and whether they include
// all that its containers were given. Those that are not at hand, as when the pod has
// ended, are read from the server unless ctx has ended.
func (s *Store) SecretValues(ctx context.Context, pod *v1.Pod) (values [][]byte, whole bool) {
	contained := *pod
	contained.Spec.ImagePullSecrets = nil
	given := references(&contained)
	whole = true
	for ref := range references(pod) {
		if ref.kind != secret {
			continue
		}
		found, first, tracked := s.cachedSecret(pod, ref)
		if first != nil && (found == nil || found.UID != first.UID) {
			values = slices.AppendSeq(values, maps.Values(first.Data))
		}
		if found == nil && given.Has(ref) {
			err := ctx.Err()
			if err == nil {
				found, err = s.Secret(ctx, ref.namespace, ref.name)
			}
			if err != nil {
				// A pod that lives may do without an optional Secret. That of one that has ended may have been deleted since.
				whole = whole && tracked && apierrors.IsNotFound(err)
				continue
			}
		}
		if found != nil {
			values = slices.AppendSeq(values, maps.Values(found.Data))
		}
	}
	return values, whole
}

// cachedSecret also returns the immutable Secret that the pod first had under that name, or nil.
func (s *Store) cachedSecret(pod *v1.Pod, ref reference) (found, first *v1.Secret, tracked bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.pods[pod.UID].references.Has(ref) {
		return nil, nil, false
	}
	if object, exists := s.watches[ref].get(); exists {
		found, _ = object.(*v1.Secret)
	}
	return found, s.pods[pod.UID].firstSecrets[ref.name], true
}
