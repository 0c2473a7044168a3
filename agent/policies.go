package agent

import (
	"cmp"
	"context"
	"log/slog"
	"slices"

	"keelson/agent/cgroup"
)

type policyParts struct{}

func (a *Agent) wirePolicies() error { return nil }

func (a *Agent) setUpCgroups(ctx context.Context) (*cgroup.Tree, error) {
	cfg := a.cfg
	driver, err := a.runtime.CgroupDriver(ctx)
	if err != nil {
		return nil, err
	}
	if driver != "" && driver != cfg.CgroupDriver {
		slog.Info("The runtime's cgroup driver overrides the configured one", "driver", driver)
	}
	tree, err := cgroup.New(cgroup.Options{
		Driver: cmp.Or(driver, cfg.CgroupDriver), Root: cfg.CgroupRoot, PerQOS: *cfg.CgroupsPerQOS,
		CPUCFSQuota: *cfg.CPUCFSQuota, CPUCFSQuotaPeriod: cfg.CPUCFSQuotaPeriod.Duration, PodPIDsLimit: *cfg.PodPidsLimit,
		Enforce: slices.Contains(cfg.EnforceNodeAllocatable, "pods"), Limit: a.node.CgroupLimit(),
	})
	if err != nil {
		return nil, err
	}
	return tree, tree.Setup()
}
