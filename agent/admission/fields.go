package admission

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
	"keelson/volumes"
)

// ReasonUnsupported is the reason for rejecting a pod that sets a field which Keelson does not implement.
const ReasonUnsupported = "PodFeatureUnsupported"

// unsupportedFields collects the paths of such fields. Kubernetes 1.34 lacks each, or disables it by default.
type unsupportedFields []string

func (u *unsupportedFields) add(set bool, parent, field string) {
	if set && !slices.Contains(*u, parent+"."+field) {
		*u = append(*u, parent+"."+field)
	}
}

func checkFields(pod *v1.Pod) Result {
	var u unsupportedFields
	u.add(len(pod.Status.NodeAllocatableResourceClaimStatuses) > 0, "status", "nodeAllocatableResourceClaimStatuses")
	u.add(pod.Spec.HostNetwork && podspec.HasUserNamespace(pod), "spec", "hostUsers: false with spec.hostNetwork")
	for c, role := range podspec.Containers(pod) {
		u.container(c, role)
	}
	for _, volume := range pod.Spec.Volumes {
		for _, field := range volumes.UnsupportedFields(&volume) {
			u.add(true, fmt.Sprintf("spec.volumes[%s]", volume.Name), field)
		}
	}
	if len(u) == 0 {
		return Result{}
	}
	return Result{Reason: ReasonUnsupported, Message: "This node runs Keelson, which does not support " + strings.Join(u, ", ")}
}

func (u *unsupportedFields) container(c *v1.Container, role podspec.Role) {
	lists := [...]string{podspec.Init: "initContainers", podspec.Sidecar: "initContainers", podspec.App: "containers", podspec.Ephemeral: "ephemeralContainers"}
	at := fmt.Sprintf("spec.%s[%s]", lists[role], c.Name)
	for _, rule := range c.RestartPolicyRules {
		known := []v1.ContainerRestartRuleAction{"", v1.ContainerRestartRuleActionRestart, v1.ContainerRestartRuleActionRestartAllContainers}
		u.add(!slices.Contains(known, rule.Action), at, "restartPolicyRules.action: "+string(rule.Action))
	}
	for _, mount := range c.VolumeMounts {
		u.add(len(mount.BindMountOptions) > 0, at, "volumeMounts.bindMountOptions")
	}
	u.probe(c.StartupProbe, at+".startupProbe")
	u.probe(c.LivenessProbe, at+".livenessProbe")
	u.probe(c.ReadinessProbe, at+".readinessProbe")
	if hooks := c.Lifecycle; hooks != nil {
		u.add(hooks.StopSignal != nil, at, "lifecycle.stopSignal")
		u.add(hooks.PostStart != nil && isNotHTTP1(hooks.PostStart.HTTPGet), at, "lifecycle.postStart.httpGet.protocol")
		u.add(hooks.PreStop != nil && isNotHTTP1(hooks.PreStop.HTTPGet), at, "lifecycle.preStop.httpGet.protocol")
	}
}

func (u *unsupportedFields) probe(p *v1.Probe, at string) {
	if p != nil {
		u.add(isNotHTTP1(p.HTTPGet), at, "httpGet.protocol")
		u.add(p.GRPC != nil && p.GRPC.Mode != nil && *p.GRPC.Mode != v1.GRPCProbeModePlaintext, at, "grpc.mode")
	}
}

func isNotHTTP1(get *v1.HTTPGetAction) bool {
	return get != nil && get.Protocol != nil && *get.Protocol != v1.HTTPProtocolHTTP1
}
