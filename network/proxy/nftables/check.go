package nftables

import (
	"context"
	"errors"
	"fmt"

	"keelson/internal/nfnl"
)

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
