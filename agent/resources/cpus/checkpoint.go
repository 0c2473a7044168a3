package cpus

import (
	"fmt"

	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/checkpoint"
	"keelson/cri/spec"
)

// cpuCheckpoint is the file cpu_manager_state. Its checksum covers the names and the order of its fields.
type cpuCheckpoint struct {
	PolicyName    string                       `json:"policyName"`
	DefaultCPUSet string                       `json:"defaultCpuSet"`
	Entries       map[string]map[string]string `json:"entries,omitempty"`
	Checksum      checksum                     `json:"checksum"`
}

type checksum uint64

// stockType is the name under which every release accepts the checksum. Stock 1.37 writes these fields
// too, beside a newer form of them. Early versions of 1.36 sum them under a name with a version.
const stockType = "state.CPUManagerCheckpoint"

func (c cpuCheckpoint) sum(typeName string) checksum {
	c.Checksum = 0
	return checksum(checkpoint.Sum(&c, "cpus.cpuCheckpoint", typeName, "cpus.checksum", "checksum.Checksum"))
}

// Policy implements checkpoint.PolicyState.
func (c cpuCheckpoint) Policy() (string, bool) {
	return c.PolicyName, c.Checksum == c.sum(stockType) || c.Checksum == c.sum(stockType+"V2")
}

// emptyCheckpoint has the empty map that the checksum covers but the file omits.
func emptyCheckpoint() *cpuCheckpoint { return &cpuCheckpoint{Entries: map[string]map[string]string{}} }

// RejectStaleCheckpoint is for a node that runs without the static policy. It renames a
// checkpoint of any policy but "none", which would otherwise go stale.
func RejectStaleCheckpoint(file string) error {
	_, err := checkpoint.LoadPolicy(file, "none", emptyCheckpoint(), nil)
	return err
}

// Load restores the assignments from a checkpoint. If it returns false, the caller must call Rebuild.
func (p *Policy) Load(file string) (bool, error) {
	return checkpoint.LoadPolicy(file, "static", emptyCheckpoint(), func(saved *cpuCheckpoint) error {
		assigned, remaining := assignments{}, p.Allocatable()
		for uid, containers := range saved.Entries {
			for name, text := range containers {
				cpus, err := cpuset.Parse(text)
				if err != nil || !cpus.IsSubsetOf(remaining) {
					return fmt.Errorf("container %s of pod %s has CPUs %q, which are reserved, offline or another pod's", name, uid, text)
				}
				checkpoint.Put(assigned, types.UID(uid), name, cpus)
			}
			remaining = remaining.Difference(assigned.of(types.UID(uid)))
		}
		p.replace(assigned)
		return nil
	})
}

// Rebuild infers the assignments from the resources of running containers. A container's cpuset counts as
// exclusive if it has limits, the size matches its CPU request, and no CPU is reserved or in another pod's set.
func (p *Policy) Rebuild(running []*rt.ContainerStatus) {
	assigned := assignments{}
	for _, c := range running {
		r := c.GetResources().GetLinux()
		cpus, err := cpuset.Parse(r.GetCpusetCpus())
		limited := r.GetMemoryLimitInBytes() > 0 && (r.GetCpuQuota() != 0 || r.GetCpuPeriod() == 0)
		if err == nil && limited && cpus.IsSubsetOf(p.Allocatable()) && spec.MilliCPUToShares(int64(cpus.Size())*1000) == r.GetCpuShares() && !cpus.IsEmpty() {
			checkpoint.Put(assigned, types.UID(c.GetLabels()[spec.LabelPodUID]), c.GetMetadata().GetName(), cpus)
		}
	}
	disjoint := assignments{}
	for uid := range assigned {
		disjoint[uid] = assigned[uid]
		for other := range assigned {
			if other != uid && !assigned.of(uid).Intersection(assigned.of(other)).IsEmpty() {
				delete(disjoint, uid)
			}
		}
	}
	p.replace(disjoint)
}

func (p *Policy) replace(assigned assignments) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.assigned, p.unassigned = assigned, p.all
	for uid := range assigned {
		p.unassigned = p.unassigned.Difference(assigned.of(uid))
	}
}

// Save writes the checkpoint. Calls must not overlap.
func (p *Policy) Save(file string) error {
	p.mu.Lock()
	saved := cpuCheckpoint{PolicyName: "static", DefaultCPUSet: p.pool().String(), Entries: map[string]map[string]string{}}
	for uid, containers := range p.assigned {
		for name, cpus := range containers {
			checkpoint.Put(saved.Entries, string(uid), name, cpus.String())
		}
	}
	p.mu.Unlock()
	saved.Checksum = saved.sum(stockType)
	return checkpoint.Save(file, saved)
}
