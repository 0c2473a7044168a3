package nftables

import (
	"context"
	"errors"
	"fmt"

	"keelson/internal/nfnl"
)

// Check reads the table back if someone else has changed it. Others' transactions on other
// tables are common, and reading a large set takes time in the square of its size.
func (d *Dataplane) Check(ctx context.Context) (err error) {
	if d.ledger == nil {
		return errNotInstalled
	}
	if d.monitor != nil {
		if heard, err := d.monitor.Transactions(); err == nil && heard == d.commits {
			d.commits = 0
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
	d.monitor, d.commits = nil, 0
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
	if err := d.table.Rules(ctx, func(r nfnl.Digest) { rules[r.Chain]++ }); err != nil {
		return err
	}
	for name, want := range d.ledger.chains {
		if rules[name] != want.size {
			return fmt.Errorf("chain %s has %d of its %d rules", name, rules[name], want.size)
		}
	}
	for name, want := range d.ledger.sets {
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
