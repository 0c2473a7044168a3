package iptables

import (
	"context"
	"fmt"

	"keelson/internal/xtables"
	"keelson/network/proxy/service"
)

// A module is an optional kernel module, with a rule that needs it.
type module struct{ name, rule string }

func requiredModules(f service.Frontend) []module {
	var modules []module
	if f.Affinity > 0 {
		modules = append(modules, module{"xt_recent", "-m recent --name " + probeChain + " --set"})
	}
	if f.Protocol == service.SCTP {
		modules = append(modules, module{"xt_sctp", "-p sctp -m sctp --dport 1"})
	}
	return modules
}

// missingModule returns, as missing, the module that the kernel lacks for a frontend. One rule that
// the kernel refuses would fail the transaction for all Services. err means that the probe itself failed.
func (r *ruleset) missingModule(ctx context.Context, f service.Frontend) (missing, err error) {
	for _, m := range requiredModules(f) {
		missing, known := r.moduleErrors[m.name]
		if !known {
			if missing = r.probe(ctx, m.rule); missing != nil {
				// The result is cached, so first rule out a cause such as a held xtables lock.
				if err := r.probe(ctx, "-j RETURN"); err != nil {
					return nil, err
				}
				missing = r.probe(ctx, m.rule)
			}
			r.moduleErrors[m.name] = missing
		}
		if missing != nil {
			return fmt.Errorf("it needs the kernel module %s: %w", m.name, missing), nil
		}
	}
	return nil, nil
}

// probe writes a rule in an unreferenced chain, and deletes the chain. It uses
// iptables-restore, because that is the program that must accept the real rules.
func (r *ruleset) probe(ctx context.Context, rule string) error {
	var add, remove xtables.Transaction
	add.WriteChain(probeChain, rule)
	remove.DeleteChain(probeChain)
	return r.tool.Restore(ctx, new(xtables.Script).Add("nat", &add).Add("nat", &remove))
}
