package service

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"keelson/internal/ipfamily"
)

// A Dataplane makes the kernel match the frontends it is given, in both
// families. Making one changes nothing in the kernel, and dropping one leaves
// the kernel as it is. Its methods are called one at a time. List, Cleanup and
// RemoveStock work with zero Settings and without a Replace, and succeed where
// the kernel or the programs that the back end needs are absent.
type Dataplane interface {
	// Replace installs exactly these frontends, whatever the kernel held, with
	// no moment in which a frontend that stays is not served.
	Replace(ctx context.Context, all []Frontend) error
	// Update applies one change, at a cost in proportion to it. A removed address
	// may be one that was refused. After an error other than Refused, the caller
	// calls Replace.
	Update(ctx context.Context, changed []Frontend, removed []Address) error
	// Check returns an error that says what is missing if someone has removed rules, and the caller then calls Replace.
	// It is called every few seconds, so it must be cheap while the kernel's rules do not change. If the error is an
	// Outage, the caller only records it.
	Check(ctx context.Context) error
	// List reads the frontends from the kernel, without those of kind HealthCheck.
	List(ctx context.Context) ([]Listing, error)
	// Cleanup removes all that this back end ever installs, and nothing else.
	Cleanup(ctx context.Context) error
	// RemoveStock removes what kube-proxy leaves behind in the same mode, and
	// spares what this back end has installed.
	RemoveStock(ctx context.Context) error
}

// A Listing is a frontend as the kernel has it.
type Listing struct {
	Address
	// Service is as in Frontend, or empty if the kernel does not hold it.
	Service string
	// Backends are all that any client can be sent to, sorted, each once.
	Backends []netip.AddrPort
}

// Normalize sorts listings by address, and merges those of one address, so that each has its backends sorted and once.
func Normalize(all []Listing) []Listing {
	slices.SortStableFunc(all, func(a, b Listing) int { return a.Compare(b.Address) })
	merged := all[:0]
	for _, l := range all {
		if last := len(merged) - 1; last >= 0 && merged[last].Address == l.Address {
			l.Service, l.Backends, merged = merged[last].Service, append(merged[last].Backends, l.Backends...), merged[:last]
		}
		slices.SortFunc(l.Backends, netip.AddrPort.Compare)
		l.Backends = slices.Compact(l.Backends)
		merged = append(merged, l)
	}
	return merged
}

// Refused is the error of a Replace or Update that did all it was asked, except
// that these frontends could not be programmed and are now absent. It is never empty: see OrNil.
type Refused map[Address]error

func (r Refused) Error() string {
	first := slices.MinFunc(slices.Collect(maps.Keys(r)), Address.Compare)
	return fmt.Sprintf("%d frontends were refused; %s: %v", len(r), first, r[first])
}

// OrNil returns the refusals as an error, if there are any.
func (r Refused) OrNil() error {
	if len(r) == 0 {
		return nil
	}
	return r
}

// An Outage says that no rule of the secondary family can be written. It is why
// that family's frontends are Refused, although their older rules may remain.
// The back end tries again in Check.
type Outage struct {
	Family ipfamily.Family
	Err    error
}

func (o Outage) Error() string { return fmt.Sprintf("%s rules cannot be written: %v", o.Family, o.Err) }
