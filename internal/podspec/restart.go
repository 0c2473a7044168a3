package podspec

import (
	"slices"

	v1 "k8s.io/api/core/v1"
)

// RestartPolicy returns the restart policy that applies to one container of a pod: its own, or else what the pod's
// means for its role. A container that the spec lacks has the pod's.
func RestartPolicy(pod *v1.Pod, container string) v1.RestartPolicy {
	switch c, role := Container(pod, container); {
	case role == Ephemeral:
		return v1.RestartPolicyNever
	case c != nil && c.RestartPolicy != nil:
		return v1.RestartPolicy(*c.RestartPolicy)
	case role == Init && pod.Spec.RestartPolicy != v1.RestartPolicyNever:
		return v1.RestartPolicyOnFailure
	default:
		return pod.Spec.RestartPolicy
	}
}

// RestartsAfter reports whether a container runs again after it exits with a code: a rule of its own says so, or
// its RestartPolicy does. An init container that succeeds has completed, whatever its rules.
func RestartsAfter(pod *v1.Pod, container string, code int32) bool {
	c, role := Container(pod, container)
	if role == Ephemeral || role == Init && code == 0 {
		return false
	}
	// Each action that admission lets through restarts the container itself.
	if ruleAction(c, code) != "" {
		return true
	}
	policy := RestartPolicy(pod, container)
	return policy != v1.RestartPolicyNever && (policy != v1.RestartPolicyOnFailure || code != 0)
}

// ruleAction returns the action of the first of a container's rules that matches an exit code, or "". c may be nil.
func ruleAction(c *v1.Container, code int32) v1.ContainerRestartRuleAction {
	if c == nil {
		return ""
	}
	for _, rule := range c.RestartPolicyRules {
		if codes := rule.ExitCodes; codes != nil && slices.Contains(codes.Values, code) == (codes.Operator == v1.ContainerRestartRuleOnExitCodesOpIn) {
			return rule.Action
		}
	}
	return ""
}

// RestartsAllAfter reports whether all of a pod's containers run again after one of them exits with a code.
func RestartsAllAfter(pod *v1.Pod, container string, code int32) bool {
	c, _ := Container(pod, container)
	return ruleAction(c, code) == v1.ContainerRestartRuleActionRestartAllContainers
}

// MayRestartAll reports whether any container of a pod has a rule with the action RestartAllContainers.
func MayRestartAll(pod *v1.Pod) bool {
	for c := range Containers(pod) {
		for _, rule := range c.RestartPolicyRules {
			if rule.Action == v1.ContainerRestartRuleActionRestartAllContainers {
				return true
			}
		}
	}
	return false
}

// RecreatesSandbox reports whether a pod that has run may get a new sandbox, in which its init containers run again.
// As in stock, the containers' own policies have no say in that.
func RecreatesSandbox(pod *v1.Pod) bool { return pod.Spec.RestartPolicy != v1.RestartPolicyNever }
