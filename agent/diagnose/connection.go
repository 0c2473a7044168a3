package diagnose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/diagnosis"
	"keelson/network/pod/policy"
	"keelson/network/pod/policy/compiler"
)

// NetworkPolicy is the enforcement of network policies.
type NetworkPolicy interface {
	Lookup(ctx context.Context, namespace, name string) (policy.Subject, error)
	// Problem returns why the kernel's rules may be out of date, or nil.
	Problem() error
}

// A question asks whether a pod may open a connection.
type question struct {
	from policy.Subject
	// to has no Pod if the destination is address.
	to       policy.Subject
	address  netip.Addr
	protocol v1.Protocol
	// port is a number, or a name that the destination gives to one.
	port string
}

func (s Sources) connection(r *http.Request) (_ []diagnosis.Report, err error) {
	if s.NetworkPolicy == nil {
		return nil, fmt.Errorf("on node %s, Keelson enforces no network policies; --network-policy turns that on", s.Node().Name)
	}
	ctx, cancel := context.WithTimeout(r.Context(), checkTimeout)
	defer cancel()
	q := question{protocol: v1.Protocol(r.PathValue("protocol")), port: r.PathValue("port")}
	if q.from, err = s.NetworkPolicy.Lookup(ctx, r.PathValue("namespace"), r.PathValue("name")); err != nil {
		return nil, err
	}
	if address := r.PathValue("address"); address != "" {
		q.address, err = netip.ParseAddr(address)
	} else {
		q.to, err = s.NetworkPolicy.Lookup(ctx, r.PathValue("peerNamespace"), r.PathValue("peer"))
	}
	if err != nil {
		return nil, err
	}
	report, err := explainConnection(q, s.Node().Name)
	return []diagnosis.Report{withPolicyProblem(report, s.NetworkPolicy.Problem())}, err
}

// withPolicyProblem adds a step if the node's rules may be out of date.
func withPolicyProblem(report diagnosis.Report, problem error) diagnosis.Report {
	if problem == nil {
		return report
	}
	c := chain{Report: report}
	cause, remedy := policyRemedy(problem.Error())
	c.check("network policy", cause, &diagnosis.Problem{Summary: "the node's network policies may be out of date, and new pods may wait", Cause: cause, Remedy: remedy})
	return c.Report
}

// policyRemedy divides an Enforcer's message into its cause and what to do.
func policyRemedy(message string) (cause, remedy string) {
	if cause, _, found := strings.Cut(message, ": "+policy.ErrNoRights.Error()); found {
		return cause, policy.ErrNoRights.Error()
	}
	return message, "the rules stay as they are meanwhile; look at the API server, and at Keelson's log"
}

// explainConnection reads the policies of both ends, in each IP family that they share.
func explainConnection(q question, node string) (diagnosis.Report, error) {
	protocol, known := compiler.ParseProtocol(q.protocol)
	if !known {
		return diagnosis.Report{}, fmt.Errorf("protocol %q: want TCP, UDP or SCTP", q.protocol)
	}
	destination, addresses := q.address.String(), []netip.Addr{q.address.Unmap()}
	if q.to.Pod != nil {
		destination, addresses = nameOf(q.to), q.to.Addresses
	}
	port, err := strconv.ParseUint(q.port, 10, 16)
	if err != nil {
		port = uint64(q.to.Port(q.port, protocol))
	}
	if port == 0 {
		return diagnosis.Report{}, fmt.Errorf("port %q: want a number from 1 to 65535, or the name of a %s port of %s", q.port, q.protocol, destination)
	}
	needsNamespaces := func(p *compiler.Policy) bool { return p.Needs.Namespaces }
	if err := errors.Join(q.from.NamespaceErr, q.to.NamespaceErr); err != nil && slices.ContainsFunc(slices.Concat(q.from.Policies, q.to.Policies), needsNamespaces) {
		return diagnosis.Report{}, err
	}

	c := &chain{Report: diagnosis.Report{
		Kind: "Connection", Namespace: q.from.Namespace, Name: fmt.Sprintf("%s to %s port %d/%s", q.from.Name, destination, port, q.protocol), Status: "Allowed",
	}}
	pairs := addressPairs(q.from.Addresses, addresses)
	if len(pairs) == 0 {
		return diagnosis.Report{}, fmt.Errorf("%s and %s have no IP family in common", nameOf(q.from), destination)
	}
	for _, pair := range pairs {
		connection := compiler.Connection{From: endOf(q.from, pair[0]), To: endOf(q.to, pair[1]), Protocol: protocol, Port: uint16(port)}
		suffix := ""
		if len(pairs) > 1 && pair[0].Is6() {
			suffix = " (IPv6)"
		}
		switch {
		case q.to.Pod != nil && nameOf(q.from) == nameOf(q.to):
			c.check("itself"+suffix, "a pod can always reach itself", nil)
		case q.from.HostNetwork && q.from.Node == q.to.Node:
			c.check("node"+suffix, "a node can always reach its own pods", nil)
		default:
			c.decision(compiler.Egress, suffix, q.from, destination, connection, node)
			if q.to.Pod != nil {
				c.decision(compiler.Ingress, suffix, q.to, nameOf(q.from), connection, node)
			}
		}
	}
	if c.Problem != nil {
		c.Status = "Denied"
	} else if q.to.Pod == nil {
		c.Untried = append(c.Untried, "selectors and ingress policies, if that address is a pod's or a Service's: name the pod")
	}
	return c.Report, nil
}

func nameOf(s policy.Subject) string { return s.Namespace + "/" + s.Name }

func endOf(s policy.Subject, address netip.Addr) compiler.End {
	if s.HostNetwork {
		return compiler.End{Address: address}
	}
	return compiler.End{Pod: s.Pod, Namespace: s.NamespaceLabels, Address: address}
}

// addressPairs matches addresses by family. A pod that has none yet gets the zero address.
func addressPairs(from, to []netip.Addr) (pairs [][2]netip.Addr) {
	if len(from) == 0 || len(to) == 0 {
		return [][2]netip.Addr{{cmp.Or(from...), cmp.Or(to...)}}
	}
	for _, source := range from {
		if i := slices.IndexFunc(to, func(a netip.Addr) bool { return a.Is4() == source.Is4() }); i >= 0 {
			pairs = append(pairs, [2]netip.Addr{source, to[i]})
		}
	}
	return pairs
}

// decision adds the step for the policies of one end.
func (c *chain) decision(direction compiler.Direction, suffix string, own policy.Subject, peer string, connection compiler.Connection, node string) {
	d := compiler.Decide(own.Policies, direction, connection)
	step, elsewhere := direction.String()+" of "+nameOf(own)+suffix, ""
	if own.Node != node && own.Node != "" {
		elsewhere = "; enforcing that is up to " + own.Node
	}
	switch {
	case own.HostNetwork:
		c.check(step, "policies do not apply to a pod on its host's network", nil)
	case len(d.Isolating) == 0:
		c.check(step, "no policy selects it for "+direction.String(), nil)
	case d.Allowed():
		c.check(step, fmt.Sprintf("allowed by %s rule %d of NetworkPolicy %s/%s", direction, d.Rule, d.By.Namespace, d.By.Name), nil)
	default:
		var names []string
		for _, p := range d.Isolating {
			if names = append(names, p.Namespace+"/"+p.Name); p.Refusal != nil {
				names[len(names)-1] += fmt.Sprintf(" (whose rules are ignored: %v)", p.Refusal)
			}
		}
		isolated := "isolated by NetworkPolicy " + strings.Join(names, ", ")
		c.check(step, isolated, &diagnosis.Problem{
			Summary: fmt.Sprintf("no %s rule for %s allows it", direction, nameOf(own)),
			Cause:   nameOf(own) + " is " + isolated + elsewhere,
			Remedy:  fmt.Sprintf("add an %s rule for %s and port %d, to a policy that selects %s", direction, peer, connection.Port, nameOf(own)),
		})
	}
}
