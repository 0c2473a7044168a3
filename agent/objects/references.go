package objects

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/podspec"
)

// A kind is spelled as in stock's "not found" messages, which people search for.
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
		volumeReferences(&pod.Spec.Volumes[i], add)
	}
	for c := range podspec.Containers(pod) {
		environmentReferences(c, add)
	}
	return found
}

func volumeReferences(volume *v1.Volume, add func(kind, string)) {
	switch {
	case volume.ConfigMap != nil:
		add(configMap, volume.ConfigMap.Name)
	case volume.Secret != nil:
		add(secret, volume.Secret.SecretName)
	case volume.Projected != nil:
		for _, source := range volume.Projected.Sources {
			if source.ConfigMap != nil {
				add(configMap, source.ConfigMap.Name)
			}
			if source.Secret != nil {
				add(secret, source.Secret.Name)
			}
		}
	}
}

func environmentReferences(c *v1.Container, add func(kind, string)) {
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
