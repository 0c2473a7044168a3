// Package hostrules owns the iptables chains that a kubelet keeps, whatever
// serves Services. CNIs and wrapper scripts look for them to learn which
// variant of iptables the node uses.
package hostrules

import (
	"context"
	"errors"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/ipfamily"
	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/internal/xtables"
)

const (
	hintChain   = "KUBE-IPTABLES-HINT"
	canaryChain = "KUBE-KUBELET-CANARY"
	// period is long because, on a busy node, each look reads whole tables.
	period = time.Minute
)

// Run keeps KUBE-IPTABLES-HINT, KUBE-KUBELET-CANARY and KUBE-FIREWALL in place
// until ctx ends. A node works without them, so failures are reported and retried.
func Run(ctx context.Context) error {
	var k keeper
	first := wait.Backoff{Duration: time.Second, Factor: 2, Steps: math.MaxInt, Cap: period}
	for retry := first; ; {
		err := k.ensure(ctx)
		writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "the kubelet's iptables chains"}, err)
		pause := retry.Step()
		if err == nil {
			pause, retry = period, first
		}
		if !wake.Sleep(ctx, pause, nil) {
			return nil
		}
	}
}

// A keeper looks after each family by itself, so that one's failure holds up no other.
type keeper struct{ v4, v6 familyKeeper }

type familyKeeper struct {
	tool  *xtables.Tool
	watch xtables.Watch
	// absent is set for a family that the node lacks, while it has the other.
	absent bool
}

func (k *keeper) ensure(ctx context.Context) error {
	err := errors.Join(k.v4.ensure(ctx, ipfamily.IPv4), k.v6.ensure(ctx, ipfamily.IPv6))
	if k.v4.absent && k.v6.absent {
		*k = keeper{} // iptables may be installed later
	}
	return err
}

func (k *familyKeeper) ensure(ctx context.Context, family ipfamily.Family) (err error) {
	if k.tool == nil && !k.absent {
		k.tool, err = xtables.Find(ctx, family, xtables.System)
		k.absent = errors.Is(err, xtables.ErrAbsent)
	}
	if k.absent {
		return nil
	} else if err != nil {
		return err
	}
	tables := []string{"mangle", "nat", "filter"}
	return k.watch.Verify([]*xtables.Tool{k.tool}, tables, func() error {
		kernel, err := k.tool.Read(ctx, tables...)
		if err != nil {
			return err
		}
		script := &xtables.Script{}
		for _, name := range tables {
			script.Add(name, missing(family, name, kernel[name]))
		}
		return k.tool.Restore(ctx, script)
	})
}

// missing returns the transaction that adds what a table lacks, and removes what it has twice.
func missing(family ipfamily.Family, table string, kernel *xtables.Table) *xtables.Transaction {
	tx := &xtables.Transaction{}
	if kernel.Chains[canaryChain] == 0 {
		tx.Write(canaryChain)
	}
	if table == "mangle" && kernel.Chains[hintChain] == 0 {
		tx.Write(hintChain)
	}
	if table == "filter" && family == ipfamily.IPv4 {
		xtables.GuardLoopback(kernel, tx)
		xtables.DeleteRepeatedGuards(kernel, tx)
	}
	return tx
}
