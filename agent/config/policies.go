package config

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/resources/cpus"
	"keelson/agent/resources/topology"
)

// A ReservedCgroup is a cgroup of daemons that enforceNodeAllocatable limits to their reservation.
type ReservedCgroup struct {
	// Field is the setting that names the cgroup.
	Field, Cgroup string
	Amounts       v1.ResourceList
}

// ReservedCgroups returns the cgroups that enforceNodeAllocatable names. A "-compressible" level limits only CPU.
func (c *Config) ReservedCgroups() (all []ReservedCgroup) {
	for _, level := range c.EnforceNodeAllocatable {
		level, onlyCPU := strings.CutSuffix(level, "-compressible")
		r, settings := ReservedCgroup{"kubeReservedCgroup", c.KubeReservedCgroup, v1.ResourceList{}}, c.KubeReserved
		if level == "system-reserved" {
			r.Field, r.Cgroup, settings = "systemReservedCgroup", c.SystemReservedCgroup, c.SystemReserved
		} else if level != "kube-reserved" {
			continue
		}
		for key, text := range settings {
			if name := v1.ResourceName(key); name == v1.ResourceCPU || !onlyCPU {
				r.Amounts[name], _ = parseAmount(text) // validation reports what does not parse
			}
		}
		all = append(all, r)
	}
	return all
}

// QOSReservedPercent returns qosReserved's share of memory, or nil if there is none.
func (c *Config) QOSReservedPercent() (percent *int64, err error) {
	for name, text := range c.QOSReserved {
		digits, relative := strings.CutSuffix(text, "%")
		n, err := strconv.ParseInt(digits, 10, 64)
		if name != string(v1.ResourceMemory) || !relative || err != nil || n < 0 || n > 100 {
			return nil, &fieldError{"qosReserved", fmt.Errorf("got %s=%s, want memory and a whole percentage from 0%% to 100%%", name, text)}
		}
		percent = &n
	}
	return percent, nil
}

// policies validates the CPU, memory and topology policies and the reserved cgroups, as far as that is possible without
// knowing the machine.
func (v *validator) policies(c *Config) {
	const cpuOptions = "cpuManagerPolicyOptions"
	options, err := cpus.ParseOptions(c.CPUManagerPolicyOptions)
	v.require(err == nil, cpuOptions, "%v", err)
	v.require(len(c.CPUManagerPolicyOptions) == 0 || c.CPUManagerPolicy == "static", cpuOptions, "needs cpuManagerPolicy static")
	v.require(!options.AlignBySocket || c.TopologyManagerPolicy != topology.SingleNUMANode, cpuOptions, "align-by-socket conflicts with topologyManagerPolicy single-numa-node")
	if reserved, err := c.Reserved(); err == nil && c.CPUManagerPolicy == "static" {
		v.require(reserved.Cpu().Sign() > 0, "cpuManagerPolicy", "static needs reservedSystemCPUs, or cpu in kubeReserved or systemReserved")
	}
	v.require(c.MemoryManagerPolicy != "Static" || len(c.ReservedMemory) > 0, "memoryManagerPolicy", "Static needs reservedMemory")
	_, err = topology.ParseOptions(c.TopologyManagerPolicyOptions)
	v.require(err == nil || c.TopologyManagerPolicy == topology.None, "topologyManagerPolicyOptions", "%v", err)
	_, err = c.QOSReservedPercent()
	v.add(err)

	var seen []string
	for _, r := range c.ReservedCgroups() {
		v.require(r.Cgroup != "", "enforceNodeAllocatable", "needs %s", r.Field)
		v.require(!slices.Contains(seen, r.Field), "enforceNodeAllocatable", "has two levels for %s", r.Field)
		seen = append(seen, r.Field)
	}
	v.require(c.ReservedSystemCPUs == "" || c.SystemReservedCgroup+c.KubeReservedCgroup == "", "reservedSystemCPUs", "cannot be used with systemReservedCgroup or kubeReservedCgroup")
}
