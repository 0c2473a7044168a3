// Package netpolicy tests network policies on the built-in network. The tests restart the agents, so they run one at a time.
package netpolicy

import (
	"context"
	"fmt"
	"net"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

const (
	chatterImage = "labtest/chatter:test"
	table        = "keelson-policy"
	denyAll      = `{podSelector: {}, policyTypes: [Ingress, Egress]}`
)

var cluster *lab.Cluster

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "netpolicy", Bridge: true, Nodes: []lab.Agent{{Kind: lab.Keelson}, {Kind: lab.Keelson}}}, func(c *lab.Cluster) error {
		cluster = c
		program, err := c.Cache.LocalTool(context.Background(), "chatter")
		if err == nil {
			_, err = c.PushImage(chatterImage, registry.Config{Entrypoint: []string{"/chatter"}}, registry.Layer{"chatter": {Source: program, Mode: 0o755}})
		}
		return err
	})
}

type fixture struct{ *labtest.Fixture }

func begin(t *testing.T) fixture {
	f := fixture{labtest.Begin(t, cluster)}
	// A namespace takes a while to go, and its policies would keep the nodes' tables.
	f.Cleanup(func() { f.Kubectl("delete", "networkpolicies", "--all") })
	return f
}

func (f fixture) policy(name, spec string) {
	f.Helper()
	f.Must(cluster.Apply(f.Ctx, fmt.Sprintf("---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: %s}, spec: %s}", name, spec), "-n", f.NS))
}

// chatter describes a pod that has its name as the label "app", and sends that name to the addresses.
func chatter(name string, node *lab.Node, addresses ...string) *v1.Pod {
	pod := labtest.NewPod(name, node, v1.Container{
		Name: "app", Image: chatterImage, Args: append([]string{name}, addresses...), Ports: []v1.ContainerPort{{Name: "chat", ContainerPort: 8080}},
	})
	pod.Labels, pod.Spec.AutomountServiceAccountToken = map[string]string{"app": name}, new(false)
	return pod
}

func addressOf(pod *v1.Pod) string { return net.JoinHostPort(pod.Status.PodIP, "8080") }

// connects tries one TCP connection from a pod's network namespace. It needs no API server.
func (f fixture) connects(node *lab.Node, sandboxPID int, address string, want bool) func() error {
	return func() error {
		host, port, _ := net.SplitHostPort(address)
		// Only a timeout counts as a denial.
		out, err := node.Run(f.Ctx, "sh", "-c", fmt.Sprintf("nsenter -t %d -n timeout 1 bash -c ': >/dev/tcp/%s/%s'; echo $?", sandboxPID, host, port))
		if err != nil {
			return err
		}
		return labtest.Want(strings.TrimSpace(out) == map[bool]string{true: "0", false: "124"}[want], "connecting to %s ended with %s", address, out)
	}
}

func (f fixture) hasTable(node *lab.Node, want bool) func() error {
	return func() error {
		tables := f.On(node, "nft list tables")
		return labtest.Want(strings.Contains(tables, table) == want, "%s has %s", node.Name, tables)
	}
}

func (f fixture) keelson(node *lab.Node, args string) (string, error) {
	program, err := labtest.Program()
	f.Must(err)
	return node.Run(f.Ctx, append([]string{program}, strings.Fields(args)...)...)
}

// says returns a check that `keelson why` prints all these texts.
func (f fixture) says(node *lab.Node, args string, texts ...string) func() error {
	return func() error {
		out, err := f.keelson(node, "why -n "+f.NS+" "+args)
		for _, text := range texts {
			if err == nil {
				err = labtest.Want(strings.Contains(out, text), "why %s lacks %q:\n%s", args, text, out)
			}
		}
		if err == nil {
			f.Logf("$ keelson why %s\n%s", args, out)
		}
		return err
	}
}
