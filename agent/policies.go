package agent

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/utils/cpuset"

	"keelson/agent/cgroup"
	"keelson/agent/config"
	"keelson/agent/resources"
	"keelson/agent/resources/cpus"
	"keelson/agent/resources/memory"
	"keelson/agent/resources/topology"
	"keelson/cri/spec"
)

type policyParts struct {
	resources *resources.Resources
}

// wirePolicies composes the CPU, memory and topology policies and the devices.
func (a *Agent) wirePolicies() error {
	cfg, node := a.cfg, &a.pods.machine.Spec
	node.StaticCPUs, node.StaticMemory = cfg.CPUManagerPolicy == "static", cfg.MemoryManagerPolicy == "Static"
	node.LimitedSwap = cfg.MemorySwap.SwapBehavior == "LimitedSwap"
	if swap := a.node.Current().Status.NodeInfo.Swap; swap != nil && swap.Capacity != nil {
		node.Swap = *swap.Capacity
	}
	if node.LimitedSwap && (!node.CgroupV2 || !node.Host.SwapControl) {
		slog.Warn("LimitedSwap needs cgroup v2 with swap accounting, so containers run as with NoSwap")
	}
	o := resources.Options{Devices: a.devices, PodScope: cfg.TopologyManagerScope == "pod", RootDir: cfg.RootDir, Runtime: a.runtime, Pods: a.pods.pool}
	if aligns := cfg.TopologyManagerPolicy != topology.None; aligns || node.StaticCPUs || node.StaticMemory {
		machine, err := topology.Read(os.DirFS("/sys"))
		if err != nil {
			return err
		}
		var badCPUs, badMemory error
		if node.StaticCPUs {
			o.CPUs, badCPUs = a.cpuPolicy(machine)
		}
		if node.StaticMemory {
			o.Memory, badMemory = a.memoryPolicy(machine)
		}
		if aligns {
			options, _ := topology.ParseOptions(cfg.TopologyManagerPolicyOptions) // validated
			o.Topology, err = topology.NewPolicy(cfg.TopologyManagerPolicy, options, machine)
		}
		if err := errors.Join(badCPUs, badMemory, err); err != nil {
			return err
		}
	}
	a.resources = resources.New(o)
	a.pods.machine.Resources = a.resources
	a.parts = append(a.parts, func(ctx context.Context) error {
		if !closed(ctx, a.treeReady) {
			return nil
		}
		return a.resources.Run(ctx)
	})
	return nil
}

func (a *Agent) cpuPolicy(machine *topology.Machine) (*cpus.Policy, error) {
	options, badOptions := cpus.ParseOptions(a.cfg.CPUManagerPolicyOptions)
	listed, badList := cpuset.Parse(a.cfg.ReservedSystemCPUs)
	reserved, err := a.cfg.Reserved()
	if err := errors.Join(badOptions, badList, err); err != nil {
		return nil, err
	}
	// Value rounds up, so a fraction reserves a whole CPU.
	policy, err := cpus.New(machine, cpus.Settings{Options: options, Reserved: listed, ReservedCount: int(reserved.Cpu().Value())})
	if err != nil {
		return nil, err
	}
	unheld := func() int { return policy.Shared().Intersection(policy.Allocatable()).Size() }
	a.metrics.MustRegister(
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_cpu_manager_shared_pool_size_millicores", Help: "The shared CPUs that are not reserved."},
			func() float64 { return float64(1000 * unheld()) }),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_cpu_manager_exclusive_cpu_allocation_count", Help: "The CPUs that containers have to themselves."},
			func() float64 { return float64(policy.Allocatable().Size() - unheld()) }))
	return policy, nil
}

func (a *Agent) memoryPolicy(machine *topology.Machine) (*memory.Policy, error) {
	thresholds, badThresholds := a.cfg.HardThresholds()
	reserved, err := a.cfg.Reserved()
	if err := errors.Join(badThresholds, err); err != nil {
		return nil, err
	}
	withheld := reserved.Memory().Value()
	if !a.cfg.AllocatableIgnoresEviction {
		withheld += thresholds[config.MemoryAvailable].Of(a.node.Current().Status.Capacity.Memory().Value())
	}
	return memory.New(machine, a.cfg.ReservedMemory, uint64(withheld))
}

// setUpCgroups makes the tree and learns which CPUs and memory are taken. No pod is worked on before it returns.
func (a *Agent) setUpCgroups(ctx context.Context) (*cgroup.Tree, error) {
	cfg := a.cfg
	driver, err := a.runtime.CgroupDriver(ctx)
	if err != nil {
		return nil, err
	}
	if driver != "" && driver != cfg.CgroupDriver {
		slog.Info("The runtime's cgroup driver overrides the configured one", "driver", driver)
	}
	o := cgroup.Options{
		Driver: cmp.Or(driver, cfg.CgroupDriver), Root: cfg.CgroupRoot, PerQOS: *cfg.CgroupsPerQOS,
		CPUCFSQuota: *cfg.CPUCFSQuota, CPUCFSQuotaPeriod: cfg.CPUCFSQuotaPeriod.Duration, PodPIDsLimit: *cfg.PodPidsLimit,
		Enforce: slices.Contains(cfg.EnforceNodeAllocatable, "pods"), Limit: a.node.CgroupLimit(),
	}
	if o.QOSReservedPercent, err = cfg.QOSReservedPercent(); err != nil {
		return nil, err
	}
	for _, r := range cfg.ReservedCgroups() {
		o.Reservations = append(o.Reservations, cgroup.Reservation(r))
	}
	if cfg.CPUManagerPolicy == "static" {
		o.Unthrottled = spec.HasExclusiveCPUs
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
	if err := tree.Setup(); err != nil {
		return nil, err
	}
	return tree, a.resources.Restore(ctx)
}
