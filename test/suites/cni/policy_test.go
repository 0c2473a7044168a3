package cni

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/repo"
)

func TestAFlagEnforcesPoliciesBesideACNIThatHasNone(t *testing.T) {
	f, node := labtest.Begin(t, cluster), cluster.Nodes[0]
	rbac, err := repo.ReadFile("deploy/bridge-rbac.yaml")
	f.Must(err)
	applyUntilEnd(f, string(rbac))
	applyUntilEnd(f, "---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: "+f.NS+", name: one-port}, spec: {ingress: [{ports: [{port: 8080}]}]}}")
	f.Create(labtest.NewPod("client", node, v1.Container{Name: "app", Image: lab.Agnhost, Args: []string{"pause"}}))
	server := f.Start(labtest.NewPod("server", node, v1.Container{Name: "app", Image: lab.Agnhost, Args: []string{"netexec", "--http-port=8080", "--udp-port=-1"}}))
	client := f.Await("client", "is Ready", labtest.IsReady)
	curl := func(port, exitCode string) func() error {
		return f.Prints(client, "curl -s -m 1 -o /dev/null http://"+server.Status.PodIP+":"+port+"; echo $?", exitCode)
	}
	const refused, timedOut = "7", "28"
	f.Eventually("the policy to be ignored", curl("9", refused))
	f.RestartAgent(node, "--network-policy")
	f.Eventually("the policy to be enforced", curl("9", timedOut))
	f.Eventually("the port that it allows", curl("8080", "0"))
}
