package service

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/types"
)

// A Claimant is a Service that has had endpoints while it claimed an address.
type Claimant struct {
	Address Address   `json:"address"`
	UID     types.UID `json:"uid"`
}

// Order returns, the earliest first, the claimants whose place the kernel's rules do not show:
// those of an address that is claimed twice, or that leads to no backend now.
func (m *Model) Order() (order []Claimant) {
	var claims []*claim
	for address := range m.unsettled {
		claims = append(claims, m.claims[address]...)
		if port := m.portAt(address); port != nil {
			claims = append(claims, port)
		}
	}
	slices.SortFunc(claims, func(a, b *claim) int {
		return cmp.Or(cmp.Compare(a.rank, b.rank), a.Compare(b.Address), compareClaims(a, b))
	})
	for _, c := range slices.Compact(claims) {
		if c.rank != 0 {
			order = append(order, Claimant{c.Address, c.spec.uid})
		}
	}
	return order
}

// Resume takes the Order of an earlier run. It must come before the first Advance.
func (m *Model) Resume(order []Claimant) {
	m.resumed = map[Claimant]int{}
	for i, claimant := range order {
		m.resumed[claimant] = i - len(order) - 2 // before all that Recall finds
	}
}

// noteUnsettled keeps the addresses that Order needs, so that it does not cost a pass over all.
func (m *Model) noteUnsettled(address Address) {
	claims := m.claims[address]
	if len(claims) > 1 || len(claims) == 1 && (m.portAt(address) != nil || claims[0].precedence() > 1 && len(claims[0].Backends) == 0) {
		m.unsettled[address] = true
	} else {
		delete(m.unsettled, address)
	}
}
