package service

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// A claim is one Service's request for one address.
type claim struct {
	Frontend
	spec *spec
	// rank orders the claims by when they first had endpoints, and is zero until then. It is negative for a claim that
	// had endpoints in an earlier run.
	rank int
	// lostTo is the Service that was last reported to have the address instead.
	lostTo string
}

// A Conflict is an address that one Service claims and another holds.
type Conflict struct {
	// Service is the one that is not served, and Holder the one that is. Both are "namespace/name".
	Service, Holder string
	UID             types.UID
	Kind            Kind
	Address         Address
}

func (c Conflict) Error() string {
	return fmt.Sprintf("%s %s is in use by %s", c.Kind, c.Address, c.Holder)
}

// owner returns the Service's "namespace/name", without the port.
func (c *claim) owner() string { return ownerOf(c.Service) }

func ownerOf(port string) string {
	name, _, _ := strings.Cut(port, ":")
	return name
}

// precedence is lowest for the claim that wins. Cluster IPs and health check ports come first: the API server allocates
// those, whereas any user can name them as an external IP. Claims with endpoints come next.
func (c *claim) precedence() int {
	switch {
	case c.Kind == ClusterIP:
		return 0
	case c.Kind == HealthCheck:
		return 1
	case !c.Rejects():
		return 2
	}
	return 3
}

// compareClaims sorts the winner first. Among claims with endpoints, that is the one that had endpoints first: it keeps
// the address when another Service claims it, and gets it back after an outage.
func compareClaims(a, b *claim) int {
	order := cmp.Compare(a.precedence(), b.precedence())
	if order == 0 && a.precedence() == 2 {
		order = cmp.Compare(a.rank, b.rank)
	}
	// A Service that names one address twice gets the load balancer's source ranges.
	return cmp.Or(order, cmp.Compare(a.spec.created, b.spec.created), strings.Compare(a.Service, b.Service), cmp.Compare(a.Kind, b.Kind))
}

// RestoreHolders makes the next Advance give each address to the Service that an earlier run's rules serve on it. The
// API does not say which of two Services claimed it first.
func (m *Model) RestoreHolders(kernel []Listing) {
	m.kernelHolders = map[Address]string{}
	for _, l := range kernel {
		if len(l.Backends) > 0 {
			m.kernelHolders[l.Address] = ownerOf(l.Service)
		}
	}
	maps.Copy(m.dirty, m.services)
}

// renew returns the claims of a Service's frontends. A claim that it had before keeps its rank and its reported
// conflict.
func (m *Model) renew(old []claim, s *spec, wanted []Frontend) []claim {
	history := map[Address]*claim{}
	for i := range old {
		if c := &old[i]; c.spec.uid == s.uid {
			history[c.Address] = c
		}
	}
	m.lastRank++
	claims := make([]claim, len(wanted))
	for i, f := range wanted {
		c := claim{Frontend: f, spec: s}
		if was := history[f.Address]; was != nil {
			c.rank, c.lostTo = was.rank, was.lostTo
		} else {
			c.rank = m.restoredRanks[Claimant{f.Address, s.uid}]
		}
		switch inKernel := m.kernelHolders[f.Address] == c.owner(); {
		case inKernel && f.OnNode():
			c.rank = min(c.rank, -1)
		case inKernel:
			c.rank = min(c.rank, -2) // it is in the kernel beside a NodePort only if it came first
		case c.rank == 0 && !f.Rejects():
			c.rank = m.lastRank
		}
		claims[i] = c
	}
	return claims
}

// holder returns the claim that is served on an address, or nil.
func (m *Model) holder(address Address) *claim {
	if winner := m.winner(address); winner != nil && winner.Address == address {
		return winner
	}
	return nil
}

// winner returns the claim that gets the traffic to an address. For one of the node's own addresses, that may be a
// NodePort.
func (m *Model) winner(address Address) *claim {
	claims := m.claims[address]
	if len(claims) == 0 {
		return nil
	}
	if port := m.nodePortAt(address); port != nil && port.owner() != claims[0].owner() && compareClaims(port, claims[0]) < 0 {
		return port
	}
	return claims[0]
}

// nodePortAt returns the claim of a NodePort or health check port that is also reached at an address, or nil.
func (m *Model) nodePortAt(address Address) *claim {
	if !slices.Contains(m.nodePortIPs, address.IP) {
		return nil
	}
	if claims := m.claims[address.AsNodePort()]; len(claims) > 0 {
		return claims[0]
	}
	return nil
}

// overlapping returns an address and, for a port on the node, those claimed addresses at which it is reached.
func (m *Model) overlapping(address Address) []Address {
	all := []Address{address}
	for _, ip := range m.nodePortIPs {
		if at := (Address{ip, address.Port, address.Protocol}); address.OnNode() && at.Family() == address.Family() && m.claims[at] != nil {
			all = append(all, at)
		}
	}
	return all
}

func (m *Model) release(c *claim) {
	claims := slices.DeleteFunc(m.claims[c.Address], func(d *claim) bool { return d == c })
	if len(claims) == 0 {
		delete(m.claims, c.Address)
	} else {
		m.claims[c.Address] = claims
	}
}

// conflict reports whether another Service gets the traffic to a claim's address or, for a NodePort, to one of the
// node's addresses.
func (m *Model) conflict(c *claim) (Conflict, bool) {
	for _, address := range m.overlapping(c.Address) {
		if winner := m.winner(address); winner.owner() != c.owner() && (winner.Address == address || address == c.Address) {
			return Conflict{Service: c.owner(), Holder: winner.owner(), UID: c.spec.uid, Kind: c.Kind, Address: address}, true
		}
	}
	return Conflict{}, false
}

// newConflicts returns the conflicts at an address that have not yet been reported.
func (m *Model) newConflicts(address Address) (found []Conflict) {
	claims := m.claims[address]
	if port := m.nodePortAt(address); port != nil {
		claims = append(slices.Clone(claims), port)
	}
	for _, c := range claims {
		conflict, lost := m.conflict(c)
		if lost && conflict.Holder != c.lostTo {
			found = append(found, conflict)
		}
		c.lostTo = conflict.Holder
	}
	return found
}

// HasConflict reports whether a Service still loses an address to the same holder.
func (m *Model) HasConflict(c Conflict) bool {
	e := m.services[c.Service]
	return e != nil && slices.ContainsFunc(e.claims, func(d claim) bool { return d.spec.uid == c.UID && d.lostTo == c.Holder })
}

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
