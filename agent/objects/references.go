package objects

import (
	v1 "k8s.io/api/core/v1"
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
