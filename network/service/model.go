package service

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
)

// Node is what Services depend on of the node, besides its name.
type Node struct {
	Zone string
	IPs  []netip.Addr
}

// A Model follows Services and their slices, and says which frontends changed.
// It keeps no API object, and its result does not depend on the order in which
// they arrive. It is not safe for concurrent use.
type Model struct {
	nodeName string
	node     Node
	services map[string]*entry // by "namespace/name"
	owners   map[string]string // the Service of each slice, by "namespace/name"
	dirty    map[string]*entry
	// claims has every frontend that asks for an address, the one that has it first.
	claims map[Address][]*Frontend
}

type entry struct {
	spec      *spec // nil while only slices are known
	slices    []slice
	frontends []Frontend
}

// A Change is the difference between two states of the model, in address order.
type Change struct {
	Changed []Frontend
	Removed []Address
	// Problems are those of the Services that took part in the change.
	Problems []Problem
}

// A Problem is why some part of a Service is not served.
type Problem struct {
	Service string
	Err     error
}

// NewModel returns an empty model for the named node.
func NewModel(nodeName string) *Model {
	return &Model{
		nodeName: nodeName, services: map[string]*entry{}, owners: map[string]string{},
		dirty: map[string]*entry{}, claims: map[Address][]*Frontend{},
	}
}

// SetNode records the node's zone and addresses.
func (m *Model) SetNode(node Node) {
	if node.Zone == m.node.Zone && slices.Equal(node.IPs, m.node.IPs) {
		return
	}
	m.node = node
	for name, e := range m.services {
		m.dirty[name] = e
	}
}

// SetService records a new or changed Service.
func (m *Model) SetService(svc *v1.Service) {
	m.touch(svc.Namespace, svc.Name).spec = parseService(svc)
}

// RemoveService forgets a Service.
func (m *Model) RemoveService(namespace, name string) {
	m.touch(namespace, name).spec = nil
}

// SetSlice records a new or changed slice, under the Service that its label names.
func (m *Model) SetSlice(object *discoveryv1.EndpointSlice) {
	owner := object.Labels[discoveryv1.LabelServiceName]
	m.RemoveSlice(object.Namespace, object.Name)
	m.owners[object.Namespace+"/"+object.Name] = owner
	e := m.touch(object.Namespace, owner)
	e.slices = append(e.slices, parseSlice(object, m.nodeName))
}

// RemoveSlice forgets a slice.
func (m *Model) RemoveSlice(namespace, name string) {
	owner, known := m.owners[namespace+"/"+name]
	if !known {
		return
	}
	delete(m.owners, namespace+"/"+name)
	e := m.touch(namespace, owner)
	e.slices = slices.DeleteFunc(e.slices, func(s slice) bool { return s.name == name })
}

func (m *Model) touch(namespace, name string) *entry {
	key := namespace + "/" + name
	e := m.services[key]
	if e == nil {
		e = &entry{}
		m.services[key] = e
	}
	m.dirty[key] = e
	return e
}

// Advance works out the Services that were touched since it was last called,
// and returns what that changed.
func (m *Model) Advance() Change {
	var change Change
	before := map[Address]*Frontend{}
	remember := func(address Address) {
		if _, seen := before[address]; !seen {
			before[address] = m.holder(address)
		}
	}
	for name, e := range m.dirty {
		for i := range e.frontends {
			remember(e.frontends[i].Address)
			m.release(&e.frontends[i])
		}
		e.frontends = nil
		if e.spec == nil {
			if len(e.slices) == 0 {
				delete(m.services, name)
			}
			continue
		}
		e.frontends = frontends(name, e.spec, e.slices, m.node)
		for i := range e.frontends {
			remember(e.frontends[i].Address)
			m.claim(&e.frontends[i])
		}
		for _, err := range e.spec.problems {
			change.Problems = append(change.Problems, Problem{name, err})
		}
	}
	m.dirty = map[string]*entry{} // clear would keep the room that the first list took

	for address, was := range before {
		switch now := m.holder(address); {
		case now == nil && was != nil:
			change.Removed = append(change.Removed, address)
		case now != nil && (was == nil || !was.Equal(*now)):
			change.Changed = append(change.Changed, *now)
		}
		change.Problems = append(change.Problems, m.conflicts(address)...)
	}
	slices.SortFunc(change.Changed, byAddress)
	slices.SortFunc(change.Removed, Address.Compare)
	return change
}

// All returns every frontend as of the last Advance, in address order.
func (m *Model) All() []Frontend {
	all := make([]Frontend, 0, len(m.claims))
	for _, claims := range m.claims {
		all = append(all, *claims[0])
	}
	slices.SortFunc(all, byAddress)
	return all
}

func byAddress(a, b Frontend) int { return a.Compare(b.Address) }

func (m *Model) holder(address Address) *Frontend {
	if claims := m.claims[address]; len(claims) > 0 {
		return claims[0]
	}
	return nil
}

func (m *Model) claim(f *Frontend) {
	claims := append(m.claims[f.Address], f)
	slices.SortStableFunc(claims, func(a, b *Frontend) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), strings.Compare(a.Service, b.Service))
	})
	m.claims[f.Address] = claims
}

func (m *Model) release(f *Frontend) {
	claims := slices.DeleteFunc(m.claims[f.Address], func(g *Frontend) bool { return g == f })
	if len(claims) == 0 {
		delete(m.claims, f.Address)
	} else {
		m.claims[f.Address] = claims
	}
}

func (m *Model) conflicts(address Address) []Problem {
	var problems []Problem
	for _, f := range m.claims[address] {
		if holder := m.holder(address); f.Service != holder.Service {
			problems = append(problems, Problem{f.Service, fmt.Errorf("%s %s is in use by %s", f.Kind, address, holder.Service)})
		}
	}
	return problems
}
