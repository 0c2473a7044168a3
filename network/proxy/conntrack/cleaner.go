// Package conntrack owns the proxy's use of the kernel's connection tracking table: the sysctls, and the deletion of
// UDP flows that a change to a Service has made stale. kube-proxy's counterpart is its conntrack reconciler.
package conntrack

import (
	"context"
	"maps"
	"net/netip"
	"sync"
	"time"

	"keelson/internal/ipfamily"
	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/network/proxy/service"
)

const (
	// minInterval is the pause between two dumps, so that a UDP Service that changes often does not keep one running.
	minInterval = 200 * time.Millisecond
	retryAfter  = 5 * time.Second
)

// A Cleaner deletes UDP flows that lead to no endpoint. UDP has no close, so a client that keeps sending would keep
// such a flow alive, and lose its packets forever.
type Cleaner struct {
	observe func(family ipfamily.Family, deleted int, took time.Duration)
	wake    wake.Signal

	mu      sync.Mutex
	serving targets // of every UDP frontend
	pending targets // of those whose flows may be stale
}

// targets maps each address to the backends that its flows may lead to.
type targets map[service.Address][]service.Backend

// NewCleaner returns a cleaner that calls observe after each pass over the table.
func NewCleaner(observe func(family ipfamily.Family, deleted int, took time.Duration)) *Cleaner {
	return &Cleaner{observe: observe, wake: wake.New(), serving: targets{}, pending: targets{}}
}

// Replace is called after a full sync. Any frontend may have been without rules for a while, so the flows of all are
// checked.
func (c *Cleaner) Replace(all []service.Frontend) {
	c.mu.Lock()
	for address := range c.serving {
		c.pending[address] = nil
	}
	c.serving = targets{}
	c.mu.Unlock()
	c.Update(all, nil)
}

// Update is called after the rules of a change are written. It does not block.
func (c *Cleaner) Update(changed []service.Frontend, removed []service.Address) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, address := range removed {
		if address.Protocol == service.UDP {
			delete(c.serving, address)
			c.pending[address] = nil
		}
	}
	for _, f := range changed {
		if f.Protocol == service.UDP {
			c.serving[f.Address], c.pending[f.Address] = f.Serving, f.Serving
		}
	}
	if len(c.pending) > 0 {
		c.wake.Send()
	}
}

// Run cleans until ctx ends: one pass over the table for all changes since the last.
func (c *Cleaner) Run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-c.wake:
		}
		c.mu.Lock()
		batch := c.pending
		c.pending = targets{}
		c.mu.Unlock()

		pause := minInterval
		err := c.clean(ctx, batch)
		if writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "removal of stale UDP flows"}, err); err != nil {
			c.mu.Lock()
			maps.Copy(batch, c.pending)
			c.pending = batch
			c.mu.Unlock()
			c.wake.Send()
			pause = retryAfter
		}
		if !wake.Sleep(ctx, pause, nil) {
			return nil
		}
	}
}

func (c *Cleaner) clean(ctx context.Context, batch targets) error {
	families := map[ipfamily.Family]bool{}
	for address := range batch {
		families[address.Family()] = true
	}
	for family := range families {
		start := time.Now()
		onNode, err := nodeAddresses(batch)
		if err != nil {
			return err
		}
		deleted, err := deleteUDP(ctx, family, func(f flow) bool { return batch.stale(f, onNode) && c.stillStale(f, onNode) })
		c.observe(family, deleted, time.Since(start))
		if err != nil {
			return err
		}
	}
	return nil
}

// stillStale spares a flow to a backend that was added while the dump was running.
func (c *Cleaner) stillStale(f flow, onNode map[netip.Addr]bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	backends, _ := c.serving.of(f.destination, onNode)
	return !service.HasBackend(backends, f.replier)
}

// A flow is an entry of the table: where the client sent it, and where it went.
type flow struct{ destination, replier netip.AddrPort }

// stale reports whether a flow is for one of the addresses, and went to none of
// its backends: to one that has left, or nowhere since there were no rules yet.
func (t targets) stale(f flow, onNode map[netip.Addr]bool) bool {
	backends, found := t.of(f.destination, onNode)
	return found && !service.HasBackend(backends, f.replier)
}

func (t targets) of(destination netip.AddrPort, onNode map[netip.Addr]bool) ([]service.Backend, bool) {
	address := service.AddressOf(destination, service.UDP)
	backends, found := t[address]
	if !found && (onNode[address.IP] || address.IP.IsLoopback()) {
		backends, found = t[address.AsNodePort()]
	}
	return backends, found
}
