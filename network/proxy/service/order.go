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

// Order returns the claimants whose rank the kernel's rules do not show, the earliest first: those of an address that
// is claimed twice, or that has no backend now. The proxy saves them in its checkpoint.
func (m *Model) Order() (order []Claimant) {
	var claims []*claim
	for address := range m.ambiguous {
		claims = append(claims, m.claims[address]...)
		if port := m.nodePortAt(address); port != nil {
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

// RestoreOrder takes the Order of an earlier run. It must be called before the first Advance.
func (m *Model) RestoreOrder(order []Claimant) {
	m.restoredRanks = map[Claimant]int{}
	for i, claimant := range order {
		m.restoredRanks[claimant] = i - len(order) - 2 // ahead of the ranks that RestoreHolders gives
	}
}

// updateAmbiguous maintains the set of addresses that Order needs, so that Order need not visit all.
func (m *Model) updateAmbiguous(address Address) {
	claims := m.claims[address]
	if len(claims) > 1 || len(claims) == 1 && (m.nodePortAt(address) != nil || claims[0].precedence() > 1 && len(claims[0].Backends) == 0) {
		m.ambiguous[address] = true
	} else {
		delete(m.ambiguous, address)
	}
}
