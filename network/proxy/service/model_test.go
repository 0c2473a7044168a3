package service_test

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"sigs.k8s.io/yaml"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
	"keelson/network/proxy/service/servicetest"
)

// describe prints a frontend, leaving out what is zero.
func describe(f service.Frontend) string {
	text := fmt.Sprint(f.Service, " ", f.Kind, " ", f.Address)
	for i, backends := range [][]service.Backend{f.Backends, f.InCluster, f.Serving} {
		if len(backends) > 0 {
			text += []string{" to", " in-cluster", " serving"}[i]
		}
		for _, b := range backends {
			text += " " + b.AddrPort().String()
			if b.Hairpin {
				text += "*"
			}
		}
	}
	for i, has := range []bool{f.LocalPolicy, f.Drop, f.Rejects(), f.Affinity > 0, len(f.SourceRanges) > 0} {
		if has {
			text += " " + []string{"local", "drop", "reject", f.Affinity.String(), fmt.Sprint(f.SourceRanges)}[i]
		}
	}
	return text
}

func decode[T any](t *testing.T, text string) *T {
	t.Helper()
	object := new(T)
	if err := yaml.UnmarshalStrict([]byte("{"+text+"}"), object); err != nil {
		t.Fatal(err)
	}
	return object
}

func setService(t *testing.T, model *service.Model, name, text string) {
	t.Helper()
	svc := decode[v1.Service](t, text)
	svc.Namespace, svc.Name = "ns", name
	model.SetService(svc)
}

func setSlice(t *testing.T, model *service.Model, owner, name, text string) {
	t.Helper()
	slice := decode[discoveryv1.EndpointSlice](t, text)
	slice.Namespace, slice.Name, slice.Labels = "ns", name, map[string]string{discoveryv1.LabelServiceName: owner}
	model.SetSlice(slice)
}

const (
	plain   = "clusterIP: 10.96.0.1, ports: [{port: 80}]"
	v4      = "addressType: IPv4, ports: [{port: 8}], endpoints: "
	here    = "{addresses: [10.0.0.1], nodeName: here"
	there   = "{addresses: [10.0.0.2], nodeName: there"
	leaving = ", conditions: {ready: false, serving: true, terminating: true}}"
	unready = ", conditions: {ready: false, serving: false}}"
	east    = "forZones: [{name: east}]"
	west    = "forZones: [{name: west}]"
	lb      = "type: LoadBalancer, clusterIP: 10.96.0.1, ports: [{port: 80, nodePort: 30080}]"
	ingress = ", status: {loadBalancer: {ingress: [{ip: 192.0.2.1}, {ip: 192.0.2.2, ipMode: Proxy}, {hostname: lb.example}]}}"
)

func TestWhatAServiceMeans(t *testing.T) {
	const vip = "ns/s ClusterIP 10.96.0.1:80/tcp "
	for _, c := range []struct {
		name, service string
		slices, want  []string
	}{
		{"headless", "spec: {clusterIP: None, ports: [{port: 80}]}", []string{v4 + "[" + here + "}]"}, nil},
		{"ExternalName", "spec: {type: ExternalName, " + plain + "}", nil, nil},
		{"another proxy's", "metadata: {labels: {service.kubernetes.io/service-proxy-name: ''}}, spec: {" + plain + "}", nil, nil},
		{"no endpoints", "spec: {" + plain + "}", []string{v4 + "[" + here + unready + "]", "addressType: FQDN"}, []string{vip + "reject"}},
		{"an endpoint in two slices counts once", "spec: {" + plain + "}",
			[]string{v4 + "[" + there + "}, " + here + "}]", v4 + "[" + there + "}, {addresses: [10.0.0.03]}]"},
			[]string{vip + "to 10.0.0.1:8* 10.0.0.2:8 10.0.0.3:8*"}},
		{"ready endpoints first", "spec: {" + plain + "}", []string{v4 + "[" + here + leaving + ", " + there + "}]"}, []string{vip + "to 10.0.0.2:8"}},
		{"then those that serve while they terminate", "spec: {" + plain + "}", []string{v4 + "[" + here + leaving + ", " + there + unready + "]"}, []string{vip + "to 10.0.0.1:8*"}},
		{"named ports differ by slice", "spec: {clusterIP: 10.96.0.1, ports: [{name: a, port: 80}, {name: b, port: 53, protocol: UDP}, {name: c, port: 9, protocol: SCTP}]}",
			[]string{
				"addressType: IPv4, ports: [{name: a, port: 1}, {name: b, port: 2, protocol: UDP}, {name: c, port: 4}], endpoints: [" + there + "}, " + here + leaving + "]",
				"addressType: IPv4, ports: [{name: a, port: 3}, {name: b, protocol: UDP}], endpoints: [" + there + "}]",
			}, []string{
				"ns/s:c ClusterIP 10.96.0.1:9/sctp reject",
				"ns/s:b ClusterIP 10.96.0.1:53/udp to 10.0.0.2:2 serving 10.0.0.1:2* 10.0.0.2:2",
				"ns/s:a ClusterIP 10.96.0.1:80/tcp to 10.0.0.2:1 10.0.0.2:3",
			}},
		{"dual stack", "spec: {clusterIP: 10.96.0.1, clusterIPs: [10.96.0.1, 'fd00::1'], ports: [{port: 80, nodePort: 30080}]}",
			[]string{"addressType: IPv6, ports: [{port: 8}], endpoints: [{addresses: ['fd01::2'], nodeName: there}]"},
			[]string{"ns/s NodePort 0.0.0.0:30080/tcp reject", vip + "reject", "ns/s NodePort [::]:30080/tcp to [fd01::2]:8", "ns/s ClusterIP [fd00::1]:80/tcp to [fd01::2]:8"}},
		{"an external IP needs a cluster IP of its family", "spec: {externalIPs: [192.0.2.9, 'fd02::9'], " + plain + "}", nil,
			[]string{vip + "reject", "ns/s ExternalIP 192.0.2.9:80/tcp reject"}},
		{"affinity", "spec: {sessionAffinity: ClientIP, " + plain + "}", nil, []string{vip + "reject 3h0m0s"}},
		{"internal Local", "spec: {internalTrafficPolicy: Local, " + plain + "}", []string{v4 + "[" + here + leaving + ", " + there + "}]"}, []string{vip + "to 10.0.0.1:8* local"}},
		{"internal Local, with endpoints elsewhere", "spec: {internalTrafficPolicy: Local, " + plain + "}", []string{v4 + "[" + there + "}]"}, []string{vip + "local drop"}},
		{"internal Local, with none", "spec: {internalTrafficPolicy: Local, " + plain + "}", nil, []string{vip + "local reject"}},
		{"external Local", "spec: {externalTrafficPolicy: Local, healthCheckNodePort: 31000, " + lb + "}" + ingress, []string{v4 + "[" + here + "}, " + there + "}]"}, []string{
			"ns/s NodePort 0.0.0.0:30080/tcp to 10.0.0.1:8* in-cluster 10.0.0.1:8* 10.0.0.2:8 local",
			"ns/s HealthCheck 0.0.0.0:31000/tcp to 10.0.0.1:0*",
			vip + "to 10.0.0.1:8* 10.0.0.2:8",
			"ns/s LoadBalancer 192.0.2.1:80/tcp to 10.0.0.1:8* in-cluster 10.0.0.1:8* 10.0.0.2:8 local",
		}},
		{"a terminating endpoint fails the health check and still serves", "spec: {externalTrafficPolicy: Local, healthCheckNodePort: 31000, " + lb + "}", []string{v4 + "[" + here + leaving + "]"}, []string{
			"ns/s NodePort 0.0.0.0:30080/tcp to 10.0.0.1:8* in-cluster 10.0.0.1:8* local", "ns/s HealthCheck 0.0.0.0:31000/tcp", vip + "to 10.0.0.1:8*",
		}},
		{"source ranges that hold the node", "spec: {loadBalancerSourceRanges: [' 172.16.1.7/24', 172.16.0.0/16, 'fd00::/8'], " + lb + "}" + ingress, nil, []string{
			"ns/s NodePort 0.0.0.0:30080/tcp reject", vip + "reject", "ns/s LoadBalancer 192.0.2.1:80/tcp reject [172.16.0.0/16 192.0.2.1/32]",
		}},
		{"a bad source range closes the load balancer", "spec: {loadBalancerSourceRanges: [office], " + lb + "}" + ingress, nil, []string{
			"ns/s NodePort 0.0.0.0:30080/tcp reject", vip + "reject",
		}},
		{"zone hints", "spec: {" + plain + "}", []string{v4 + "[" + here + ", hints: {" + west + "}}, " + there + ", hints: {" + east + "}}]"}, []string{vip + "to 10.0.0.2:8"}},
		{"zone hints on only some", "spec: {" + plain + "}", []string{v4 + "[" + here + "}, " + there + ", hints: {" + east + "}}]"}, []string{vip + "to 10.0.0.1:8* 10.0.0.2:8"}},
		{"zone hints that all point away", "spec: {" + plain + "}", []string{v4 + "[" + there + ", hints: {" + west + "}}]"}, []string{vip + "to 10.0.0.2:8"}},
		{"node hints before zone hints", "spec: {" + plain + "}",
			[]string{v4 + "[" + here + ", hints: {forNodes: [{name: here}], " + east + "}}, " + there + ", hints: {forNodes: [{name: there}], " + east + "}}]"},
			[]string{vip + "to 10.0.0.1:8*"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			model := service.NewModel("here")
			model.SetNode(service.Node{Zone: "east", IPs: []netip.Addr{netip.MustParseAddr("172.16.0.5")}})
			setService(t, model, "s", c.service)
			for i, slice := range c.slices {
				setSlice(t, model, "s", fmt.Sprint(i), slice)
			}
			var got []string
			for _, f := range model.Advance().Changed {
				got = append(got, describe(f))
			}
			if diff := cmp.Diff(c.want, got); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

func TestAnExternalIPCannotCaptureAClusterIP(t *testing.T) {
	model := service.NewModel("here")
	setService(t, model, "a", "spec: {clusterIP: 10.96.0.2, externalIPs: [10.96.0.1], ports: [{port: 80}]}")
	model.Advance()
	setService(t, model, "b", "spec: {"+plain+"}")
	change := model.Advance()
	if len(change.Changed) != 1 || change.Changed[0].Service != "ns/b" {
		t.Errorf("got %v, want the address to go to ns/b", change.Changed)
	}
	if got := fmt.Sprint(change.Conflicts); !strings.Contains(got, "ExternalIP 10.96.0.1:80/tcp is in use by ns/b") || change.Conflicts[0].Service != "ns/a" {
		t.Errorf("got problems %s", got)
	}
	model.RemoveService("ns", "b")
	if change := model.Advance(); len(change.Changed) != 1 || change.Changed[0].Service != "ns/a" || len(change.Removed) != 0 {
		t.Errorf("got %+v, want the address to go back to ns/a", change)
	}
}

func TestChangesAddUpToTheWholeInAnyOrder(t *testing.T) {
	for seed := range uint64(30) {
		cluster, model := servicetest.NewCluster(seed, []ipfamily.Family{ipfamily.IPv4, ipfamily.IPv6}), service.NewModel(servicetest.NodeName)
		sum := map[service.Address]service.Frontend{}
		for step := range 50 {
			cluster.Mutate(model)
			change := model.Advance()
			for _, address := range change.Removed {
				if _, had := sum[address]; !had {
					t.Fatalf("seed %d, step %d: %s was removed, and was not there", seed, step, address)
				}
				delete(sum, address)
			}
			for _, f := range change.Changed {
				if f.Equal(sum[f.Address]) {
					t.Fatalf("seed %d, step %d: %s was reported, and did not change", seed, step, f.Address)
				}
				sum[f.Address] = f
			}
			got := slices.SortedFunc(maps.Values(sum), func(a, b service.Frontend) int { return a.Compare(b.Address) })
			if want := cluster.Model(got).All(); !slices.EqualFunc(got, want, service.Frontend.Equal) {
				t.Fatalf("seed %d, step %d: the changes add up to\n%v\nwant\n%v", seed, step, got, want)
			}
		}
	}
}

func TestTheCostOfAChangeDoesNotDependOnOtherServices(t *testing.T) {
	allocations := func(services int) float64 {
		model := service.NewModel("here")
		for i := range services {
			setService(t, model, fmt.Sprint("s", i), fmt.Sprintf("spec: {clusterIP: 10.96.%d.%d, ports: [{port: 80}]}", i/256, i%256))
		}
		model.Advance()
		svc := decode[v1.Service](t, "metadata: {namespace: ns, name: s0}, spec: {clusterIP: 10.96.0.0, ports: [{port: 80}]}")
		return testing.AllocsPerRun(20, func() {
			svc.Spec.Ports[0].Port++
			model.SetService(svc)
			model.Advance()
		})
	}
	if few, many := allocations(10), allocations(500); many > 2*few {
		t.Errorf("a change takes %v allocations among 10 Services, and %v among 500", few, many)
	}
}
