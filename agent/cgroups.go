package agent

import (
	"cmp"
	"context"
	"log/slog"
	"slices"

	"keelson/agent/cgroup"
	"keelson/agent/node"
	"keelson/cri/spec"
)

// pendingCgroups is the cgroup tree, which cannot be made until the runtime has named its cgroup driver.
type pendingCgroups struct {
	tree  *cgroup.Tree
	ready chan struct{}
}

func (p *pendingCgroups) set(tree *cgroup.Tree) {
	p.tree = tree
	close(p.ready)
}

func (p *pendingCgroups) await(ctx context.Context) (*cgroup.Tree, error) {
	if !closed(ctx, p.ready) {
		return nil, ctx.Err()
	}
	return p.tree, nil
}

func (b *builder) setUpCgroups(ctx context.Context, n *node.Node) (*cgroup.Tree, error) {
	cfg := b.cfg
	driver, err := b.runtime.CgroupDriver(ctx)
	if err != nil {
		return nil, err
	}
	if driver != "" && driver != cfg.CgroupDriver {
		slog.Info("The runtime's cgroup driver overrides the configured one", "driver", driver)
	}
	o := cgroup.Options{
		Driver: cmp.Or(driver, cfg.CgroupDriver), Root: cfg.CgroupRoot, PerQOS: *cfg.CgroupsPerQOS,
		CPUCFSQuota: *cfg.CPUCFSQuota, CPUCFSQuotaPeriod: cfg.CPUCFSQuotaPeriod.Duration, PodPIDsLimit: *cfg.PodPidsLimit,
		Enforce: slices.Contains(cfg.EnforceNodeAllocatable, "pods"), Limit: n.CgroupLimit(),
	}
	if o.QOSReservedPercent, err = cfg.QOSReservedPercent(); err != nil {
		return nil, err
	}
	for _, r := range cfg.ReservedCgroups() {
		o.Reservations = append(o.Reservations, cgroup.Reservation(r))
	}
	if cfg.CPUManagerPolicy == "static" {
		o.SkipCPUQuota = spec.HasExclusiveCPUs
	}
	tree, err := cgroup.New(o)
	if err != nil {
		return nil, err
	}
	if cfg.KubeletCgroups != "" {
		if err := tree.Join(cfg.KubeletCgroups); err != nil {
			slog.Warn("Keelson stays in the cgroup that it was started in", "err", err)
		}
	}
	return tree, tree.Setup()
}
