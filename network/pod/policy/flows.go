package policy

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"keelson/internal/wake"
	"keelson/internal/writes"
)

// A flowCleaner deletes the conntrack entries of addresses that have changed hands, since the packets of an
// established connection pass any policy. Each round reads the whole conntrack table, so requests share rounds.
type flowCleaner struct {
	deleteFlows func(context.Context, map[netip.Addr]bool) error
	// requested is sent for each request, and urgent if a pod waits for it.
	requested, urgent wake.Signal

	mu   sync.Mutex
	next *round
}

type round struct {
	addresses map[netip.Addr]bool
	// err is set before done is closed.
	done chan struct{}
	err  error
}

func newRound() *round { return &round{addresses: map[netip.Addr]bool{}, done: make(chan struct{})} }

func newFlowCleaner(deleteFlows func(context.Context, map[netip.Addr]bool) error) *flowCleaner {
	return &flowCleaner{deleteFlows: deleteFlows, requested: wake.New(), urgent: wake.New(), next: newRound()}
}

// deleteSoon returns the round that will take the addresses.
func (c *flowCleaner) deleteSoon(addresses []netip.Addr) *round {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, address := range addresses {
		c.next.addresses[address] = true
		c.requested.Send()
	}
	return c.next
}

func (c *flowCleaner) deleteNow(ctx context.Context, addresses []netip.Addr) error {
	if len(addresses) == 0 {
		return nil
	}
	r := c.deleteSoon(addresses)
	c.urgent.Send()
	if !wake.Await(ctx, r.done) {
		return ctx.Err()
	}
	return r.err
}

func (c *flowCleaner) run(ctx context.Context) {
	for wake.Await(ctx, c.requested) {
		c.mu.Lock()
		r := c.next
		c.next = newRound()
		c.mu.Unlock()
		began := time.Now()
		if len(r.addresses) > 0 {
			r.err = c.deleteFlows(ctx, r.addresses)
		}
		close(r.done)
		writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "network policy", Object: "conntrack"}, r.err)
		// However often other nodes' pods change, they take at most a twentieth of the time.
		pause := 20 * time.Since(began)
		if r.err != nil {
			pause = retryPeriod
			for address := range r.addresses {
				c.deleteSoon([]netip.Addr{address})
			}
		}
		wake.Sleep(ctx, pause, c.urgent)
	}
}
