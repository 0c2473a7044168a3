// Package nftables programs Services with nftables. Its counterpart is kube-proxy's nftables proxier.
//
// One table serves both IP families. A verdict map dispatches from a frontend's address to a
// chain that all frontends of the same shape share, and that chain looks up the backend in a
// map. So a Service is a few elements, a connection costs two hash lookups, and a change is
// one small transaction.
package nftables

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/netns"
	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

// A Dataplane programs frontends with nftables. It implements service.Dataplane.
type Dataplane struct {
	table  nfnl.Table
	layout layout
	conn   nfnl.Conn
	state  *tableState // nil until a Replace succeeds, and after a failure
	// monitor has been open since the table was last verified. ownCommits counts
	// the transactions of this back end that the monitor has not reported yet.
	monitor    *nfnl.Monitor
	ownCommits int
}

// New prepares the back end, and changes nothing.
func New(settings service.Settings) *Dataplane {
	return &Dataplane{table: nfnl.Table{Family: unix.NFPROTO_INET, Name: "keelson"}, layout: layout{Settings: settings}}
}

// NewForIPVS prepares a table that does what IPVS cannot: it rejects, drops and masquerades,
// and serves InCluster backends and frontends with affinity. IPVS balances the
// connections that it accepts. nodeIPs are the node's own addresses.
func NewForIPVS(settings service.Settings, nodeIPs []netip.Addr) *Dataplane {
	return &Dataplane{table: nfnl.Table{Family: unix.NFPROTO_INET, Name: "keelson-ipvs"}, layout: layout{settings, true, nodeIPs}}
}

// Supported tries each kind of rule on the kernel, and changes nothing.
func Supported(ctx context.Context) error {
	var conn nfnl.Conn
	defer conn.Close()
	if _, err := conn.Generation(); err != nil {
		return err
	}
	tx := &nfnl.Transaction{Table: nfnl.Table{Family: unix.NFPROTO_INET, Name: "keelson-trial"}}
	tx.AddTable()
	newTableState(layout{Settings: service.Settings{MasqueradeMark: 1}}, tx).apply(tx, []service.Frontend{{
		Address:  service.Address{IP: ipfamily.IPv4.Any(), Port: 1, Protocol: service.TCP},
		Kind:     service.NodePort,
		Backends: []service.Backend{{IP: familyOf(ipfamily.IPv4).loopback.Addr(), Port: 1}},
	}}, nil)
	// Before Linux 5.10, only a commit checks that each rule suits its hook. Such a kernel may lack reject before routing.
	err := netns.DoInNew(func() error {
		var elsewhere nfnl.Conn
		defer elsewhere.Close()
		return elsewhere.Commit(ctx, tx)
	})
	if errors.Is(err, netns.ErrCannotCreate) {
		err = conn.Try(ctx, tx)
	}
	return addRequirements(err)
}

// addRequirements adds this mode's kernel requirements to an error that suggests a missing feature.
func addRequirements(err error) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("%w (nftables mode needs Linux 5.9, for reject before routing, and the modules "+
			"nft_chain_nat, nft_nat, nft_masq, nft_ct, nft_numgen, nft_fib_inet and nft_reject_inet)", err)
	}
	return err
}

// Replace installs exactly these frontends, in one transaction. Clients keep
// their affinity.
func (d *Dataplane) Replace(ctx context.Context, all []service.Frontend) error {
	d.state = nil
	d.stopMonitor()
	if _, err := d.conn.Generation(); err != nil {
		return err
	}
	chains, err := d.table.Chains(ctx)
	if err != nil {
		return err
	}
	if len(chains) > 0 {
		if err = d.rewrite(ctx, chains, all); err == nil || ctx.Err() != nil {
			return err
		}
		slog.Warn("Cannot reuse the nftables table; making it anew", "err", err)
	}
	tx := &nfnl.Transaction{Table: d.table}
	tx.AddTable() // so that there is one to delete
	tx.DeleteTable()
	tx.AddTable()
	state := newTableState(d.layout, tx)
	state.apply(tx, all, nil)
	return addRequirements(d.commit(ctx, tx, state))
}

// rewrite replaces the table's contents, but keeps its base chains on their hooks and its affinity sets.
func (d *Dataplane) rewrite(ctx context.Context, chains []string, all []service.Frontend) error {
	sets, err := d.table.Sets(ctx)
	if err != nil {
		return err
	}
	tx := &nfnl.Transaction{Table: d.table}
	tx.AddTable()
	tx.FlushTable()
	for _, name := range sets {
		if isVerdictMap(name) {
			tx.FlushSet(name) // before Linux 6.4, a deleted map keeps its references to chains
		}
		if !strings.HasPrefix(name, affinityPrefix) {
			tx.DeleteSet(name)
		}
	}
	state := newTableState(d.layout, tx)
	state.apply(tx, all, nil)
	tx.DeleteChains(slices.DeleteFunc(chains, func(name string) bool { return state.chains[name].refs > 0 }))
	for _, name := range sets {
		if strings.HasPrefix(name, affinityPrefix) && state.sets[name].refs == 0 {
			tx.DeleteSet(name)
		}
	}
	return d.commit(ctx, tx, state)
}

func isVerdictMap(name string) bool {
	return slices.ContainsFunc(families(), func(f family) bool { return name == f.addressMap() || name == f.portMap() })
}

// Update applies one change in one transaction.
func (d *Dataplane) Update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	state := d.state
	if state == nil {
		return errNotInstalled
	}
	d.state = nil
	tx := &nfnl.Transaction{Table: d.table}
	state.apply(tx, changed, removed)
	return d.commit(ctx, tx, state)
}

var errNotInstalled = errors.New("the nftables table has not been installed")

func (d *Dataplane) commit(ctx context.Context, tx *nfnl.Transaction, state *tableState) error {
	if err := d.conn.Commit(ctx, tx); err != nil {
		return err
	}
	if d.state = state; !tx.Empty() {
		d.ownCommits++
	}
	return nil
}

// Cleanup removes the table.
func (d *Dataplane) Cleanup(ctx context.Context) error {
	d.state = nil
	d.stopMonitor()
	// A packet that is in the table as it is deleted misses the verdict map, but still matches
	// the set of Service addresses and is rejected. So empty that set first.
	for _, f := range families() {
		tx := &nfnl.Transaction{Table: d.table}
		tx.FlushSet(f.serviceIPs())
		_ = d.conn.Commit(ctx, tx) // the set may be absent, and deleteTables reports any other fault
	}
	return d.deleteTables(ctx, d.table)
}

// RemoveStock removes the tables of kube-proxy's nftables mode.
func (d *Dataplane) RemoveStock(ctx context.Context) error {
	return d.deleteTables(ctx, nfnl.Table{Family: unix.NFPROTO_IPV4, Name: "kube-proxy"}, nfnl.Table{Family: unix.NFPROTO_IPV6, Name: "kube-proxy"})
}

func (d *Dataplane) deleteTables(ctx context.Context, tables ...nfnl.Table) error {
	defer d.conn.Close()
	if _, err := d.conn.Generation(); errors.Is(err, nfnl.ErrAbsent) {
		return nil
	}
	for _, table := range tables {
		exists, _, err := table.State(ctx)
		if exists {
			tx := &nfnl.Transaction{Table: table}
			tx.DeleteTable()
			err = d.conn.Commit(ctx, tx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Check reads the table back only if another program has changed it. Transactions on other
// tables are common, and reading a set takes time quadratic in its size.
func (d *Dataplane) Check(ctx context.Context) (err error) {
	if d.state == nil {
		return errNotInstalled
	}
	if d.monitor != nil {
		if seen, err := d.monitor.Transactions(); err == nil && seen == d.ownCommits {
			d.ownCommits = 0
			return nil
		}
	}
	d.stopMonitor()
	if d.monitor, err = d.table.Monitor(); err != nil {
		return err
	}
	if err := d.verify(ctx); err != nil {
		d.stopMonitor()
		return fmt.Errorf("nftables table %s: %w", d.table.Name, err)
	}
	return nil
}

func (d *Dataplane) stopMonitor() {
	if d.monitor != nil {
		d.monitor.Close()
	}
	d.monitor, d.ownCommits = nil, 0
}

func (d *Dataplane) verify(ctx context.Context) error {
	switch exists, dormant, err := d.table.State(ctx); {
	case err != nil:
		return err
	case !exists:
		return errors.New("it was deleted")
	case dormant:
		return errors.New("it was made dormant")
	}
	rules := map[string]int{}
	if err := d.table.Rules(ctx, func(r nfnl.RuleSummary) { rules[r.Chain]++ }); err != nil {
		return err
	}
	for name, want := range d.state.chains {
		if rules[name] != want.size {
			return fmt.Errorf("chain %s has %d of its %d rules", name, rules[name], want.size)
		}
	}
	for name, want := range d.state.sets {
		if want.size == 0 {
			continue
		}
		found := 0
		if err := d.table.Elements(ctx, name, func(nfnl.Element) bool { found++; return true }); err != nil {
			return err
		}
		if found < want.size {
			return fmt.Errorf("set %s has %d of its %d elements", name, found, want.size)
		}
	}
	return nil
}
