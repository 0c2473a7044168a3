package guards

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/labtest"
)

// The API server refuses these pods, so only a manifest can bring them to a node.
func TestManifestWithAStrayPathOrLineIsRefused(t *testing.T) {
	f := parallel(t)
	c := f.canary()
	outside := "a/" + strings.Repeat("../", 12) + c.file[1:]
	item := fmt.Sprintf("{items: [{path: %q, fieldRef: {fieldPath: metadata.name}}]}", outside)
	cases := map[string]struct{ more, field string }{
		"downward":  {"  volumes: [{name: v, downwardAPI: " + item + "}]\n", "volumes[0].downwardAPI.items[0].path"},
		"projected": {"  volumes: [{name: v, projected: {sources: [{downwardAPI: " + item + "}]}}]\n", "sources[0].downwardAPI.items[0].path"},
		"subpath":   {fmt.Sprintf("    volumeMounts: [{name: v, mountPath: /v, subPath: %q}]\n  volumes: [{name: v}]\n", outside), "volumeMounts[0].subPath"},
		"volume":    {fmt.Sprintf("  volumes: [{name: %q}]\n", outside), "volumes[0].name"},
		"container": {fmt.Sprintf("  - {name: %q, image: none}\n", outside), "containers[1].name"},
		"alias":     {`  hostAliases: [{ip: 192.0.2.1, hostnames: ["db\n192.0.2.2 bank"]}]`, "hostAliases[0].hostnames[0]"},
		"address":   {`  hostAliases: [{ip: "192.0.2.1 db\n192.0.2.2", hostnames: [bank]}]`, "hostAliases[0].ip"},
		"search":    {`  dnsConfig: {searches: ["a\nnameserver 192.0.2.2"]}`, "dnsConfig.searches[0]"},
		"hostname":  {`  hostname: "a\n192.0.2.2 bank"`, "spec.hostname"},
	}
	fields := map[string]string{}
	for name, bad := range cases {
		file := f.manifestFile(name)
		f.Must(node.WriteFile(f.Ctx, file, f.manifest(name, bad.more), 0o644))
		fields[file] = bad.field
	}
	for file, field := range fields {
		f.awaitLog(file, field)
	}
	f.Eventually("the node to list its pods", func() error {
		pods, err := f.proxied("pods")
		f.Must(labtest.Want(!strings.Contains(pods, f.NS), "the node has taken one of the pods: %s", pods))
		return err
	})
	c.assertUntouched()
}

func TestLineBreaksThatTheAPIAcceptsAddNoLine(t *testing.T) {
	f := parallel(t)
	resolver := f.once("resolver", "true")
	resolver.Spec.DNSConfig = &v1.PodDNSConfig{Options: []v1.PodDNSConfigOption{{Name: "ndots", Value: new("2\nnameserver 192.0.2.2")}}}
	f.Create(resolver)

	reader := f.once("reader", "grep role /shared/annotations")
	reader.Annotations = map[string]string{"note": "x\"\nrole=\"admin"}
	reader.Spec.Volumes[0].VolumeSource = v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{
		Items: []v1.DownwardAPIVolumeFile{{Path: "annotations", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.annotations"}}},
	}}
	f.Create(reader)

	f.awaitRefusal(resolver.Name, "dnsConfig.options")
	f.AwaitEnd(reader.Name, v1.PodSucceeded)
	if got, want := f.Logs(reader.Name, v1.PodLogOptions{}), `note="x\"\nrole=\"admin"`+"\n"; got != want {
		t.Errorf("the file of annotations has %q, want %q", got, want)
	}
}

// Of all that a Service puts in rules, the API lets only a source range hold a line break.
func TestSourceRangeWithLineBreaksBecomesOneRule(t *testing.T) {
	f := parallel(t)
	services := f.Client.CoreV1().Services(f.NS)
	service, err := services.Create(f.Ctx, &v1.Service{ObjectMeta: metav1.ObjectMeta{Name: "web"}, Spec: v1.ServiceSpec{
		Type: v1.ServiceTypeLoadBalancer, Ports: []v1.ServicePort{{Port: 80}}, LoadBalancerSourceRanges: []string{"\n198.51.100.0/24\r\n"},
	}}, metav1.CreateOptions{})
	f.Must(err)
	_, err = f.Client.DiscoveryV1().EndpointSlices(f.NS).Create(f.Ctx, &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: "web", Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
		AddressType: discoveryv1.AddressTypeIPv4, Endpoints: []discoveryv1.Endpoint{{Addresses: []string{node.IP}}},
		Ports: []discoveryv1.EndpointPort{{Port: new(int32(80))}},
	}, metav1.CreateOptions{})
	f.Must(err)
	service.Status.LoadBalancer.Ingress = []v1.LoadBalancerIngress{{IP: "192.0.2.10"}}
	_, err = services.UpdateStatus(f.Ctx, service, metav1.UpdateOptions{})
	f.Must(err)
	f.Eventually("a rule for the range", func() error {
		rules := f.On(node, "iptables-save")
		return labtest.Want(strings.Contains(rules, "-s 198.51.100.0/24 "), "the rules are:\n%s", rules)
	})
}
