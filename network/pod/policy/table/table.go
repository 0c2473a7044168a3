// Package table owns the nftables table that enforces NetworkPolicies. It writes what package compiler decides.
package table

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"keelson/internal/nfnl"
	"keelson/network/pod/policy/compiler"
)

// Name is the table's name, in the family inet.
const Name = "keelson-policy"

func id() nfnl.Table { return nfnl.Table{Family: unix.NFPROTO_INET, Name: Name} }

// A Table writes the kernel's table. Its zero value is ready for use, by one goroutine.
type Table struct {
	// OnTransaction, if set, is called from another goroutine when Intact may have a new answer.
	OnTransaction func()

	conn nfnl.Conn
	// monitor is nil unless the kernel has what Replace and Update last wrote. ownCommits counts the
	// transactions of this Table that it has not reported yet.
	monitor    *nfnl.Monitor
	ownCommits int
}

// Close releases the sockets, and leaves the kernel as it is.
func (t *Table) Close() {
	t.stopMonitor()
	t.conn.Close()
}

func (t *Table) stopMonitor() {
	if t.monitor != nil {
		t.monitor.Close()
	}
	t.monitor, t.ownCommits = nil, 0
}

// Intact reports whether Update may be called: no write has failed since Replace, and no other program has changed the table.
func (t *Table) Intact() bool {
	if t.monitor == nil {
		return false
	}
	seen, err := t.monitor.Transactions()
	if err == nil && seen != t.ownCommits {
		slog.Warn("Another program has changed the table of network policies; writing it again", "table", Name)
	}
	if err != nil || seen != t.ownCommits {
		t.stopMonitor()
	}
	t.ownCommits = 0
	return t.monitor != nil
}

// Replace makes the table hold just what a change adds, in one transaction. It returns the addresses that it took
// out of sets of peers, which an earlier process may have put there for pods that have gone.
func (t *Table) Replace(ctx context.Context, all compiler.Change) (released []netip.Addr, err error) {
	t.stopMonitor()
	if _, err := t.conn.Generation(); err != nil {
		return nil, err
	}
	chains, err := id().Chains(ctx)
	if err != nil {
		return nil, err
	}
	if released, err = formerPeers(ctx, all); err != nil {
		return nil, err
	}
	base := baseChains(Dropped(ctx))
	if len(chains) > 0 {
		err = t.rewrite(ctx, chains, base, all)
	}
	if len(chains) == 0 || err != nil {
		tx := &nfnl.Transaction{Table: id()}
		tx.AddTable() // so that there is one to delete
		tx.DeleteTable()
		tx.AddTable()
		if err := t.fill(ctx, tx, base, all); err != nil {
			return nil, err
		}
	}
	if t.monitor, err = id().Monitor(); err != nil {
		return nil, err
	}
	if t.OnTransaction != nil {
		err = t.monitor.Notify(t.OnTransaction)
	}
	if exists, _, failure := id().State(ctx); err != nil || !exists {
		t.stopMonitor()
		return nil, errors.Join(fmt.Errorf("cannot watch nftables table %s", Name), err, failure)
	}
	return released, nil
}

// rewrite keeps the base chains on their hooks. A packet could pass between a new chain's hook and an old one's.
func (t *Table) rewrite(ctx context.Context, chains []string, base []nfnl.Chain, all compiler.Change) error {
	sets, err := id().Sets(ctx)
	if err != nil {
		return err
	}
	tx := &nfnl.Transaction{Table: id()}
	tx.AddTable()
	tx.FlushTable()
	kept := baseSets()
	for _, name := range sets {
		if slices.ContainsFunc(kept, func(set nfnl.Set) bool { return set.Name == name }) {
			tx.FlushSet(name)
		} else {
			tx.DeleteSet(name)
		}
	}
	wanted := map[string]bool{}
	for _, chain := range base {
		wanted[chain.Name] = true
	}
	for _, chain := range all.AddChains {
		wanted[chain.Name] = true
	}
	tx.DeleteChains(slices.DeleteFunc(chains, func(name string) bool { return wanted[name] }))
	return t.fill(ctx, tx, base, all)
}

func (t *Table) fill(ctx context.Context, tx *nfnl.Transaction, base []nfnl.Chain, all compiler.Change) error {
	for _, set := range baseSets() {
		tx.AddSet(set)
	}
	for _, chain := range base {
		tx.AddChain(chain)
	}
	encode(tx, all)
	err := t.conn.Commit(ctx, tx)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("%w (network policies need the modules nft_ct and nft_fib_inet)", err)
	}
	return err
}

// formerPeers returns the addresses that a set of pods has in the kernel, and not in a change that holds everything.
func formerPeers(ctx context.Context, all compiler.Change) (former []netip.Addr, _ error) {
	installed, err := id().Sets(ctx)
	if err != nil || len(installed) == 0 {
		return nil, err
	}
	kept := map[compiler.Element]bool{}
	for _, e := range all.AddElements {
		kept[compiler.Element{Set: e.Set, Address: e.Address}] = true
	}
	for _, set := range all.AddSets {
		for _, f := range families() {
			if set.Kind == compiler.AddressRanges || !slices.Contains(installed, f.prefix+set.Name) {
				continue
			}
			err := id().Elements(ctx, f.prefix+set.Name, func(e nfnl.Element) bool {
				address := f.addressOf(e)
				if !kept[compiler.Element{Set: set.Name, Address: address}] && !kept[compiler.Element{Set: compiler.PodsSet, Address: address}] {
					former = append(former, address)
				}
				return true
			})
			if err != nil {
				return nil, err
			}
		}
	}
	return former, nil
}

// Update makes one change in one transaction. After an error, call Replace.
func (t *Table) Update(ctx context.Context, change compiler.Change) error {
	tx := &nfnl.Transaction{Table: id()}
	if encode(tx, change); tx.Empty() {
		return nil
	}
	if err := t.conn.Commit(ctx, tx); err != nil {
		t.stopMonitor()
		return err
	}
	t.ownCommits++
	return nil
}

// CloseAddresses takes addresses out of the set of pods, in a table whose other content need not be known. It does
// nothing if there is no table. Afterwards the table is not Intact.
func (t *Table) CloseAddresses(ctx context.Context, addresses []netip.Addr) error {
	t.stopMonitor()
	if exists, err := t.exists(ctx); err != nil || !exists {
		return err
	}
	tx := &nfnl.Transaction{Table: id()}
	for _, address := range addresses {
		// Deleting an element that is not there would fail.
		for _, write := range []func(nfnl.Elements){tx.AddElements, tx.DeleteElements} {
			elements := nfnl.Elements{}
			encodeElement(elements, compiler.Element{Set: compiler.PodsSet, Address: address})
			write(elements)
		}
	}
	return t.conn.Commit(ctx, tx)
}

func (t *Table) exists(ctx context.Context) (bool, error) {
	if _, err := t.conn.Generation(); errors.Is(err, nfnl.ErrAbsent) {
		return false, nil
	}
	exists, _, err := id().State(ctx)
	return exists, err
}

// Remove deletes the table, if there is one.
func (t *Table) Remove(ctx context.Context) error {
	defer t.Close()
	if exists, err := t.exists(ctx); err != nil || !exists {
		return err
	}
	tx := &nfnl.Transaction{Table: id()}
	tx.DeleteTable()
	return t.conn.Commit(ctx, tx)
}

// Dropped reads the number of dropped packets for each reason: "ingress", "egress" and "closed". It leaves out the
// counters that it cannot read, as when there is no table.
func Dropped(ctx context.Context) map[string]uint64 {
	dropped := map[string]uint64{}
	for _, reason := range reasons() {
		if count, err := id().Packets(ctx, dropChain(reason)); err == nil {
			dropped[reason] = count
		}
	}
	return dropped
}
