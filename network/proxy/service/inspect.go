package service

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
)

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
	p := Snapshot{Selector: e.spec.selector, Problems: slices.Clone(e.spec.problems)}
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
