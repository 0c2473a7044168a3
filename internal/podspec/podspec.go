// Package podspec derives facts from a Pod that several packages need: the roles and restart policies of its
// containers, its source and its QoS class.
package podspec

import (
	"fmt"
	"iter"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Annotations that tell where a pod came from.
const (
	SourceAnnotation = "kubernetes.io/config.source"
	HashAnnotation   = "kubernetes.io/config.hash"
	SeenAnnotation   = "kubernetes.io/config.seen"
	MirrorAnnotation = v1.MirrorPodAnnotationKey
)

// Values of SourceAnnotation.
const (
	SourceAPI  = "api"
	SourceFile = "file"
	SourceHTTP = "http"
)

// systemCritical is the lowest priority of the system's priority classes.
const systemCritical = 2_000_000_000

// A Role is the list of the pod's spec that a container comes from.
type Role int

// The roles. A Sidecar is an init container that keeps running.
const (
	Init Role = iota
	Sidecar
	App
	Ephemeral
)

// Containers yields every container of a pod: init, then app, then ephemeral.
func Containers(pod *v1.Pod) iter.Seq2[*v1.Container, Role] {
	return func(yield func(*v1.Container, Role) bool) {
		for i := range pod.Spec.InitContainers {
			c, role := &pod.Spec.InitContainers[i], Init
			if IsSidecar(c) {
				role = Sidecar
			}
			if !yield(c, role) {
				return
			}
		}
		for i := range pod.Spec.Containers {
			if !yield(&pod.Spec.Containers[i], App) {
				return
			}
		}
		for i := range pod.Spec.EphemeralContainers {
			if !yield((*v1.Container)(&pod.Spec.EphemeralContainers[i].EphemeralContainerCommon), Ephemeral) {
				return
			}
		}
	}
}

// Container finds a container by name, or returns nil.
func Container(pod *v1.Pod, name string) (*v1.Container, Role) {
	for c, role := range Containers(pod) {
		if c.Name == name {
			return c, role
		}
	}
	return nil, App
}

// IsSidecar reports whether an init container keeps running beside the app containers.
func IsSidecar(c *v1.Container) bool {
	return c.RestartPolicy != nil && *c.RestartPolicy == v1.ContainerRestartPolicyAlways
}

// IsStatic reports whether a pod comes from a manifest, and not from the API server.
func IsStatic(pod *v1.Pod) bool { return IsStaticSource(pod.Annotations) }

// IsStaticSource reports whether the annotations of a pod, or of its sandbox, name a manifest as its source.
func IsStaticSource(annotations map[string]string) bool {
	source := annotations[SourceAnnotation]
	return source == SourceFile || source == SourceHTTP
}

// IsMirror reports whether a pod is the API's copy of a static pod.
func IsMirror(pod *v1.Pod) bool {
	_, ok := pod.Annotations[MirrorAnnotation]
	return ok
}

// IsCritical reports whether the node needs a pod enough to preempt others for it.
func IsCritical(pod *v1.Pod) bool {
	return IsStatic(pod) || pod.Spec.Priority != nil && *pod.Spec.Priority >= systemCritical
}

// IsTerminal reports whether a phase is one that a pod never leaves.
func IsTerminal(phase v1.PodPhase) bool {
	return phase == v1.PodSucceeded || phase == v1.PodFailed
}

// Condition finds a condition by its type, or returns nil.
func Condition(conditions []v1.PodCondition, kind v1.PodConditionType) *v1.PodCondition {
	if i := slices.IndexFunc(conditions, func(c v1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return &conditions[i]
	}
	return nil
}

// Name returns a pod's namespace and name.
func Name(pod *v1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}

// HasUserNamespace reports whether a pod runs in a user namespace of its own.
func HasUserNamespace(pod *v1.Pod) bool {
	return pod.Spec.HostUsers != nil && !*pod.Spec.HostUsers
}

// Reference returns what an event about a pod refers to, or about one of its
// containers if container is not empty.
func Reference(pod *v1.Pod, container string) *v1.ObjectReference {
	reference := &v1.ObjectReference{
		APIVersion: "v1", Kind: "Pod",
		Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, ResourceVersion: pod.ResourceVersion,
	}
	if container != "" {
		_, role := Container(pod, container)
		list := [...]string{Init: "initContainers", Sidecar: "initContainers", App: "containers", Ephemeral: "ephemeralContainers"}[role]
		reference.FieldPath = fmt.Sprintf("spec.%s{%s}", list, container)
	}
	return reference
}
