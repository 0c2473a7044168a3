package diagnose

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"keelson/internal/networkpolicy"
	"keelson/network/pod/policy"
	"keelson/network/pod/policy/compiler"
)

func TestAConnectionNamesThePolicyThatDecides(t *testing.T) {
	var policies []*compiler.Policy
	for _, p := range [][2]string{
		{"closed", `{policyTypes: [Ingress]}`},
		{"inside", `{podSelector: {matchLabels: {app: client}}, policyTypes: [Egress], egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8}}]}]}`},
		{"web", `{policyTypes: [Ingress], ingress: [{ports: [{port: 1}]}, {from: [{podSelector: {}}], ports: [{port: http}]}]}`},
	} {
		object := &networkpolicy.Policy{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: p[0]}}
		if err := yaml.UnmarshalStrict([]byte(p[1]), &object.Spec); err != nil {
			t.Fatal(err)
		}
		policies = append(policies, compiler.NewPolicy(object))
	}
	subject := func(name, node string, hostNetwork bool, addresses ...string) policy.Subject {
		return policy.Subject{Name: name, Node: node, HostNetwork: hostNetwork, Policies: policies, Pod: compiler.NewPod(&v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Labels: map[string]string{"app": name}},
			Spec:       v1.PodSpec{Containers: []v1.Container{{Ports: []v1.ContainerPort{{Name: "http", ContainerPort: 8080}}}}},
		}, addresses)}
	}
	client, web := subject("client", "n1", false, "10.0.1.1", "fd01::1"), subject("web", "n2", false, "10.0.2.1")
	for _, c := range []struct {
		question
		status, words string
	}{
		{question{from: client, to: web, port: "http"}, "Allowed", "allowed by ingress rule 2 of NetworkPolicy shop/web"},
		{question{from: client, to: web, port: "8080", protocol: v1.ProtocolUDP}, "Denied", "isolated by NetworkPolicy shop/closed, shop/web; enforcing that is up to n2"},
		{question{from: client, to: subject("web", "n2", false, "10.0.2.1", "fd02::1"), port: "8080"}, "Denied", "egress of shop/client (IPv6)"},
		{question{from: client, address: netip.MustParseAddr("192.0.2.1"), port: "443"}, "Denied", "shop/client is isolated by NetworkPolicy shop/inside"},
		{question{from: web, to: web, port: "9"}, "Allowed", "itself"},
		{question{from: subject("agent", "n2", true, "172.16.0.2"), to: web, port: "9"}, "Allowed", "a node can always reach"},
		{question{from: subject("agent", "n1", true, "172.16.0.1"), to: web, port: "8080"}, "Denied", "no ingress rule for shop/web"},
		{question{from: subject("pending", "", false), to: web, port: "8080"}, "Allowed", "no policy selects it for egress"},
		{question{from: client, to: web, port: "https"}, "", `port "https"`},
		{question{from: client, address: netip.MustParseAddr("192.0.2.1"), port: "http"}, "", `port "http"`},
		{question{from: web, address: netip.MustParseAddr("fd00::1"), port: "80"}, "", "no IP family in common"},
	} {
		report, err := explainConnection(c.question, "n1")
		if text := fmt.Sprint(report.Problem, report.Steps, err); report.Status != c.status || !strings.Contains(text, c.words) {
			t.Errorf("got %s: %s\nwant %s: %s", report.Status, text, c.status, c.words)
		}
	}
}
