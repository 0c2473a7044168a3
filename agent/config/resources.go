package config

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/cpus"
	"keelson/agent/resources/topology"
)

// The signals that evictionHard and evictionSoft may set a threshold on.
const (
	MemoryAvailable   = "memory.available"
	NodeFSAvailable   = "nodefs.available"
	NodeFSInodesFree  = "nodefs.inodesFree"
	ImageFSAvailable  = "imagefs.available"
	ImageFSInodesFree = "imagefs.inodesFree"
	PIDAvailable      = "pid.available"
)

// ResourcePID names process IDs in a reservation.
const ResourcePID v1.ResourceName = "pid"

// A Threshold is an eviction threshold: a quantity or a share of the capacity. The zero value is never crossed.
type Threshold struct {
	amount int64
	// share is a float32 as in stock, so that both compute the same allocatable.
	share float32
}

// Of returns the threshold for a resource of the given capacity.
func (t Threshold) Of(capacity int64) int64 {
	return t.amount + int64(float64(capacity)*float64(t.share))
}

// A fieldError is an error about the field with the given dotted path.
type fieldError struct {
	field string
	cause error
}

func (e *fieldError) Error() string { return e.field + ": " + e.cause.Error() }

// HardThresholds returns the enabled thresholds of evictionHard, by signal.
func (c *Config) HardThresholds() (map[string]Threshold, error) {
	return parseThresholds("evictionHard", c.EvictionHard)
}

func parseThresholds(field string, settings map[string]string) (map[string]Threshold, error) {
	signals := []string{
		MemoryAvailable, NodeFSAvailable, NodeFSInodesFree, ImageFSAvailable, ImageFSInodesFree, PIDAvailable,
		// Stock accepts these too, and replaces them with the thresholds above.
		"containerfs.available", "containerfs.inodesFree", "allocatableMemory.available",
	}
	thresholds := map[string]Threshold{}
	for _, signal := range slices.Sorted(maps.Keys(settings)) {
		threshold, err := parseThreshold(settings[signal])
		if !slices.Contains(signals, signal) {
			err = fmt.Errorf("unknown signal, want one of %s", strings.Join(signals, ", "))
		}
		if err != nil {
			return nil, &fieldError{field + "." + signal, err}
		}
		if threshold != (Threshold{}) {
			thresholds[signal] = threshold
		}
	}
	return thresholds, nil
}

func parseThreshold(text string) (Threshold, error) {
	digits, relative := strings.CutSuffix(text, "%")
	if !relative {
		amount, err := parseAmount(text)
		return Threshold{amount: amount.Value()}, err
	}
	// Like 0%, 100% is a way to turn a threshold off.
	if text == "100%" {
		return Threshold{}, nil
	}
	if percent, err := strconv.ParseFloat(digits, 32); err == nil && percent >= 0 && percent <= 100 {
		return Threshold{share: float32(percent) / 100}, nil
	}
	return Threshold{}, fmt.Errorf("%q is not a percentage from 0%% to 100%%", text)
}

func parseAmount(text string) (resource.Quantity, error) {
	amount, err := resource.ParseQuantity(text)
	if err != nil || amount.Sign() < 0 {
		return resource.Quantity{}, fmt.Errorf("%q is not a quantity of zero or more, such as 500m or 100Mi", text)
	}
	// Quantity.Value would overflow.
	if amount.AsApproximateFloat64() >= math.MaxInt64 {
		return resource.Quantity{}, fmt.Errorf("%q is too large: the limit is 8Ei", text)
	}
	return amount, nil
}

// Reserved returns the sum of kubeReserved and systemReserved. If
// reservedSystemCPUs is set, its size replaces their CPU.
func (c *Config) Reserved() (v1.ResourceList, error) {
	names := []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory, v1.ResourceEphemeralStorage, ResourcePID}
	total := v1.ResourceList{}
	for field, settings := range map[string]map[string]string{"kubeReserved": c.KubeReserved, "systemReserved": c.SystemReserved} {
		for key, text := range settings {
			name := v1.ResourceName(key)
			amount, err := parseAmount(text)
			if !slices.Contains(names, name) {
				err = fmt.Errorf("unknown resource, want one of %v", names)
			}
			if err != nil {
				return nil, &fieldError{field + "." + key, err}
			}
			amount.Add(total[name])
			total[name] = amount
		}
	}
	if c.ReservedSystemCPUs != "" {
		cpus, err := cpuset.Parse(c.ReservedSystemCPUs)
		if err != nil {
			return nil, &fieldError{"reservedSystemCPUs", fmt.Errorf("%q is not a CPU list such as 0-1,4", c.ReservedSystemCPUs)}
		}
		total[v1.ResourceCPU] = *resource.NewQuantity(int64(cpus.Size()), resource.DecimalSI)
	}
	return total, nil
}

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
	v.memoryQoS(c)

	var seen []string
	for _, r := range c.ReservedCgroups() {
		v.require(r.Cgroup != "", "enforceNodeAllocatable", "needs %s", r.Field)
		v.require(!slices.Contains(seen, r.Field), "enforceNodeAllocatable", "has two levels for %s", r.Field)
		seen = append(seen, r.Field)
	}
	v.require(c.ReservedSystemCPUs == "" || c.SystemReservedCgroup+c.KubeReservedCgroup == "", "reservedSystemCPUs", "cannot be used with systemReservedCgroup or kubeReservedCgroup")
}
