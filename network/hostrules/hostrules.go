// Package hostrules owns the iptables chains that a kubelet keeps, whatever
// serves Services. CNIs and wrapper scripts look for them to learn which
// variant of iptables the node uses.
package hostrules

import (
	"context"
	"log/slog"
	"time"

	"keelson/network/iptables/xtables"
	"keelson/network/service"
)

const (
	hintChain   = "KUBE-IPTABLES-HINT"
	canaryChain = "KUBE-KUBELET-CANARY"
	// period is long because, on a busy node, each look reads whole tables.
	period = time.Minute
)

// Run keeps KUBE-IPTABLES-HINT, KUBE-KUBELET-CANARY and KUBE-FIREWALL in place
// until ctx ends. A node works without them, so failures are logged and retried.
func Run(ctx context.Context) error {
	var k keeper
	var reported string
	for {
		if err := k.ensure(ctx); err == nil {
			reported = ""
		} else if ctx.Err() == nil && err.Error() != reported {
			reported = err.Error()
			slog.Warn("Cannot keep the node's iptables chains in place; will retry", "err", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(period):
		}
	}
}

type keeper struct {
	tools []*xtables.Tool
	watch xtables.Watch
}

func (k *keeper) ensure(ctx context.Context) (err error) {
	if k.tools == nil {
		if k.tools, err = xtables.FindAll(ctx, xtables.System); err != nil {
			return err
		}
	}
	tables := []string{"mangle", "nat", "filter"}
	return k.watch.Verify(k.tools, tables, func() error {
		for _, tool := range k.tools {
			script := &xtables.Script{}
			for _, name := range tables {
				kernel, err := tool.Read(ctx, name)
				if err != nil {
					return err
				}
				script.Add(name, missing(tool.Family, name, kernel))
			}
			if err := tool.Restore(ctx, script); err != nil {
				return err
			}
		}
		return nil
	})
}

// missing returns the transaction that adds what a table lacks.
func missing(family service.Family, table string, kernel *xtables.Table) *xtables.Transaction {
	tx := &xtables.Transaction{}
	if kernel.Chains[canaryChain] == 0 {
		tx.Write(canaryChain)
	}
	if table == "mangle" && kernel.Chains[hintChain] == 0 {
		tx.Write(hintChain)
	}
	if table == "filter" && family == service.IPv4 {
		xtables.GuardLoopback(kernel, tx)
	}
	return tx
}
