package service_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// A conflictTest runs Services that claim 192.0.2.1:30080/tcp, which is also an address of the node.
type conflictTest struct {
	*testing.T
	model  *service.Model
	kernel map[service.Address]service.Frontend
}

const (
	nothing    = "spec: {clusterIP: CLUSTER, ports: [{port: 30080}]}"
	external   = "spec: {clusterIP: CLUSTER, externalIPs: [192.0.2.1], ports: [{port: 30080}]}"
	balanced   = "spec: {clusterIP: CLUSTER, type: LoadBalancer, ports: [{port: 30080}]}, status: {loadBalancer: {ingress: [{ip: 192.0.2.1}]}}"
	onNodePort = "spec: {clusterIP: CLUSTER, type: NodePort, ports: [{port: 80, nodePort: 30080}]}"
)

func newConflictTest(t *testing.T) *conflictTest {
	c := &conflictTest{t, service.NewModel("here"), map[service.Address]service.Frontend{}}
	c.model.SetNode(service.Node{NodePortIPs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}})
	return c
}

func (c *conflictTest) set(name string, year int, text string) {
	text = strings.Replace(text, "CLUSTER", fmt.Sprint("10.96.0.", name[0]), 1)
	setService(c.T, c.model, name, fmt.Sprintf("metadata: {uid: %s%d, creationTimestamp: '%[2]d-01-01T00:00:00Z'}, %s", name, year, text))
}

func (c *conflictTest) endpoints(name string) {
	setSlice(c.T, c.model, name, name, v4+"["+there+"}]")
}

// goesTo checks who gets the address's traffic, and which Services get a new conflict.
func (c *conflictTest) goesTo(want string, reported ...string) {
	c.Helper()
	change := c.model.Advance()
	for _, address := range change.Removed {
		delete(c.kernel, address)
	}
	for _, f := range change.Changed {
		c.kernel[f.Address] = f
	}
	f, ok := c.kernel[service.Address{IP: netip.MustParseAddr("192.0.2.1"), Port: 30080, Protocol: service.TCP}]
	if !ok {
		f = c.kernel[service.Address{IP: ipfamily.IPv4.Any(), Port: 30080, Protocol: service.TCP}]
	}
	var losers []string
	for _, conflict := range change.Conflicts {
		losers = append(losers, strings.TrimPrefix(conflict.Service, "ns/"))
	}
	if f.Service != "ns/"+want || !slices.Equal(losers, reported) {
		c.Errorf("it goes to %q and %v are told, want ns/%s and %v", f.Service, losers, want, reported)
	}
}

func TestALaterClaimTakesNoAddressFromAServiceThatServesOnIt(t *testing.T) {
	for name, claims := range map[string][2]string{
		"external IPs": {external, external}, "load balancers": {balanced, balanced},
		"a load balancer comes": {external, balanced}, "an external IP comes": {balanced, external},
		"a NodePort is there": {onNodePort, external}, "a NodePort comes": {external, onNodePort},
	} {
		t.Run(name, func(t *testing.T) {
			// The later claimant is the older Service, and first by name.
			c := newConflictTest(t)
			c.set("a", 2020, nothing)
			c.set("z", 2021, claims[0])
			c.endpoints("z")
			c.goesTo("z")
			c.set("a", 2020, claims[1])
			c.goesTo("z", "a")
			c.endpoints("a")
			c.goesTo("z")
			c.set("z", 2021, claims[0])
			c.goesTo("z")

			restarted := newConflictTest(t)
			var kernel []service.Listing
			for address, f := range c.kernel {
				kernel = append(kernel, service.Listing{Address: address, Service: f.Service, Backends: []netip.AddrPort{f.Backends[0].AddrPort()}})
			}
			restarted.set("a", 2020, claims[1])
			restarted.set("z", 2021, claims[0])
			restarted.endpoints("a")
			restarted.endpoints("z")
			restarted.model.RestoreHolders(kernel)
			restarted.goesTo("z", "a")

			c.model.RemoveSlice("ns", "z")
			c.goesTo("a", "z")
			c.endpoints("z")
			c.goesTo("z", "a")
			c.set("z", 2022, claims[0]) // deleted and made again
			c.goesTo("a", "z")
			c.model.RemoveService("ns", "a")
			c.goesTo("z")
		})
	}
}

func TestANewNodeGivesTheAddressToTheOldestServiceWithEndpoints(t *testing.T) {
	c := newConflictTest(t)
	c.set("a", 2022, external)
	c.set("m", 2021, external)
	c.set("z", 2020, external)
	c.endpoints("a")
	c.endpoints("m")
	c.goesTo("m", "a", "z")
}

func TestAnAddressThatServesNoNodePortsIsFreeToClaim(t *testing.T) {
	c := newConflictTest(t)
	c.set("z", 2020, onNodePort)
	c.endpoints("z")
	c.set("a", 2021, external)
	c.goesTo("z", "a")
	c.model.SetNode(service.Node{})
	c.goesTo("a")
}

func TestTheFirstHolderGetsItsAddressBackAfterARestartWithoutEndpoints(t *testing.T) {
	for _, first := range []string{external, onNodePort} {
		for _, contested := range []bool{true, false} {
			c := newConflictTest(t)
			c.set("z", 2021, first)
			c.endpoints("z")
			c.goesTo("z")
			if c.model.RemoveSlice("ns", "z"); contested {
				c.set("a", 2020, external)
				c.endpoints("a")
			}
			for range 2 {
				c.model.Advance()
				var order []service.Claimant
				if text, err := json.Marshal(c.model.Order()); err != nil || json.Unmarshal(text, &order) != nil {
					t.Fatalf("%s: %v", text, err)
				}
				c = newConflictTest(t)
				c.model.RestoreOrder(order)
				c.set("z", 2021, first)
				c.set("a", 2020, external)
				c.endpoints("a")
				c.goesTo("a", "z")
				c.model.RestoreHolders([]service.Listing{{
					Address: service.Address{IP: netip.MustParseAddr("192.0.2.1"), Port: 30080, Protocol: service.TCP},
					Service: "ns/a", Backends: make([]netip.AddrPort, 1),
				}})
			}
			c.goesTo("a")
			c.endpoints("z")
			c.goesTo("z", "a")
		}
	}
}
