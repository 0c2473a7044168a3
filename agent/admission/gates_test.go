package admission

import (
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/equality"

	"keelson/internal/gates"
)

func without(gate string) Policy {
	return Policy{Gates: gates.Set{Given: map[string]bool{gate: false}}}
}

func TestTheFieldsOfAGateThatIsTurnedOffAreIgnored(t *testing.T) {
	for gate, specs := range map[string][]string{
		"EnvFiles": {
			"containers: [env: [{name: A, valueFrom: {fileKeyRef: {key: K}}}, {name: B, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]]",
			"containers: [env: [{name: A}, {name: B, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]]",
		},
		"HostnameOverride": {"hostname: a, hostnameOverride: b", "hostname: a"},
		"ContainerRestartRules": {
			"initContainers: [restartPolicy: Always, restartPolicy: Never], containers: [{restartPolicy: Always, restartPolicyRules: [action: Restart]}]",
			"initContainers: [restartPolicy: Always, {}], containers: [{}]",
		},
	} {
		both := pods(t, specs...)
		pod, want := both[0], both[1].Spec
		if got := without(gate).WithoutIgnoredFields(pod).Spec; !equality.Semantic.DeepEqual(got, want) {
			t.Errorf("without %s, the spec is %+v, want %+v", gate, got, want)
		}
		if equality.Semantic.DeepEqual(pod.Spec, want) || (Policy{}).WithoutIgnoredFields(pod) != pod {
			t.Errorf("%s: the pod itself was changed, or was copied with the gate on", gate)
		}
	}
}

func TestAPodThatNeedsAGateThatIsTurnedOffIsRefused(t *testing.T) {
	const restartsAll = "containers: [{restartPolicy: Never, restartPolicyRules: [action: RestartAllContainers]}]"
	for _, c := range []struct{ gate, spec, reason, named string }{
		{"RestartAllContainersOnContainerExits", restartsAll, ReasonUnsupported, "RestartAllContainersOnContainerExits"},
		{"ContainerRestartRules", restartsAll, ReasonUnsupported, "RestartAllContainersOnContainerExits"},
		{"UserNamespacesSupport", "hostUsers: false", ReasonUnsupported, "UserNamespacesSupport"},
		{"PodLevelResources", "resources: {requests: {cpu: 1}}", "PodLevelResourcesNotSupported", "PodLevelResources"},
	} {
		both, policy := pods(t, c.spec, "containers: [{}]"), without(c.gate)
		if got := Check(policy.WithoutIgnoredFields(both[0]), nil, testNode(t), policy); got.Reason != c.reason || !strings.Contains(got.Message, c.named) {
			t.Errorf("without %s: got %+v", c.gate, got)
		}
		if on, plain := Check(both[0], nil, testNode(t), Policy{}), Check(both[1], nil, testNode(t), policy); on.Reason != "" || plain.Reason != "" {
			t.Errorf("%s: with the gate on, %+v; for a pod that does not need it, %+v", c.gate, on, plain)
		}
	}
}

func TestASysctlOfTheUserNamespaceNeedsOneOfThePodsOwn(t *testing.T) {
	policy := Policy{AllowedUnsafeSysctls: []string{"user.*"}}
	for spec, want := range map[string]string{
		sysctls("user.max_user_namespaces"):                        "SysctlForbidden",
		sysctls("user.max_user_namespaces") + ", hostUsers: false": "",
		sysctls("net.ipv4.tcp_notsent_lowat"):                      "",
	} {
		if got := checkSysctls(pods(t, spec)[0], policy); got.Reason != want {
			t.Errorf("%s: got %+v, want the reason %q", spec, got, want)
		}
	}
}
