// Package nftables owns the nftables back end.
//
// One table serves both families. A verdict map leads from a frontend's address
// to a chain that it shares with all frontends of the same shape, and that chain
// finds the backend in a map. So a Service is a few elements, a connection costs
// two hash lookups, and a change is one small transaction.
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
	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

// A Dataplane programs frontends with nftables. It implements service.Dataplane.
type Dataplane struct {
	table  nfnl.Table
	layout layout
	conn   nfnl.Conn
	ledger *ledger
	// monitor has listened since the table was last found whole, and has yet to tell of so many commits of our own.
	monitor *nfnl.Monitor
	commits int
}

// New prepares the back end, and changes nothing.
func New(settings service.Settings) *Dataplane {
	return &Dataplane{table: nfnl.Table{Family: unix.NFPROTO_INET, Name: "keelson"}, layout: layout{Settings: settings}}
}

// NewForIPVS prepares a table that does what IPVS cannot: it refuses and
// masquerades, and serves InCluster and frontends with affinity. The connections
// that it lets pass are for IPVS to balance. nodeIPs are the node's own addresses.
func NewForIPVS(settings service.Settings, nodeIPs []netip.Addr) *Dataplane {
	return &Dataplane{table: nfnl.Table{Family: unix.NFPROTO_INET, Name: "keelson-ipvs"}, layout: layout{settings, true, nodeIPs}}
}

// Supported tries each kind of rule on the kernel, and changes nothing.
func Supported(ctx context.Context) error {
	d := New(service.Settings{MasqueradeMark: 1})
	defer d.conn.Close()
	if _, err := d.conn.Generation(); err != nil {
		return err
	}
	tx := &nfnl.Transaction{Table: nfnl.Table{Family: unix.NFPROTO_INET, Name: "keelson-trial"}}
	tx.AddTable()
	newLedger(d.layout, tx).apply(tx, []service.Frontend{{
		Address:  service.Address{IP: ipfamily.IPv4.Any(), Port: 1, Protocol: service.TCP},
		Kind:     service.NodePort,
		Backends: []service.Backend{{IP: familyOf(ipfamily.IPv4).loopback.Addr(), Port: 1}},
	}}, nil)
	return explain(d.conn.Try(ctx, tx))
}

// explain adds to the kernel's terse refusal of a new table what it may lack.
func explain(err error) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("%w (nftables mode needs Linux 5.9, for reject before routing, and the modules "+
			"nft_chain_nat, nft_nat, nft_masq, nft_ct, nft_numgen, nft_fib_inet and nft_reject_inet)", err)
	}
	return err
}

// Replace installs exactly these frontends, in one transaction. Clients keep
// their affinity.
func (d *Dataplane) Replace(ctx context.Context, all []service.Frontend) error {
	d.ledger = nil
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
	tx.AddTable()
	tx.DeleteTable()
	tx.AddTable()
	book := newLedger(d.layout, tx)
	book.apply(tx, all, nil)
	return explain(d.commit(ctx, tx, book))
}

// rewrite replaces the table's contents, but not its hooks or its sets of clients.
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
			tx.FlushSet(name) // before Linux 6.4, a deleted map holds on to its chains
		}
		if !strings.HasPrefix(name, affinityPrefix) {
			tx.DeleteSet(name)
		}
	}
	book := newLedger(d.layout, tx)
	book.apply(tx, all, nil)
	tx.DeleteChains(slices.DeleteFunc(chains, func(name string) bool { return book.chains[name].users > 0 }))
	for _, name := range sets {
		if strings.HasPrefix(name, affinityPrefix) && book.sets[name].users == 0 {
			tx.DeleteSet(name)
		}
	}
	return d.commit(ctx, tx, book)
}

func isVerdictMap(name string) bool {
	return slices.ContainsFunc(families(), func(f family) bool { return name == f.addressMap() || name == f.portMap() })
}

// Update applies one change in one transaction.
func (d *Dataplane) Update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	book := d.ledger
	if book == nil {
		return errNotInstalled
	}
	d.ledger = nil
	tx := &nfnl.Transaction{Table: d.table}
	book.apply(tx, changed, removed)
	return d.commit(ctx, tx, book)
}

var errNotInstalled = errors.New("the nftables table has not been installed")

func (d *Dataplane) commit(ctx context.Context, tx *nfnl.Transaction, book *ledger) error {
	if err := d.conn.Commit(ctx, tx); err != nil {
		return err
	}
	if d.ledger = book; !tx.Empty() {
		d.commits++
	}
	return nil
}

// Cleanup removes the table.
func (d *Dataplane) Cleanup(ctx context.Context) error {
	d.ledger = nil
	d.stopMonitor()
	return deleteTables(ctx, d.table)
}

// RemoveStock removes the tables of kube-proxy's nftables mode.
func (d *Dataplane) RemoveStock(ctx context.Context) error {
	return deleteTables(ctx, nfnl.Table{Family: unix.NFPROTO_IPV4, Name: "kube-proxy"}, nfnl.Table{Family: unix.NFPROTO_IPV6, Name: "kube-proxy"})
}

func deleteTables(ctx context.Context, tables ...nfnl.Table) error {
	var conn nfnl.Conn
	defer conn.Close()
	if _, err := conn.Generation(); errors.Is(err, nfnl.ErrAbsent) {
		return nil
	}
	for _, table := range tables {
		exists, _, err := table.State(ctx)
		if exists {
			tx := &nfnl.Transaction{Table: table}
			tx.DeleteTable()
			err = conn.Commit(ctx, tx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
