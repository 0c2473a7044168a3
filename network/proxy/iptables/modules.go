package iptables

import (
	"context"
	"fmt"

	"keelson/internal/xtables"
	"keelson/network/proxy/service"
)

// A module is an optional part of the kernel, with a rule that needs it.
type module struct{ name, rule string }

func modulesFor(f service.Frontend) []module {
	var needs []module
	if f.Affinity > 0 {
		needs = append(needs, module{"xt_recent", "-m recent --name " + trialChain + " --set"})
	}
	if f.Protocol == service.SCTP {
		needs = append(needs, module{"xt_sctp", "-p sctp -m sctp --dport 1"})
	}
	return needs
}

// lacks says which module the kernel lacks for a frontend, if any: one rule that
// it refuses would fail the transaction for all Services. With err, nothing is known.
func (r *ruleset) lacks(ctx context.Context, f service.Frontend) (lack, err error) {
	for _, m := range modulesFor(f) {
		lack, known := r.trials[m.name]
		if !known {
			if lack = r.try(ctx, m.rule); lack != nil {
				// The verdict is kept, so a lock that someone held must not be taken for it.
				if err := r.try(ctx, "-j RETURN"); err != nil {
					return nil, err
				}
				lack = r.try(ctx, m.rule)
			}
			r.trials[m.name] = lack
		}
		if lack != nil {
			return fmt.Errorf("it needs the kernel module %s: %w", m.name, lack), nil
		}
	}
	return nil, nil
}

// try writes a rule in a chain that nothing leads to, and removes it.
func (r *ruleset) try(ctx context.Context, rule string) error {
	var add, remove xtables.Transaction
	add.WriteChain(trialChain, rule)
	remove.DeleteChain(trialChain)
	return r.tool.Restore(ctx, new(xtables.Script).Add("nat", &add).Add("nat", &remove))
}
