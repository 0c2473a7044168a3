// Package hostrules keeps the iptables chains that stock's kubelet creates under
// makeIPTablesUtilChains, whichever proxy serves Services. CNI plugins and wrapper
// scripts look for them to learn whether the node uses iptables-nft or iptables-legacy.
package hostrules

import (
	"context"
	"errors"
	"time"

	"keelson/internal/ipfamily"
	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/internal/xtables"
)

const (
	hintChain   = "KUBE-IPTABLES-HINT"
	canaryChain = "KUBE-KUBELET-CANARY"
	// period is long because, on a node whose rules often change, each sync reads whole tables.
	period = time.Minute
)

// Run keeps KUBE-IPTABLES-HINT, KUBE-KUBELET-CANARY and KUBE-FIREWALL in place
// until ctx ends. A node works without them, so failures are only reported and retried.
func Run(ctx context.Context) error {
	var s syncer
	first := wake.Backoff(time.Second, period)
	for backoff := first; ; {
		err := s.sync(ctx)
		writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "the kubelet's iptables chains"}, err)
		delay := backoff.Step()
		if err == nil {
			delay, backoff = period, first
		}
		if !wake.Sleep(ctx, delay, nil) {
			return nil
		}
	}
}

// A syncer syncs the IP families separately, so that a failure in one does not block the other.
type syncer struct{ v4, v6 familySyncer }

type familySyncer struct {
	tool    *xtables.Tool
	changes xtables.ChangeDetector
	// absent is set if the node has no iptables for this family.
	absent bool
}

func (s *syncer) sync(ctx context.Context) error {
	err := errors.Join(s.v4.sync(ctx, ipfamily.IPv4), s.v6.sync(ctx, ipfamily.IPv6))
	if s.v4.absent && s.v6.absent {
		*s = syncer{} // iptables may be installed later
	}
	return err
}

func (s *familySyncer) sync(ctx context.Context, family ipfamily.Family) (err error) {
	if s.tool == nil && !s.absent {
		s.tool, err = xtables.Probe(ctx, family)
		s.absent = errors.Is(err, xtables.ErrAbsent)
	}
	if s.absent {
		return nil
	} else if err != nil {
		return err
	}
	tables := []string{"mangle", "nat", "filter"}
	return s.changes.Verify([]*xtables.Tool{s.tool}, tables, func() error { return ensureChains(ctx, s.tool, tables) })
}

// ensureChains adds what the tables lack, and removes duplicate jumps.
func ensureChains(ctx context.Context, tool *xtables.Tool, tables []string) error {
	kernel, err := tool.Read(ctx, tables...)
	if err != nil {
		return err
	}
	ensure := func(table, chain string) {
		if err == nil && kernel[table].Chains[chain] == 0 {
			err = tool.ClearChain(ctx, table, chain)
		}
	}
	ensure("mangle", hintChain)
	for _, table := range tables {
		ensure(table, canaryChain)
	}
	if err != nil || tool.Family != ipfamily.IPv4 {
		return err
	}
	var tx xtables.Transaction
	tx.DeleteDuplicateFirewallJumps(kernel["filter"])
	return errors.Join(tool.EnsureFirewall(ctx, kernel["filter"]), tool.Restore(ctx, new(xtables.Script).Add("filter", &tx)))
}
