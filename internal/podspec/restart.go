package podspec

import v1 "k8s.io/api/core/v1"

// RestartPolicy returns the restart policy that applies to one container of a pod.
// A container that the spec lacks has the pod's.
func RestartPolicy(pod *v1.Pod, container string) v1.RestartPolicy {
	switch _, role := Container(pod, container); {
	case role == Sidecar:
		return v1.RestartPolicyAlways
	case role == Ephemeral:
		return v1.RestartPolicyNever
	case role == Init && pod.Spec.RestartPolicy != v1.RestartPolicyNever:
		return v1.RestartPolicyOnFailure
	default:
		return pod.Spec.RestartPolicy
	}
}

// RecreatesSandbox reports whether a pod that has run may get a new sandbox, in which all its containers run again.
func RecreatesSandbox(pod *v1.Pod) bool { return pod.Spec.RestartPolicy != v1.RestartPolicyNever }
