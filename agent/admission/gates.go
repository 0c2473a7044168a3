package admission

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	podresource "k8s.io/component-helpers/resource"

	"keelson/internal/gates"
	"keelson/internal/podspec"
)

// A gatedFeature says what becomes of a pod's fields when the operator turns their gate off: as in stock, the node
// either ignores them or refuses the pod. A gate that is only off by default does neither, since the API server
// decides whether its fields get through.
type gatedFeature struct {
	turnedOff bool
	// ignore edits a copy of the pod.
	ignore func(*v1.Pod)
	// needs reports whether a pod gets the refusal.
	needs   func(*v1.Pod) bool
	refusal Result
}

func turnedOff(g gates.Set) []gatedFeature {
	return slices.DeleteFunc([]gatedFeature{
		{turnedOff: g.TurnedOff("ContainerRestartRules"), ignore: ignoreRestartRules},
		{turnedOff: g.TurnedOff("EnvFiles"), ignore: ignoreFileKeys},
		{turnedOff: g.TurnedOff("HostnameOverride"), ignore: func(pod *v1.Pod) { pod.Spec.HostnameOverride = nil }},
		{
			turnedOff: g.TurnedOff("RestartAllContainersOnContainerExits") || g.TurnedOff("ContainerRestartRules"),
			needs:     podspec.MayRestartAll, refusal: lacks("RestartAllContainersOnContainerExits"),
		},
		{turnedOff: g.TurnedOff("UserNamespacesSupport"), needs: podspec.HasUserNamespace, refusal: lacks("UserNamespacesSupport")},
		{
			turnedOff: g.TurnedOff("PodLevelResources"), needs: podresource.IsPodLevelResourcesSet,
			refusal: Result{Reason: "PodLevelResourcesNotSupported", Message: "PodLevelResources feature gate is disabled"},
		},
	}, func(f gatedFeature) bool { return !f.turnedOff })
}

func lacks(feature string) Result {
	return Result{Reason: ReasonUnsupported, Message: "Pod requires node features that are not available: " + feature}
}

func checkGates(pod *v1.Pod, policy Policy) Result {
	for _, feature := range turnedOff(policy.Gates) {
		if feature.needs != nil && feature.needs(pod) {
			return feature.refusal
		}
	}
	return Result{}
}

// WithoutIgnoredFields returns a pod as the node runs it. It does not change its argument.
func (p Policy) WithoutIgnoredFields(pod *v1.Pod) *v1.Pod {
	original := pod
	for _, feature := range turnedOff(p.Gates) {
		if feature.ignore == nil {
			continue
		}
		if pod == original {
			pod = pod.DeepCopy()
		}
		feature.ignore(pod)
	}
	return pod
}

// ignoreRestartRules leaves alone a pod that checkGates refuses for its rules.
func ignoreRestartRules(pod *v1.Pod) {
	if podspec.MayRestartAll(pod) {
		return
	}
	for c, role := range podspec.Containers(pod) {
		if c.RestartPolicyRules = nil; role != podspec.Sidecar {
			c.RestartPolicy = nil
		}
	}
}

// ignoreFileKeys leaves the variables empty.
func ignoreFileKeys(pod *v1.Pod) {
	for c := range podspec.Containers(pod) {
		for i, variable := range c.Env {
			if variable.ValueFrom != nil && variable.ValueFrom.FileKeyRef != nil {
				c.Env[i].ValueFrom = nil
			}
		}
	}
}
