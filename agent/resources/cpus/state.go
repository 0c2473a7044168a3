package cpus

import (
	"fmt"

	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/checkpoint"
	"keelson/cri/spec"
)

// record is cpu_manager_state.
type record struct {
	PolicyName    string                       `json:"policyName"`
	DefaultCPUSet string                       `json:"defaultCpuSet"`
	Entries       map[string]map[string]string `json:"entries,omitempty"`
	Checksum      checksum                     `json:"checksum"`
}

type checksum uint64

func (r record) sum() checksum {
	r.Checksum = 0
	return checksum(checkpoint.Sum(&r, "cpus.record", "state.CPUManagerCheckpoint", "cpus.checksum", "checksum.Checksum"))
}

// Policy implements checkpoint.PolicyRecord.
func (r record) Policy() (string, bool) { return r.PolicyName, r.Checksum == r.sum() }

// blank has the empty maps that the checksum was taken over, and that the file leaves out.
func blank() *record { return &record{Entries: map[string]map[string]string{}} }

// Retire sets aside a checkpoint that does not suit a node without the policy. It would go stale.
func Retire(file string) error {
	_, err := checkpoint.LoadPolicy(file, "none", blank(), nil)
	return err
}

// Load takes up a checkpoint. If it returns false, Rebuild must follow.
func (p *Policy) Load(file string) (bool, error) {
	return checkpoint.LoadPolicy(file, "static", blank(), func(r *record) error {
		held, left := holdings{}, p.Allocatable()
		for uid, containers := range r.Entries {
			for name, text := range containers {
				cpus, err := cpuset.Parse(text)
				if err != nil || !cpus.IsSubsetOf(left) {
					return fmt.Errorf("container %s of pod %s has CPUs %q, which are reserved, offline or another pod's", name, uid, text)
				}
				held.set(types.UID(uid), name, cpus)
			}
			left = left.Difference(held.of(types.UID(uid)))
		}
		p.replace(held)
		return nil
	})
}

// Rebuild finds the exclusive CPUs in the settings of running containers. A container
// has some if it has a limit, and just the CPUs that it asked for, none of them reserved or another pod's.
func (p *Policy) Rebuild(running []*rt.ContainerStatus) {
	held := holdings{}
	for _, c := range running {
		r := c.GetResources().GetLinux()
		cpus, err := cpuset.Parse(r.GetCpusetCpus())
		limited := r.GetMemoryLimitInBytes() > 0 && (r.GetCpuQuota() != 0 || r.GetCpuPeriod() == 0)
		if err == nil && limited && cpus.IsSubsetOf(p.Allocatable()) && spec.Shares(int64(cpus.Size())*1000) == r.GetCpuShares() && !cpus.IsEmpty() {
			held.set(types.UID(c.GetLabels()[spec.LabelPodUID]), c.GetMetadata().GetName(), cpus)
		}
	}
	alone := holdings{}
	for uid := range held {
		alone[uid] = held[uid]
		for other := range held {
			if other != uid && !held.of(uid).Intersection(held.of(other)).IsEmpty() {
				delete(alone, uid)
			}
		}
	}
	p.replace(alone)
}

func (p *Policy) replace(held holdings) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.held, p.unheld = held, p.all
	for uid := range held {
		p.unheld = p.unheld.Difference(held.of(uid))
	}
}

// Save writes the checkpoint. Calls must not overlap.
func (p *Policy) Save(file string) error {
	p.mu.Lock()
	r := record{PolicyName: "static", DefaultCPUSet: p.pool().String(), Entries: map[string]map[string]string{}}
	for uid, containers := range p.held {
		r.Entries[string(uid)] = map[string]string{}
		for name, cpus := range containers {
			r.Entries[string(uid)][name] = cpus.String()
		}
	}
	p.mu.Unlock()
	r.Checksum = r.sum()
	return checkpoint.Save(file, r)
}
