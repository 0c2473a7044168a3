package service

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
)

// Node holds the properties of the node that frontends depend on, besides its name.
type Node struct {
	Zone string
	IPs  []netip.Addr
	// NodePortIPs are those of its addresses that serve NodePorts.
	NodePortIPs []netip.Addr
	Omit        Omissions
}

// A Model follows Services and their slices, and says which frontends changed.
// It keeps no API object, and the order in which they arrive decides only which
// of two Services has an address that both claim. It is not safe for concurrent use.
type Model struct {
	nodeName string
	node     Node
	services map[string]*entry // by "namespace/name"
	owners   map[string]string // the Service of each slice, by "namespace/name"
	dirty    map[string]*entry
	// claims holds every frontend that claims an address, with the winner first.
	claims   map[Address][]*claim
	lastRank int
	// nodePortIPs are the node's as of the last Advance.
	nodePortIPs []netip.Addr
	// kernelHolders has the Service that the kernel serves on each address, from RestoreHolders to the next Advance.
	kernelHolders map[Address]string
	// restoredRanks has the ranks of an earlier run, from RestoreOrder to the next Advance.
	restoredRanks map[Claimant]int
	// ambiguous has the addresses whose first claimant cannot be read back from the kernel.
	ambiguous map[Address]bool
}

type entry struct {
	spec   *spec // nil while only slices are known
	slices []slice
	claims []claim
}

// A Change is the difference between two states of the model, in address order.
type Change struct {
	Changed []Frontend
	Removed []Address
	// Problems are those of the Services that took part in the change.
	Problems []Problem
	// Conflicts are those that are new in this change.
	Conflicts []Conflict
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
		dirty: map[string]*entry{}, claims: map[Address][]*claim{}, ambiguous: map[Address]bool{},
	}
}

// SetNode records the node's properties.
func (m *Model) SetNode(node Node) {
	if node.Zone == m.node.Zone && node.Omit == m.node.Omit && slices.Equal(node.IPs, m.node.IPs) && slices.Equal(node.NodePortIPs, m.node.NodePortIPs) {
		return
	}
	m.node = node
	maps.Copy(m.dirty, m.services)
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

// Advance recomputes the frontends of the Services that have changed since its last call, and returns the difference.
func (m *Model) Advance() Change {
	var change Change
	before := map[Address]*claim{}
	remember := func(claimed Address) {
		for _, address := range m.overlapping(claimed) {
			if _, seen := before[address]; !seen {
				before[address] = m.holder(address)
			}
		}
	}
	for _, e := range m.dirty {
		for i := range e.claims {
			remember(e.claims[i].Address)
		}
	}
	m.nodePortIPs = m.node.NodePortIPs
	for _, name := range m.dirtyByAge() {
		e := m.dirty[name]
		for i := range e.claims {
			m.release(&e.claims[i])
		}
		if e.spec == nil {
			if e.claims = nil; len(e.slices) == 0 {
				delete(m.services, name)
			}
			continue
		}
		served := m.node.Omit.from(e.spec)
		e.claims = m.renew(e.claims, e.spec, frontends(name, served, e.slices, m.node))
		for i := range e.claims {
			c := &e.claims[i]
			remember(c.Address)
			m.claims[c.Address] = append(m.claims[c.Address], c)
		}
		for _, err := range served.problems {
			change.Problems = append(change.Problems, Problem{name, err})
		}
	}
	m.dirty, m.kernelHolders, m.restoredRanks = map[string]*entry{}, nil, nil // clear would keep the memory that the first list needed

	for address := range before {
		slices.SortFunc(m.claims[address], compareClaims)
	}
	for address, was := range before {
		switch now := m.holder(address); {
		case now == nil && was != nil:
			change.Removed = append(change.Removed, address)
		case now != nil && (was == nil || !was.Equal(now.Frontend)):
			change.Changed = append(change.Changed, now.Frontend)
		}
		m.updateAmbiguous(address)
		change.Conflicts = append(change.Conflicts, m.newConflicts(address)...)
	}
	slices.SortFunc(change.Changed, byAddress)
	slices.SortFunc(change.Removed, Address.Compare)
	slices.SortFunc(change.Conflicts, func(a, b Conflict) int {
		return cmp.Or(a.Address.Compare(b.Address), strings.Compare(a.Service, b.Service))
	})
	return change
}

// dirtyByAge returns the names of the touched Services, the oldest first, and so in the same order on
// every node. The creation timestamp has whole seconds, so the resource version breaks ties.
func (m *Model) dirtyByAge() []string {
	gone := &spec{}
	return slices.SortedFunc(maps.Keys(m.dirty), func(a, b string) int {
		x, y := cmp.Or(m.dirty[a].spec, gone), cmp.Or(m.dirty[b].spec, gone)
		return cmp.Or(cmp.Compare(x.created, y.created), cmp.Compare(x.version, y.version), strings.Compare(a, b))
	})
}

// All returns every frontend as of the last Advance, in address order.
func (m *Model) All() []Frontend {
	all := make([]Frontend, 0, len(m.claims))
	for address := range m.claims {
		if holder := m.holder(address); holder != nil {
			all = append(all, holder.Frontend)
		}
	}
	slices.SortFunc(all, byAddress)
	return all
}

func byAddress(a, b Frontend) int { return a.Compare(b.Address) }

// A Snapshot holds a copy of the model's state of one Service, for `keelson why`.
type Snapshot struct {
	// Selector is in the form of a label query, and empty if the Service has none.
	Selector  string
	Endpoints []Endpoint
	Frontends []Frontend
	Problems  []error
}

// An Endpoint is one address in a Service's slices.
type Endpoint struct {
	IP           netip.Addr
	Ready, Local bool
}

// Snapshot returns a Service as of the last Advance, or false if the proxy does not serve it.
func (m *Model) Snapshot(namespace, name string) (Snapshot, bool) {
	e := m.services[namespace+"/"+name]
	if e == nil || e.spec == nil {
		return Snapshot{}, false
	}
	p := Snapshot{Selector: e.spec.selector, Problems: slices.Clone(m.node.Omit.from(e.spec).problems)}
	for _, s := range e.slices {
		for _, end := range s.endpoints {
			p.Endpoints = append(p.Endpoints, Endpoint{end.ip, end.ready, end.local})
		}
	}
	for i := range e.claims {
		c := &e.claims[i]
		if m.holder(c.Address) == c {
			p.Frontends = append(p.Frontends, c.Frontend)
		}
		if conflict, lost := m.conflict(c); lost {
			p.Problems = append(p.Problems, conflict)
		}
	}
	return p, true
}

// Names returns the sorted names of the Services in a namespace.
func (m *Model) Names(namespace string) (names []string) {
	for _, key := range slices.Sorted(maps.Keys(m.services)) {
		if name, ok := strings.CutPrefix(key, namespace+"/"); ok && m.services[key].spec != nil {
			names = append(names, name)
		}
	}
	return names
}
