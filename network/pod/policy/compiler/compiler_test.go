package compiler

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"keelson/internal/networkpolicy"
)

func policy(t testing.TB, namespace, name, spec string) *Policy {
	t.Helper()
	object := &networkpolicy.Policy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	if err := yaml.UnmarshalStrict([]byte(spec), &object.Spec); err != nil {
		t.Fatal(err)
	}
	return NewPolicy(object)
}

func pod(namespace, app string, addresses ...string) *Pod {
	return NewPod(&v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Labels: map[string]string{"app": app}},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Ports: []v1.ContainerPort{{Name: "http", ContainerPort: 8080}}}}},
	}, addresses)
}

const fromClients = `{podSelector: {matchLabels: {app: web}}, policyTypes: [Ingress], ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]}`

// summary shows a change's elements without the digests, and counts its sets and chains.
func summary(c Change) string {
	var parts []string
	for sign, elements := range map[string][]Element{"+": c.AddElements, "-": c.RemoveElements} {
		for _, e := range elements {
			set, _, _ := strings.Cut(e.Set, "-")
			parts = append(parts, fmt.Sprintf("%s%s:%s", sign, set, e.Address))
		}
	}
	slices.Sort(parts)
	for _, address := range c.Released {
		parts = append(parts, "released:"+address.String())
	}
	if len(c.AddSets)+len(c.RemoveSets)+len(c.AddChains)+len(c.RemoveChains) > 0 {
		parts = append(parts, fmt.Sprintf("sets+%d-%d chains+%d-%d", len(c.AddSets), len(c.RemoveSets), len(c.AddChains), len(c.RemoveChains)))
	}
	return strings.Join(parts, " ")
}

func TestAChangeHoldsOnlyWhatHasChanged(t *testing.T) {
	c := New()
	remote := func(name, app string, addresses ...string) func() {
		return func() { c.SetRemotePod("shop", name, pod("shop", app, addresses...)) }
	}
	for _, step := range []struct {
		what string
		edit func()
		want string
	}{
		{"a policy that selects no local pod", func() { c.SetPolicy("shop", "p", policy(t, "shop", "p", fromClients)) }, ""},
		{"a peer of it", remote("a", "client", "10.0.2.1"), ""},
		{"a local pod with no address", func() { c.SetLocalPod("shop", "1", pod("shop", "web")) }, ""},
		{"its address", func() { c.SetLocalPod("shop", "1", pod("shop", "web", "10.0.1.1")) },
			"+egress:10.0.1.1 +ingress:10.0.1.1 +peers:10.0.2.1 +pods:10.0.1.1 sets+1-0 chains+3-0"},
		{"a pod like it", func() { c.SetLocalPod("shop", "2", pod("shop", "web", "10.0.1.2")) }, "+egress:10.0.1.2 +ingress:10.0.1.2 +pods:10.0.1.2"},
		{"the same policy again", func() { c.SetPolicy("shop", "p", policy(t, "shop", "p", fromClients)) }, ""},
		{"a pod that is no peer", remote("b", "other", "10.0.2.2"), ""},
		{"its new label", remote("b", "client", "10.0.2.2"), "+peers:10.0.2.2"},
		{"its old label", remote("b", "other", "10.0.2.2"), "-peers:10.0.2.2"},
		{"its end, with connections that may be open", func() { c.SetRemotePod("shop", "b", nil) }, "released:10.0.2.2"},
		{"the next pod at its address", remote("e", "other", "10.0.2.2"), ""},
		{"the end of that pod, which never was a peer", func() { c.SetRemotePod("shop", "e", nil) }, ""},
		{"a second claim to a peer's address", remote("c", "other", "10.0.2.1"), "-peers:10.0.2.1 released:10.0.2.1"},
		{"the end of that claim", func() { c.SetRemotePod("shop", "c", nil) }, "+peers:10.0.2.1"},
		{"a remote claim to a local address", remote("d", "client", "10.0.1.1"), ""},
		{"a peer's new address", remote("a", "client", "10.0.2.9"), "+peers:10.0.2.9 -peers:10.0.2.1 released:10.0.2.1"},
		{"the policy's deletion", func() { c.SetPolicy("shop", "p", nil) },
			"+ingress:10.0.1.1 +ingress:10.0.1.2 -ingress:10.0.1.1 -ingress:10.0.1.2 sets+0-1 chains+1-2"},
	} {
		step.edit()
		if got := summary(c.Changes()); got != step.want {
			t.Errorf("after %s:\n got %s\nwant %s", step.what, got, step.want)
		}
	}
}

func TestAPodWhoseLabelsAreUnknownIsAllowedNothing(t *testing.T) {
	c := New()
	c.SetPolicy("shop", "p", policy(t, "shop", "p", `{policyTypes: [Ingress], ingress: [{from: [{podSelector: {}}]}]}`))
	c.SetLocalPod("shop", "1", pod("shop", "web", "10.0.1.1"))
	c.Changes()
	orphan := pod("shop", "", "10.0.1.2")
	orphan.Unknown = true
	c.SetLocalPod("shop", "2", orphan)
	change := c.Changes()
	if got := summary(change); got != "+egress:10.0.1.2 +ingress:10.0.1.2 +pods:10.0.1.2 sets+0-0 chains+2-0" {
		t.Errorf("got %s", got)
	}
	for _, chain := range change.AddChains {
		if len(chain.Rules) > 0 {
			t.Errorf("its chain accepts something: %+v", chain)
		}
	}
}

func TestOnlyAPolicyOfALocalPodNeedsOtherPods(t *testing.T) {
	for rules, want := range map[string]Needs{
		`ingress: []`: {},
		`ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8}}], ports: [{port: http}]}]`: {},
		`egress: [{ports: [{port: http}]}]`:                                         {Pods: true},
		`ingress: [{from: [{podSelector: {}}]}]`:                                    {Pods: true},
		`ingress: [{from: [{namespaceSelector: {}}]}]`:                              {Pods: true},
		`egress: [{to: [{namespaceSelector: {matchLabels: {a: b}}}]}]`:              {Pods: true, Namespaces: true},
	} {
		c := New()
		c.SetPolicy("shop", "p", policy(t, "shop", "p", `{podSelector: {matchLabels: {app: web}}, policyTypes: [Ingress, Egress], `+rules+`}`))
		for _, step := range []struct {
			pod  *Pod
			want Needs
		}{{pod("shop", "other"), Needs{}}, {pod("shop", "web"), want}, {nil, Needs{}}} {
			if c.SetLocalPod("shop", "1", step.pod); c.Needs() != step.want {
				t.Errorf("%s: needs %+v, want %+v", rules, c.Needs(), step.want)
			}
		}
	}
}

func TestBlocks(t *testing.T) {
	for _, c := range []struct{ cidr, except, want string }{
		{"10.0.0.7/24", "", "[{10.0.0.0 10.0.0.255}]"},
		{"0.0.0.0/0", "0.0.0.0/8 255.0.0.0/8", "[{1.0.0.0 254.255.255.255}]"},
		{"10.0.0.0/24", "10.0.0.16/28 10.0.0.20/32 10.0.0.32/28", "[{10.0.0.0 10.0.0.15} {10.0.0.48 10.0.0.255}]"},
		{"10.0.0.0/24", "10.0.0.0/25 10.0.0.128/25", "[]"},
		{"::/0", "8000::/1 10.0.0.0/8", "[{:: 7fff:ffff:ffff:ffff:ffff:ffff:ffff:ffff}]"},
	} {
		got, err := blockRanges(&networkpolicy.IPBlock{CIDR: c.cidr, Except: strings.Fields(c.except)})
		if err != nil || fmt.Sprint(got) != c.want {
			t.Errorf("%s except %s: got %v, %v; want %s", c.cidr, c.except, got, err, c.want)
		}
	}
}

func TestWhatCannotBeCompiledAllowsNothing(t *testing.T) {
	web, client := pod("shop", "web", "10.0.1.1"), pod("shop", "client", "10.0.2.1")
	connection := Connection{From: End{Pod: client, Address: client.Addresses[0]}, To: End{Pod: web, Address: web.Addresses[0]}, Protocol: TCP, Port: 80}
	for rule, refusal := range map[string]string{
		`{from: [{}]}`:                "",
		`{ports: [{protocol: DCCP}]}`: "",
		`{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.02.0/24]}}]}`:       "ingress rule 1: ipBlock",
		`{from: [` + strings.Repeat("{podSelector: {}},", maxSets+1) + `]}`:     "the limit is 500",
		`{ports: [` + strings.Repeat("{port: 80},", maxEntries) + `{port: 1}]}`: "the limit is 20000",
	} {
		p := policy(t, "shop", "p", `{policyTypes: [Ingress], ingress: [`+rule+`]}`)
		if Decide([]*Policy{p}, Ingress, connection).Allowed() {
			t.Errorf("%.60s allows a connection", rule)
		}
		if (p.Refusal == nil) != (refusal == "") || !strings.Contains(fmt.Sprint(p.Refusal), refusal) {
			t.Errorf("%.60s: the refusal is %v, want %q", rule, p.Refusal, refusal)
		}
	}
}

// BenchmarkChange has 100 of the pods on the node, and 100 namespaces.
func BenchmarkChange(b *testing.B) {
	c := New()
	address := func(i int) string { return netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)}).String() }
	allow := func(namespace string, app, port int) *Policy {
		return policy(b, namespace, fmt.Sprint("p", app), fmt.Sprintf(`{podSelector: {matchLabels: {app: a%d}}, policyTypes: [Ingress],
  ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: a%d}}}], ports: [{port: %d}]}]}`, app, (app+1)%10, port))
	}
	for i := range 10_000 {
		namespace, app := fmt.Sprint("n", i%100), i/100%10
		if p := pod(namespace, fmt.Sprint("a", app), address(i)); i%101 == 0 {
			c.SetLocalPod(namespace, fmt.Sprint(i), p)
		} else {
			c.SetRemotePod(namespace, fmt.Sprint(i), p)
		}
		if i < 1000 {
			c.SetPolicy(namespace, fmt.Sprint("p", app), allow(namespace, app, 80))
		}
	}
	c.Changes()
	b.Run("pod", func(b *testing.B) {
		pods := []*Pod{pod("n1", "a1", address(1)), pod("n1", "a2", address(1))}
		for i := 0; b.Loop(); i++ {
			c.SetRemotePod("n1", "1", pods[i%2])
			c.Changes()
		}
	})
	b.Run("policy", func(b *testing.B) {
		policies := []*Policy{allow("n0", 0, 81), allow("n0", 0, 82)}
		for i := 0; b.Loop(); i++ {
			c.SetPolicy("n0", "p0", policies[i%2])
			c.Changes()
		}
	})
	b.Run("everything", func(b *testing.B) {
		for b.Loop() {
			c.Reset()
			c.Changes()
		}
	})
}
