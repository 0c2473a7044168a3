package memory

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/checkpoint"
	"keelson/agent/resources/topology"
	"keelson/cri/spec"
)

// record is memory_manager_state.
type record struct {
	PolicyName   string   `json:"policyName"`
	MachineState books    `json:"machineState"`
	Entries      holdings `json:"entries,omitempty"`
	Checksum     checksum `json:"checksum"`
}

type checksum uint64

func (r record) sum() checksum {
	r.Checksum = 0
	return checksum(checkpoint.Sum(&r,
		"memory.record", "state.MemoryManagerCheckpoint", "memory.books", "state.NUMANodeMap", "memory.page", "state.NUMANodeState",
		"memory.account", "state.MemoryTable", "memory.holdings", "state.ContainerMemoryAssignments", "memory.Block", "state.Block",
		"memory.checksum", "checksum.Checksum"))
}

// Policy implements checkpoint.PolicyRecord.
func (r record) Policy() (string, bool) { return r.PolicyName, r.Checksum == r.sum() }

// blank has the empty maps that the checksum was taken over, and that the file leaves out.
func blank() *record { return &record{MachineState: books{}, Entries: holdings{}} }

// Retire sets aside a checkpoint that does not suit a node without the policy. It would go stale.
func Retire(file string) error {
	_, err := checkpoint.LoadPolicy(file, "None", blank(), nil)
	return err
}

// Load takes up a checkpoint. If it returns false, Rebuild must follow. The nodes' sizes
// come from the machine, since they can shift by a few pages from one boot to the next.
func (p *Policy) Load(file string) (bool, error) {
	return checkpoint.LoadPolicy(file, "Static", blank(), func(r *record) error {
		held := holdings{}
		for uid, containers := range r.Entries {
			for name, blocks := range containers {
				for _, block := range blocks {
					if !p.has(block.NUMAAffinity) {
						return fmt.Errorf("container %s of pod %s has NUMA nodes %v, and the machine has %v", name, uid, block.NUMAAffinity, p.all.Nodes())
					}
				}
				held.set(uid, name, blocks)
			}
		}
		p.replace(held)
		return nil
	})
}

func (p *Policy) has(nodes []int) bool {
	return len(nodes) > 0 && !slices.ContainsFunc(nodes, func(id int) bool { return !p.all.Has(id) })
}

// Rebuild finds the blocks in the settings of running containers. Only this policy gives a container NUMA nodes.
func (p *Policy) Rebuild(running []*rt.ContainerStatus) {
	held := holdings{}
	for _, c := range running {
		r := c.GetResources().GetLinux()
		nodes, err := cpuset.Parse(r.GetCpusetMems())
		if err != nil || !p.has(nodes.List()) || r.GetMemoryLimitInBytes() <= 0 {
			continue
		}
		has := amounts{v1.ResourceMemory: uint64(r.GetMemoryLimitInBytes())}
		for _, pages := range r.GetHugepageLimits() {
			if pages.GetLimit() > 0 {
				// The cgroup's "2MB" is the API's "2Mi".
				has[v1.ResourceName(v1.ResourceHugePagesPrefix+strings.Replace(pages.GetPageSize(), "B", "i", 1))] = pages.GetLimit()
			}
		}
		held.set(c.GetLabels()[spec.LabelPodUID], c.GetMetadata().GetName(), has.blocks(topology.MaskOf(nodes.List()...)))
	}
	p.replace(held)
}

func (p *Policy) replace(held holdings) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.held = held
}

// Save writes the checkpoint. Calls must not overlap.
func (p *Policy) Save(file string) error {
	p.mu.Lock()
	r := record{PolicyName: "Static", MachineState: p.idle.with(p.held), Entries: holdings{}}
	for uid, containers := range p.held {
		for name, blocks := range containers {
			r.Entries.set(uid, name, slices.Clone(blocks))
		}
	}
	p.mu.Unlock()
	r.Checksum = r.sum()
	return checkpoint.Save(file, r)
}
