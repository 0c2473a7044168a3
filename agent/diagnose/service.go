package diagnose

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"keelson/internal/diagnosis"
	"keelson/internal/podspec"
	"keelson/internal/writes"
	"keelson/network/proxy/service"
)

// serviceFacts is what this node knows and has measured of one Service.
type serviceFacts struct {
	namespace, name string
	asked           time.Time
	service.Snapshot
	// pods are this node's, in the Service's namespace.
	pods       []*v1.Pod
	mode       string
	kernel     []service.Listing
	unreadable error
	failing    []writes.Failure
	// dials holds the result of a TCP connection from the node to each address that was tried.
	dials  map[netip.AddrPort]error
	client client
	// drops are the node's settings that may drop forwarded packets.
	drops []string
}

type serviceChain struct {
	chain
	serviceFacts
}

func explainService(f serviceFacts) diagnosis.Report {
	c := &serviceChain{chain{Report: diagnosis.Report{Kind: "Service", Namespace: f.namespace, Name: f.name, Status: "Serving"}}, f}
	c.endpoints()
	if err := errors.Join(f.Problems...); err != nil {
		c.check("addresses", "", &diagnosis.Problem{Summary: "part of it cannot be served", Cause: err.Error(), Remedy: "correct the Service"})
	}
	for _, frontend := range f.Frontends {
		if frontend.Kind != service.HealthCheck {
			c.frontend(frontend)
		}
	}
	c.Report = withFailingWrites(c.Report, f.failing, f.asked)
	c.rules()
	c.listeners()
	c.paths()
	c.Untried = c.untried()
	if c.Problem != nil {
		c.Status = "Broken"
	}
	return c.Report
}

func (c *serviceChain) endpoints() {
	wanted, _ := labels.ConvertSelectorToLabelsMap(c.Selector) // the API server has checked it
	var matched, near []string
	for _, pod := range c.pods {
		if has := labels.Set(pod.Labels); c.Selector == "" || podspec.IsTerminal(pod.Status.Phase) {
			continue
		} else if wanted.AsSelector().Matches(has) {
			matched = append(matched, pod.Name)
		} else if shared := sharedKeys(has, wanted); len(shared) > 0 {
			near = append(near, fmt.Sprintf("%s has %s", pod.Name, shared))
		}
	}
	var local int
	var unready []string
	for _, e := range c.Endpoints {
		if !e.Ready {
			unready = append(unready, c.nameOf(e.IP))
		} else if e.Local {
			local++
		}
	}
	ready := len(c.Endpoints) - len(unready)

	var unselected, unserved *diagnosis.Problem
	switch {
	case len(c.Endpoints) == 0 && c.Selector == "":
		unserved = &diagnosis.Problem{Summary: "it has no selector, and no EndpointSlice gives it an endpoint", Remedy: "add a selector, or an EndpointSlice labelled kubernetes.io/service-name=" + c.name}
	case len(c.Endpoints) == 0 && len(matched) == 0:
		unselected = &diagnosis.Problem{
			Summary: fmt.Sprintf("its selector %s matches no pod on this node, and it has no endpoint elsewhere", c.Selector),
			Cause:   firstFew(near), Remedy: "compare the selector with `kubectl get pods --show-labels`",
		}
	case len(c.Endpoints) == 0:
		unserved = &diagnosis.Problem{
			Summary: "its pods are in no EndpointSlice", Cause: "the selector matches " + firstFew(matched),
			Remedy: "ask why those pods have no address; if they have one, check that they have the named targetPort and that kube-controller-manager runs",
		}
	case ready == 0:
		unserved = &diagnosis.Problem{Summary: "no endpoint is ready", Cause: "not ready: " + firstFew(unready), Remedy: "ask why those pods are not ready"}
	}
	if c.Selector != "" {
		c.check("selector", fmt.Sprintf("%s matches %d on this node", c.Selector, len(matched)), unselected)
	}
	c.check("endpoints", fmt.Sprintf("%d of %d are ready, %d of them on this node", ready, len(c.Endpoints), local), cmp.Or(unserved, unselected))
}

func sharedKeys(has, wanted labels.Set) labels.Set {
	shared := maps.Clone(has)
	maps.DeleteFunc(shared, func(key, _ string) bool { return !wanted.Has(key) })
	return shared
}

// nameOf names an endpoint by its pod, if that is on this node.
func (c *serviceChain) nameOf(ip netip.Addr) string {
	for _, pod := range c.pods {
		if !pod.Spec.HostNetwork && slices.Contains(pod.Status.PodIPs, v1.PodIP{IP: ip.String()}) {
			return fmt.Sprintf("%s (%s)", pod.Name, ip)
		}
	}
	return ip.String()
}

// firstFew joins the first items, and counts the rest.
func firstFew(items []string) string {
	const shown = 4
	if len(items) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:shown], ", "), len(items)-shown)
	}
	return strings.Join(items, ", ")
}

func (c *serviceChain) frontend(f service.Frontend) {
	var problem *diagnosis.Problem
	policy := "external"
	if f.Kind == service.ClusterIP {
		policy = "internal"
	}
	switch {
	case f.Drop:
		problem = &diagnosis.Problem{
			Summary: fmt.Sprintf("its %sTrafficPolicy is Local, and this node has no ready endpoint", policy),
			Cause:   fmt.Sprintf("traffic to %s is dropped here, as the policy asks", f.Address),
			Remedy:  "run one of its pods on this node, send the traffic to a node that has one, or set the policy to Cluster",
		}
	case f.Rejects():
		problem = &diagnosis.Problem{Summary: "no endpoint offers the port of " + f.Service, Remedy: "give the pods a container port of the name that targetPort has"}
	}
	c.check(fmt.Sprint(f.Kind, " ", f.Address), "to "+formatBackends(backendsOf(f)), problem)
}

// backendsOf returns all that any client of a frontend can be sent to, as a Listing has them.
func backendsOf(f service.Frontend) (all []netip.AddrPort) {
	for _, backend := range slices.Concat(f.Backends, f.InCluster) {
		all = append(all, backend.AddrPort())
	}
	slices.SortFunc(all, netip.AddrPort.Compare)
	return slices.Compact(all)
}

func formatBackends(backends []netip.AddrPort) string {
	var words []string
	for _, backend := range backends {
		words = append(words, backend.String())
	}
	return cmp.Or(firstFew(words), "nothing")
}

// differences compares the kernel with the model.
func (f serviceFacts) differences() (found []string) {
	for _, frontend := range f.Frontends {
		at := slices.IndexFunc(f.kernel, func(l service.Listing) bool { return l.Address == frontend.Address })
		switch wanted := backendsOf(frontend); {
		case frontend.Kind == service.HealthCheck:
		case at < 0:
			found = append(found, fmt.Sprintf("it lacks %s", frontend.Address))
		case !slices.Equal(f.kernel[at].Backends, wanted):
			found = append(found, fmt.Sprintf("it sends %s to %s, not to %s", frontend.Address, formatBackends(f.kernel[at].Backends), formatBackends(wanted)))
		}
	}
	return found
}

func (c *serviceChain) rules() {
	var problem *diagnosis.Problem
	if c.unreadable != nil {
		problem = &diagnosis.Problem{Summary: "the kernel's rules cannot be read", Cause: c.unreadable.Error()}
	} else if found := c.differences(); len(found) > 0 {
		problem = &diagnosis.Problem{
			Summary: "the kernel's rules differ from what they should be", Cause: firstFew(found),
			Remedy: "look in Keelson's log for a rule that was refused, and for another program that edits the firewall; a restart of Keelson writes them all",
		}
	}
	c.check("kernel", "mode "+c.mode, problem)
}
