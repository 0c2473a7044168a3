package objects

import (
	"context"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// SecretValues returns the values of the Secrets that a pod refers to. complete reports whether
// they include all that its containers were given. Secrets that are not cached, as when the pod
// has terminated, are read from the server unless ctx has ended.
func (s *Store) SecretValues(ctx context.Context, pod *v1.Pod) (values [][]byte, complete bool) {
	withoutPullSecrets := *pod
	withoutPullSecrets.Spec.ImagePullSecrets = nil
	given := references(&withoutPullSecrets)
	complete = true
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
				// For a tracked pod, NotFound is an optional Secret that is missing. For a terminated pod, the
				// Secret may have been deleted since it was used.
				complete = complete && tracked && apierrors.IsNotFound(err)
				continue
			}
		}
		if found != nil {
			values = slices.AppendSeq(values, maps.Values(found.Data))
		}
	}
	return values, complete
}

// cachedSecret returns a Secret from its watch, and the immutable Secret that the pod first had
// under that name. Either may be nil.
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
