package why

import (
	"fmt"
	"strings"
	"testing"

	"keelson/test/harness/labtest"
)

// refuseStatuses is a policy of a namespace under which no status of a pod can be written.
const refuseStatuses = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: %[1]s}
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %[1]s}}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods/status, configmaps]}]
  validations: [{expression: "false", message: frozen for the audit}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: %[1]s}
spec: {policyName: %[1]s, validationActions: [Deny]}
`

func TestAStatusThatTheAPIServerKeepsRefusing(t *testing.T) {
	f := serial(t)
	lift := func() {
		_, err := cluster.Kubectl(f.Ctx, "delete", "--ignore-not-found", "validatingadmissionpolicybinding,validatingadmissionpolicy", f.NS)
		f.Must(err)
	}
	f.Cleanup(lift)
	f.apply(fmt.Sprintf(refuseStatuses, f.NS))
	f.Eventually("the policy to be in force", func() error {
		_, err := cluster.Kubectl(f.Ctx, "create", "configmap", "trial", "-n", f.NS, "--dry-run=server")
		return labtest.Want(err != nil && strings.Contains(err.Error(), "frozen for the audit"), "a trial gave %v", err)
	})
	failing := func(count int) func() error {
		return func() error {
			metrics, err := f.Client.CoreV1().RESTClient().Get().AbsPath("/api/v1/nodes", node1.Name, "proxy/metrics").DoRaw(f.Ctx)
			f.Must(err)
			line := fmt.Sprintf("keelson_failing_writes{kind=\"pod status\",target=\"api\"} %d\n", count)
			return labtest.Want(strings.Contains(string(metrics), line), "/metrics lacks %q", line)
		}
	}

	f.pod(node1, "containers: [{APP}]")
	f.says(node1, "web", "is Ready: a write to the API server has failed", "frozen for the audit")
	f.says(node1, "node", "pod status ("+f.NS+"/web)", "frozen for the audit")
	f.Must(failing(1)())
	lift()
	f.Await("web", "is Ready", labtest.IsReady)
	f.says(node1, "web", "nothing is in its way")
	f.Eventually("the metric to fall", failing(0))
	if lines := strings.Count(labtest.AgentLog(node1), "frozen for the audit"); lines != 1 {
		t.Errorf("the log tells of it %d times, want once", lines)
	}
}
