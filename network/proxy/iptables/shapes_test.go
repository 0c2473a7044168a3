package iptables_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

// A shape is some Services that are alike.
type shape struct {
	services, ports int
	// local endpoints are on this node; remote ones are on another.
	local, remote                                    int
	externalIPs, balancers, ranges                   int
	nodePort, affinity, internalLocal, externalLocal bool
}

// stockRules is how many nat rules kube-proxy 1.34 writes for a shape, without the one
// that counts a NodePort's connections on localhost where the kernel has nfacct.
func (s shape) stockRules(detectsPods bool) int {
	count := func(is bool) int { return map[bool]int{true: 1}[is] }
	all, external := s.local+s.remote, s.externalIPs+s.balancers+count(s.nodePort)
	if all == 0 {
		return 0
	}
	rules, picked, reachable := external, 0, 0
	if !s.internalLocal || s.local > 0 {
		rules += 1 + count(detectsPods)
	}
	if external > 0 && s.externalLocal {
		rules += count(detectsPods) + 2 + count(s.local > 0)
	} else if external > 0 {
		rules += 2
	}
	if s.balancers > 0 && s.ranges > 0 {
		rules += s.ranges + s.balancers + 1 // the first range holds the node, so each balancer's address is allowed too
	}
	if s.internalLocal || external > 0 && s.externalLocal {
		picked, reachable = s.local, s.local
	}
	if !s.internalLocal || external > 0 {
		picked, reachable = picked+all, all
	}
	return s.services * s.ports * (rules + picked*(1+count(s.affinity)) + 2*reachable)
}

// test/suites/services has the same shapes, and checks these counts against a real kube-proxy.
func TestTheFormulaGivesWhatKubeProxyWrites(t *testing.T) {
	for s, want := range map[shape]int{
		{services: 2, ports: 1, local: 1, remote: 49, externalIPs: 20}:                                             348,
		{services: 3, ports: 2, local: 1, affinity: true}:                                                          36,
		{services: 1, ports: 2, local: 2, remote: 3, balancers: 3, ranges: 4, externalLocal: true, affinity: true}: 82,
		{services: 1, ports: 1, remote: 2, externalIPs: 2, internalLocal: true, externalLocal: true}:               11,
		{services: 1, ports: 1, local: 1, remote: 2, internalLocal: true}:                                          5,
		{services: 1, ports: 1, local: 1, remote: 1, nodePort: true}:                                               11,
		{services: 1, ports: 1, externalIPs: 2}:                                                                    0,
	} {
		if got := s.stockRules(true); got != want {
			t.Errorf("%+v: got %d, want %d", s, got, want)
		}
	}
}

// frontends gives each Service addresses of its own, scattered as an allocator scatters them.
func frontends(random *rand.Rand, family ipfamily.Family, shapes ...shape) []service.Frontend {
	taken, nodePort := map[netip.Addr]bool{}, int32(1000)
	fresh := func(subnet byte) string {
		for {
			bytes := dataplanetest.IP(family, subnet, 0).AsSlice()
			bytes[len(bytes)-2], bytes[len(bytes)-1] = byte(random.Uint32()), byte(random.Uint32())
			if ip, _ := netip.AddrFromSlice(bytes); !taken[ip] {
				taken[ip] = true
				return ip.String()
			}
		}
	}
	policy := map[bool]string{true: "Local", false: "Cluster"}
	model, nodeIP := service.NewModel("here"), dataplanetest.IP(family, dataplanetest.LinkSubnet, 1)
	model.SetNode(service.Node{IPs: []netip.Addr{nodeIP}})
	for i, s := range shapes {
		for j := range s.services {
			name, clusterIP := fmt.Sprint("s", i, "-", j), fresh(dataplanetest.ServiceSubnet)
			meta := metav1.ObjectMeta{Namespace: "shop", Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name}}
			svc := &v1.Service{ObjectMeta: meta, Spec: v1.ServiceSpec{
				Type: v1.ServiceTypeLoadBalancer, ClusterIP: clusterIP, ClusterIPs: []string{clusterIP},
				InternalTrafficPolicy: new(v1.ServiceInternalTrafficPolicy(policy[s.internalLocal])),
				ExternalTrafficPolicy: v1.ServiceExternalTrafficPolicy(policy[s.externalLocal]),
			}}
			slice := &discoveryv1.EndpointSlice{ObjectMeta: meta, AddressType: discoveryv1.AddressType(family.String())}
			if s.affinity {
				svc.Spec.SessionAffinity = v1.ServiceAffinityClientIP
				svc.Spec.SessionAffinityConfig = &v1.SessionAffinityConfig{ClientIP: &v1.ClientIPConfig{TimeoutSeconds: new(int32(60))}}
			}
			for k := range s.ports {
				port := v1.ServicePort{Name: fmt.Sprint("p", k), Protocol: []v1.Protocol{"TCP", "UDP", "SCTP"}[k%3], Port: int32(80 + k)}
				if s.nodePort {
					nodePort++
					port.NodePort = nodePort
				}
				svc.Spec.Ports = append(svc.Spec.Ports, port)
				slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &port.Name, Protocol: &port.Protocol, Port: &port.Port})
			}
			for k := range s.local + s.remote {
				node := map[bool]string{true: "here", false: "there"}[k < s.local]
				slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{fresh(dataplanetest.PodSubnet)}, NodeName: &node})
			}
			for range s.externalIPs {
				svc.Spec.ExternalIPs = append(svc.Spec.ExternalIPs, fresh(201))
			}
			for range s.balancers {
				svc.Status.LoadBalancer.Ingress = append(svc.Status.LoadBalancer.Ingress, v1.LoadBalancerIngress{IP: fresh(202)})
			}
			for k := range byte(s.ranges) {
				ip := dataplanetest.IP(family, dataplanetest.LinkSubnet, 1+k)
				svc.Spec.LoadBalancerSourceRanges = append(svc.Spec.LoadBalancerSourceRanges, netip.PrefixFrom(ip, ip.BitLen()).String())
			}
			model.SetService(svc)
			model.SetSlice(slice)
		}
	}
	model.Advance()
	return model.All()
}

// fakePrograms fakes a release of iptables on an empty kernel. The function that it
// returns reads and clears the input that a family's iptables-restore has been given.
func fakePrograms(t *testing.T, version string) (take func(ipfamily.Family) string) {
	folder := t.TempDir()
	names := map[ipfamily.Family]string{ipfamily.IPv4: "iptables", ipfamily.IPv6: "ip6tables"}
	for _, name := range names {
		for suffix, script := range map[string]string{"": "echo " + name + " '" + version + "'", "-save": "", "-restore": `cat >>"$0.input"`} {
			must(t, os.WriteFile(filepath.Join(folder, name+suffix), []byte("#!/bin/sh\n"+script+"\n"), 0o755))
		}
	}
	t.Setenv("PATH", folder+":"+os.Getenv("PATH"))
	return func(family ipfamily.Family) string {
		path := filepath.Join(folder, names[family]+"-restore.input")
		defer func() { must(t, os.WriteFile(path, nil, 0o600)) }()
		return readFile(t, path)
	}
}

func families() []ipfamily.Family {
	if _, err := os.Stat("/proc/sys/net/ipv6"); err != nil {
		return []ipfamily.Family{ipfamily.IPv4}
	}
	return []ipfamily.Family{ipfamily.IPv4, ipfamily.IPv6}
}

// natChains returns the rules of the last transaction on the nat table, by chain.
func natChains(script string) (chains map[string][]string, count int) {
	chains = map[string][]string{}
	script, _, _ = strings.Cut(script[strings.LastIndex(script, "*nat\n"):], "COMMIT\n")
	for line := range strings.Lines(script) {
		if words := strings.SplitN(strings.TrimSpace(line), " ", 3); words[0] == "-A" || words[0] == "-I" {
			chains[words[1]] = append(chains[words[1]], words[2])
			count++
		}
	}
	return chains, count
}

func randomShapes(random *rand.Rand) (shapes []shape) {
	size := func(most int) int { return []int{0, 1, 1, 2, random.IntN(most)}[random.IntN(5)] }
	coin := func() bool { return random.IntN(2) == 0 }
	for wanted := 1 + random.IntN(3); len(shapes) < wanted; {
		s := shape{1 + size(100), 1 + size(40), size(50), size(50), size(200), size(30), size(30), coin(), coin(), coin(), coin()}
		if s.stockRules(true) < 5000 && s.services*s.ports*(s.externalIPs+s.balancers) < 2000 {
			shapes = append(shapes, s)
		}
	}
	return shapes
}

func TestNoShapeHasMoreNATRulesThanUnderKubeProxy(t *testing.T) {
	take := fakePrograms(t, "v1.8.9 (legacy)")
	// With no Service kube-proxy has 8 rules, and the roots of the trees add 5.
	const fixed = 8 + 5
	cases := [][]shape{
		{{services: 10, ports: 1, local: 500, externalIPs: 20}},
		{{services: 1, ports: 1, local: 1, externalIPs: 1000}},
		{{services: 1000, ports: 1, local: 1, nodePort: true, externalLocal: true, affinity: true}},
	}
	for seed := range uint64(60) {
		cases = append(cases, randomShapes(rand.New(rand.NewPCG(seed, 0))))
	}
	for seed, shapes := range cases {
		settings, family, detectsPods := dataplanetest.Settings(), families()[seed%len(families())], seed%3 > 0
		if !detectsPods {
			settings.Pods = service.PodTraffic{}
		}
		must(t, iptables.New(settings).Replace(t.Context(), frontends(rand.New(rand.NewPCG(uint64(seed), 1)), family, shapes...)))
		stock := 0
		for _, s := range shapes {
			stock += s.stockRules(detectsPods)
		}
		if _, got := natChains(take(family)); got-fixed > stock || stock > 0 && got < fixed {
			t.Errorf("%s, %+v: %d rules for Services, and kube-proxy has %d", family, shapes, got-fixed, stock)
		}
	}
}

// follow walks a packet through a tree. It returns the rule of its frontend, and how many rules it passed.
func follow(chains map[string][]string, chain string, to service.Address) (found string, rules int) {
	for _, rule := range chains[chain] {
		rules++
		matches, words := true, strings.Fields(rule)
		for i := 1; i < len(words) && matches; i++ {
			switch value := words[i]; words[i-1] {
			case "-d":
				prefix, err := netip.ParsePrefix(value)
				matches = err == nil && prefix.Contains(to.IP) || value == to.IP.String()
			case "-p":
				matches = value == to.Protocol.String()
			case "--dport":
				ends := strings.Split(value, ":")
				low, _ := strconv.Atoi(ends[0])
				high, _ := strconv.Atoi(ends[len(ends)-1])
				matches = low <= int(to.Port) && int(to.Port) <= high
			}
		}
		if matches && strings.Contains(rule, "--comment") {
			return rule, rules
		} else if matches {
			found, more := follow(chains, words[len(words)-1], to)
			if rules += more; found != "" {
				return found, rules
			}
		}
	}
	return "", rules
}

func TestAConnectionTraversesFewRulesAndAChangeWritesFew(t *testing.T) {
	take := fakePrograms(t, "v1.8.9 (legacy)")
	for _, family := range families() {
		all := frontends(rand.New(rand.NewPCG(1, 1)), family,
			shape{services: 8000, ports: 1, remote: 1}, shape{services: 2000, ports: 1, remote: 1, nodePort: true, balancers: 1},
			shape{services: 1, ports: 600, remote: 1})
		dataplane := iptables.New(dataplanetest.Settings())
		must(t, dataplane.Replace(t.Context(), all))
		chains, _ := natChains(take(family))
		most := 0
		for _, f := range all {
			root := map[bool]string{false: "KEELSON-ADDR", true: "KEELSON-PORT"}[f.OnNode()]
			rule, met := follow(chains, root, f.Address)
			if most = max(most, met); !strings.Contains(rule, `"`+f.Service+" ") {
				t.Fatalf("%s of %s comes to %q", f.Address, f.Service, rule)
			}
		}
		if t.Logf("%s: a connection meets at most %d rules", family, most); most > 100 {
			t.Errorf("%s: a connection meets %d rules", family, most)
		}
		for i := 0; i < len(all); i += len(all) / 5 {
			must(t, dataplane.Update(t.Context(), nil, []service.Address{all[i].Address}))
			must(t, dataplane.Update(t.Context(), all[i:i+1], nil))
			if script := take(family); strings.Count(script, "\n-A") > 150 {
				t.Errorf("removing and adding %s wrote %d rules", all[i].Address, strings.Count(script, "\n-A"))
			}
		}
	}
}

// Whoever can set an external IP could otherwise nest more chains than the kernel takes, and fail every sync.
func TestAddressesThatDifferAtEveryBitAreServed(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		network := dataplanetest.NewNetwork(t)
		family := network.Families[len(network.Families)-1]
		var all []service.Frontend
		base := dataplanetest.IP(family, dataplanetest.ServiceSubnet, 0)
		for bit := 16; bit < base.BitLen(); bit++ {
			bytes := base.AsSlice()
			bytes[bit/8] ^= 0x80 >> (bit % 8)
			ip, _ := netip.AddrFromSlice(bytes)
			for port := range uint16(3) {
				backends := []service.Backend{network.A.Backend(family)}
				all = append(all, service.Frontend{
					Address: service.Address{IP: ip, Port: 80 + port, Protocol: service.TCP}, Kind: service.LoadBalancer, Service: fmt.Sprint("shop/s", len(all)),
					LocalPolicy: true, Backends: backends, InCluster: []service.Backend{network.B.Backend(family)},
					SourceRanges: []netip.Prefix{netip.PrefixFrom(network.Outside.IP(family), base.BitLen())},
				})
			}
		}
		must(t, n.open(dataplanetest.Settings()).Replace(t.Context(), all))
		for _, f := range all {
			if reply, err := network.Outside.Request(f.Address, dataplanetest.Timeout); err != nil || reply.Server != "a" {
				t.Fatalf("%s: got %v, %v", f.Address, reply, err)
			}
		}
	})
}

func TestRulesHaveOnlyFormsThatOldReleasesWrite(t *testing.T) {
	take := fakePrograms(t, "v1.8.9 (legacy)")
	// make test-old-iptables has run each of these. A new one must pass there first.
	known := regexp.MustCompile(`^(-[AIdsipmjg]|--(dport|comment|ctstate|mark|or-mark|xor-mark|random-fully|src-type|dst-type|` +
		`mode|probability|to-destination|name|set|update|seconds|reap|reject-with))$`)
	for _, family := range families() {
		all := frontends(rand.New(rand.NewPCG(1, 1)), family, shape{services: 50, ports: 1, nodePort: true},
			shape{services: 20, ports: 20, local: 2, remote: 1, balancers: 2, ranges: 2, nodePort: true, affinity: true, externalLocal: true})
		must(t, iptables.New(dataplanetest.Settings()).Replace(t.Context(), all))
		for line := range strings.Lines(take(family)) {
			words := strings.Fields(line)
			if len(words) == 0 {
				t.Fatal("iptables-nft 1.8.4 stops at an empty line")
			} else if words[0] != "-A" && words[0] != "-I" {
				continue
			}
			for i, word := range words {
				if strings.HasPrefix(word, "-") && !known.MatchString(word) {
					t.Fatalf("%s is not known to work: %s", word, line)
				}
				if word == "-d" || word == "-s" {
					_, notAddress := netip.ParseAddr(words[i+1])
					if prefix, err := netip.ParsePrefix(words[i+1]); notAddress != nil && (err != nil || prefix != prefix.Masked()) {
						t.Fatalf("%s is neither an address nor a CIDR: %s", words[i+1], line)
					}
				}
			}
		}
	}
}
