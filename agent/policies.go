package agent

import (
	"errors"
	"os"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/utils/cpuset"

	"keelson/agent/config"
	"keelson/agent/node"
	"keelson/agent/resources"
	"keelson/agent/resources/cpus"
	"keelson/agent/resources/devices"
	"keelson/agent/resources/memory"
	"keelson/agent/resources/topology"
	"keelson/cri/spec"
)

// resourcePolicies composes the CPU, memory and topology policies and the devices. podLoop runs the result.
func (b *builder) resourcePolicies(n *node.Node, settings spec.Node, plugins *devices.Devices) (*resources.Resources, error) {
	cfg := b.cfg
	o := resources.Options{Devices: plugins, PodScope: cfg.TopologyManagerScope == "pod", RootDir: cfg.RootDir, Runtime: b.runtime, Pods: b.pool}
	if aligns := cfg.TopologyManagerPolicy != topology.None; aligns || settings.StaticCPUs || settings.StaticMemory {
		machine, err := topology.Read(os.DirFS("/sys"))
		if err != nil {
			return nil, err
		}
		var badCPUs, badMemory error
		if settings.StaticCPUs {
			o.CPUs, badCPUs = b.cpuPolicy(machine)
		}
		if settings.StaticMemory {
			o.Memory, badMemory = b.memoryPolicy(n, machine)
		}
		if aligns {
			options, _ := topology.ParseOptions(cfg.TopologyManagerPolicyOptions) // validated
			o.Topology, err = topology.NewPolicy(cfg.TopologyManagerPolicy, options, machine)
		}
		if err := errors.Join(badCPUs, badMemory, err); err != nil {
			return nil, err
		}
	}
	return resources.New(o), nil
}

func (b *builder) cpuPolicy(machine *topology.Machine) (*cpus.Policy, error) {
	options, badOptions := cpus.ParseOptions(b.cfg.CPUManagerPolicyOptions)
	listed, badList := cpuset.Parse(b.cfg.ReservedSystemCPUs)
	reserved, err := b.cfg.Reserved()
	if err := errors.Join(badOptions, badList, err); err != nil {
		return nil, err
	}
	// Value rounds up, so a fraction reserves a whole CPU.
	policy, err := cpus.New(machine, cpus.Settings{Options: options, Reserved: listed, ReservedCount: int(reserved.Cpu().Value())})
	if err != nil {
		return nil, err
	}
	shared := func() int { return policy.Shared().Intersection(policy.Allocatable()).Size() }
	b.metrics.MustRegister(
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_cpu_manager_shared_pool_size_millicores", Help: "The shared CPUs that are not reserved."},
			func() float64 { return float64(1000 * shared()) }),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_cpu_manager_exclusive_cpu_allocation_count", Help: "The CPUs that containers have to themselves."},
			func() float64 { return float64(policy.Allocatable().Size() - shared()) }))
	return policy, nil
}

func (b *builder) memoryPolicy(n *node.Node, machine *topology.Machine) (*memory.Policy, error) {
	thresholds, badThresholds := b.cfg.HardThresholds()
	reserved, err := b.cfg.Reserved()
	if err := errors.Join(badThresholds, err); err != nil {
		return nil, err
	}
	withheld := reserved.Memory().Value()
	if !b.cfg.AllocatableIgnoresEviction {
		withheld += thresholds[config.MemoryAvailable].Of(n.Current().Status.Capacity.Memory().Value())
	}
	return memory.New(machine, b.cfg.ReservedMemory, uint64(withheld))
}
