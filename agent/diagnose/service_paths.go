package diagnose

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"keelson/internal/diagnosis"
	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// At most maxPorts ports are tried, and maxBackends backends of each.
const maxBackends, maxPorts = 8, 8

// A client is a pod of this node, with the outcome of a connection from its network to some addresses.
type client struct {
	name string
	// dials leaves out the addresses that the pod would reach without leaving its own network namespace.
	dials map[netip.AddrPort]error
	// unavailable is set if no pod could be used, and says why the most suitable could not.
	unavailable string
}

// unsuited follows the name of a pod for which fromPod leaves out a port.
const unsuited = " lacks an address in the Service's IP family, or is itself the only backend"

// whyUntried says why some port was not tried from a pod.
func (c client) whyUntried() string {
	switch {
	case c.name != "":
		return c.name + unsuited
	case c.unavailable != "":
		return "no pod was found to try it from: " + c.unavailable
	}
	return "this node has no running pod on the pod network, of the default runtime class, to try it from"
}

// toTry returns the frontends that a connection can try: those that send TCP from a cluster IP to a backend.
func (f serviceFacts) toTry() []service.Frontend {
	all := slices.DeleteFunc(slices.Clone(f.Frontends), func(f service.Frontend) bool {
		return f.Kind != service.ClusterIP || f.Protocol != service.TCP || len(f.Backends) == 0
	})
	return all[:min(len(all), maxPorts)]
}

func firstBackends(f service.Frontend) []netip.AddrPort {
	all := backendsOf(f)
	return all[:min(len(all), maxBackends)]
}

func addressOf(f service.Frontend) netip.AddrPort { return netip.AddrPortFrom(f.IP, f.Port) }

// fromNode returns the addresses to try from the node itself.
func (f serviceFacts) fromNode() (all []netip.AddrPort) {
	for _, frontend := range f.toTry() {
		all = append(append(all, addressOf(frontend)), firstBackends(frontend)...)
	}
	return all
}

// fromPod returns the addresses to try from a pod. Its own prove nothing of the path, and
// neither does a cluster IP that the socket hook can only turn into its own.
func (f serviceFacts) fromPod(own []netip.Addr) (all []netip.AddrPort) {
	for _, frontend := range f.toTry() {
		if !slices.ContainsFunc(own, func(ip netip.Addr) bool { return ipfamily.Of(ip) == frontend.Family() }) {
			continue
		}
		others := slices.DeleteFunc(firstBackends(frontend), func(b netip.AddrPort) bool { return slices.Contains(own, b.Addr()) })
		if len(others) > 0 || f.mode != "ebpf" {
			all = append(append(all, addressOf(frontend)), others...)
		}
	}
	return all
}

func (f serviceFacts) isClusterIP(address netip.AddrPort) bool {
	return slices.ContainsFunc(f.toTry(), func(f service.Frontend) bool { return addressOf(f) == address })
}

// listeners says whether the backends take a connection from the node.
func (c *serviceChain) listeners() {
	var refused, silent []string
	tried := 0
	for _, backend := range slices.SortedFunc(maps.Keys(c.dials), netip.AddrPort.Compare) {
		if c.isClusterIP(backend) {
			continue
		}
		tried++
		if err := c.dials[backend]; errors.Is(err, syscall.ECONNREFUSED) {
			refused = append(refused, fmt.Sprintf("%s refuses connections to port %d", c.nameOf(backend.Addr()), backend.Port()))
		} else if err != nil {
			silent = append(silent, fmt.Sprintf("%s does not answer on port %d", c.nameOf(backend.Addr()), backend.Port()))
		}
	}
	var problem *diagnosis.Problem
	if len(refused) > 0 {
		problem = &diagnosis.Problem{Summary: "nothing listens on its target port", Cause: firstFew(refused), Remedy: "correct targetPort, or have the program listen on all addresses"}
	} else if len(silent) > 0 {
		problem = &diagnosis.Problem{Summary: "an endpoint cannot be reached from this node", Cause: firstFew(silent), Remedy: "look at the pod network between the nodes; a NetworkPolicy may also keep out this node and still let pods in"}
	}
	if tried > 0 {
		c.check("target port", fmt.Sprintf("%d of %d tried take a TCP connection", tried-len(refused)-len(silent), tried), problem)
	}
}

// failures describes the connections that failed, the Service's own addresses first.
func (c *serviceChain) failures(dials map[netip.AddrPort]error) (found []string) {
	for _, address := range slices.SortedFunc(maps.Keys(dials), netip.AddrPort.Compare) {
		if dials[address] == nil {
			continue
		}
		outcome := "no answer"
		if errno, ok := errors.AsType[syscall.Errno](dials[address]); ok {
			outcome = errno.Error()
		}
		if text := fmt.Sprintf("%s: %s", address, outcome); c.isClusterIP(address) {
			found = slices.Insert(found, 0, text)
		} else {
			found = append(found, text)
		}
	}
	return found
}

// paths says whether the Service answers the node and a pod.
func (c *serviceChain) paths() {
	dials := maps.Clone(c.dials)
	maps.DeleteFunc(dials, func(address netip.AddrPort, _ error) bool { return !c.isClusterIP(address) })
	if failed := c.failures(dials); len(failed) > 0 {
		c.check("from the node", firstFew(failed), &diagnosis.Problem{
			Summary: "its cluster IP does not answer this node", Cause: firstFew(failed),
			Remedy: "check that the node has a route that covers the cluster IP, and look at its firewall",
		})
	} else if len(dials) > 0 {
		c.check("from the node", "the cluster IP takes a TCP connection", nil)
	}

	if failed := c.failures(c.client.dials); len(failed) > 0 {
		problem := &diagnosis.Problem{
			Summary: "a pod on this node cannot reach it", Cause: fmt.Sprintf("from %s, %s", c.client.name, firstFew(failed)),
			Remedy: "look for a NetworkPolicy that applies to that pod or to the Service's, and at the pod network",
		}
		if len(c.drops) > 0 {
			problem.Cause += "; in the way of forwarded packets: " + firstFew(c.drops)
			problem.Remedy = "let the node forward the pods' traffic, as with `iptables -I FORWARD -s POD_CIDR -j ACCEPT`; if it does, " + problem.Remedy
		}
		c.check("from a pod", problem.Cause, problem)
	} else if tried := len(c.client.dials); tried > 0 {
		c.check("from a pod", fmt.Sprintf("%s reaches %d of %[2]d addresses tried", c.client.name, tried), nil)
	}
}

// untried lists the paths and ports that no connection has tested.
func (c *serviceChain) untried() (all []string) {
	var ports, outside []string
	var podPath bool
	unreached := map[netip.AddrPort]bool{}
	for _, f := range c.Frontends {
		_, tried := c.dials[addressOf(f)]
		switch {
		case f.Kind != service.ClusterIP:
			outside = append(outside, fmt.Sprint(f.Kind, " ", f.Address))
		case f.Protocol != service.TCP || !tried:
			ports = append(ports, fmt.Sprint(f.Port, "/", strings.ToUpper(f.Protocol.String())))
		default:
			_, tried := c.client.dials[addressOf(f)]
			podPath = podPath || !tried
			for _, backend := range backendsOf(f)[len(firstBackends(f)):] {
				unreached[backend] = true
			}
		}
	}
	if podPath {
		text := "the path from a pod, since " + c.client.whyUntried()
		if len(c.drops) > 0 {
			text += "; in the way of forwarded packets: " + firstFew(c.drops)
		}
		all = append(all, text)
	}
	if slices.Sort(ports); len(ports) > 0 {
		all = append(all, "port "+firstFew(slices.Compact(ports)))
	}
	if len(unreached) > 0 {
		all = append(all, fmt.Sprintf("%d more backends", len(unreached)))
	}
	if len(outside) > 0 {
		all = append(all, "the path from outside to "+firstFew(outside))
	}
	return all
}
