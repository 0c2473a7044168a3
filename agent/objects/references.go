package objects

import (
	"context"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/podspec"
	"keelson/volumes"
)

// A kind is a type of object, spelled as in stock's "not found" messages, which users search for.
type kind string

const (
	configMap kind = "configmap"
	secret    kind = "secret"
)

type reference struct {
	kind            kind
	namespace, name string
}

func (r reference) String() string { return string(r.kind) + " " + r.namespace + "/" + r.name }

// references returns the ConfigMaps and Secrets that a pod names.
func references(pod *v1.Pod) sets.Set[reference] {
	found := sets.New[reference]()
	add := func(k kind, name string) {
		if name != "" {
			found.Insert(reference{k, pod.Namespace, name})
		}
	}
	for _, pull := range pod.Spec.ImagePullSecrets {
		add(secret, pull.Name)
	}
	for i := range pod.Spec.Volumes {
		for _, source := range volumes.ProjectedSources(&pod.Spec.Volumes[i]) {
			if source.ConfigMap != nil {
				add(configMap, source.ConfigMap.Name)
			}
			if source.Secret != nil {
				add(secret, source.Secret.Name)
			}
		}
	}
	for c := range podspec.Containers(pod) {
		for _, from := range c.EnvFrom {
			if from.ConfigMapRef != nil {
				add(configMap, from.ConfigMapRef.Name)
			}
			if from.SecretRef != nil {
				add(secret, from.SecretRef.Name)
			}
		}
		for _, variable := range c.Env {
			switch from := variable.ValueFrom; {
			case from == nil:
			case from.ConfigMapKeyRef != nil:
				add(configMap, from.ConfigMapKeyRef.Name)
			case from.SecretKeyRef != nil:
				add(secret, from.SecretKeyRef.Name)
			}
		}
	}
	return found
}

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
