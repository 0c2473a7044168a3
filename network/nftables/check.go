package nftables

import (
	"context"
	"errors"
	"fmt"

	"keelson/network/nftables/nfnl"
)

// countLimit is the largest set whose elements are all counted. Every pod with a
// host port makes a transaction, so of larger sets Check only notices a flush.
const countLimit = 2000

// Check reads the table back if someone else has made any transaction.
func (d *Dataplane) Check(ctx context.Context) error {
	if d.ledger == nil {
		return errNotInstalled
	}
	before, err := d.conn.Generation()
	if err != nil || before == d.verified {
		return err
	}
	if err := d.verify(ctx); err != nil {
		return fmt.Errorf("nftables table %s: %w", d.table.Name, err)
	}
	d.verified = before
	return nil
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
		if rules[name] < want.size {
			return fmt.Errorf("chain %s has %d of its %d rules", name, rules[name], want.size)
		}
	}
	for name, want := range d.ledger.sets {
		if want.size == 0 {
			continue
		}
		found, enough := 0, want.size
		if enough > countLimit {
			enough = 1
		}
		if err := d.table.Elements(ctx, name, func(nfnl.Element) bool { found++; return found < enough }); err != nil {
			return err
		}
		if found < enough {
			return fmt.Errorf("set %s has %d of its %d elements", name, found, want.size)
		}
	}
	return nil
}
