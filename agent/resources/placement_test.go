package resources

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/cpus"
	"keelson/agent/resources/memory"
	"keelson/agent/resources/topology"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

func with(o cpus.Options, policy string) setup {
	return setup{Settings: cpus.Settings{Options: o}, policy: policy}
}

func TestRecordedMachinesAreRead(t *testing.T) {
	m := recorded(t, "two-sockets")
	same(t, "CPUs", len(m.CPUs), 24)
	same(t, "nodes", m.Mask(), 3)
	same(t, "CPU 13", m.CPUs[13], topology.CPU{ID: 13, Core: 1, Cache: 1, Socket: m.CPUs[1].Socket, Node: 1})
	if node := m.Nodes[1]; m.CPUs[0].Socket == m.CPUs[1].Socket || node.Memory < gib || node.Distances[1] != 10 || len(node.HugePages) != 2 {
		t.Errorf("got %+v", m)
	}
	same(t, "nodes without NUMA", recorded(t, "no-numa").Mask(), 1)
}

func TestCPUsArePlaced(t *testing.T) {
	// On the recorded machine the even CPUs are node 0, and n and n+12 share a core. CPU 0 is reserved.
	two := recorded(t, "two-sockets")
	for name, c := range map[string]struct {
		machine *topology.Machine
		setup   setup
		// Each pod's request, and its CPUs or the reason for its refusal.
		story string
	}{
		"packed":             {two, setup{}, "1=12 2=2,14 3=4,6,16 1=18 12=1,3,5,7,9,11,13,15,17,19,21,23 5=UnexpectedAdmissionError"},
		"fractions share":    {two, setup{}, "1500m= 500m="},
		"whole cores":        {two, with(cpus.Options{FullPCPUsOnly: true}, ""), "1=SMTAlignmentError 2=2,14 22=SMTAlignmentError"},
		"across cores":       {two, with(cpus.Options{DistributeAcrossCores: true}, ""), "3=2,4,6"},
		"across NUMA":        {regular(2, 2, 2, 8), with(cpus.Options{DistributeAcrossNUMA: true}, ""), "10=1-2,4-6,8-10,12-13"},
		"cores across NUMA":  {regular(2, 2, 2, 8), with(cpus.Options{DistributeAcrossNUMA: true, FullPCPUsOnly: true}, ""), "10=1-2,4-6,9-10,12-14"},
		"across caches":      {regular(1, 1, 2, 8), setup{}, "4=1-2,9-10 4=3-4,11-12"},
		"by cache":           {regular(1, 1, 2, 8), with(cpus.Options{AlignByUncoreCache: true}, ""), "4=1-2,9-10 4=4-5,12-13"},
		"single node":        {regular(2, 2, 2, 8), with(cpus.Options{}, topology.SingleNUMANode), "9=TopologyAffinityError 6=1-3,9-11 6=4-6,12-14 3=TopologyAffinityError"},
		"restricted":         {regular(2, 2, 2, 8), with(cpus.Options{}, topology.Restricted), "6=1-3,9-11 6=4-6,12-14 3=TopologyAffinityError"},
		"restricted, large":  {regular(2, 2, 2, 8), with(cpus.Options{}, topology.Restricted), "10=1,4-7,9,12-15"},
		"best effort":        {regular(2, 2, 2, 8), with(cpus.Options{}, topology.BestEffort), "6=1-3,9-11 6=4-6,12-14 3=7-8,15"},
		"by socket":          {regular(1, 2, 2, 8), with(cpus.Options{AlignBySocket: true}, topology.Restricted), "6=1-3,9-11 6=4-6,12-14 3=7-8,15"},
		"sockets in a node":  {recorded(t, "no-numa"), setup{}, "24=12-23,36-47"},
		"reserved by a list": {two, setup{Settings: cpus.Settings{Reserved: cpuset.New(1, 13)}}, "2=3,15"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, c.machine, c.setup)
			for i, step := range strings.Fields(c.story) {
				request, want, _ := strings.Cut(step, "=")
				uid := fmt.Sprint(i)
				same(t, "pod "+uid, n.admit(podOf(uid, "app "+request))+n.held(uid, "app"), want)
			}
		})
	}
}

func TestInitContainersCPUsAreReusedAndSidecarsAreNot(t *testing.T) {
	n := newNode(t, regular(1, 1, 1, 4), setup{})
	same(t, "admission", n.admit(podOf("a", "init1 4", "side 2", "init2 2", "app 4")), "")
	for container, want := range map[string]string{"init1": "1-2,5-6", "side": "1,5", "init2": "2,6", "app": "2-3,6-7"} {
		same(t, container, n.held("a", container), want)
	}
}

func TestPodLevelResourcesAreNotPinned(t *testing.T) {
	pod := podOf("a", "app 1")
	pod.Spec.Resources = &pod.Spec.Containers[0].Resources
	same(t, "needs", newNode(t, regular(1, 1, 1, 4), setup{memory: true}).Needs(pod), false)
}

func TestThePodScopeKeepsContainersTogether(t *testing.T) {
	for podScope, want := range map[bool]string{false: "1-2,9-10 4-5,12-13", true: "4-5,12-13 6-7,14-15"} {
		n := newNode(t, regular(2, 2, 2, 8), setup{policy: topology.SingleNUMANode, podScope: podScope})
		same(t, "CPUs", n.admit(podOf("a", "x 4", "y 4"))+n.held("a", "x")+" "+n.held("a", "y"), want)
	}
}

func TestMemoryStaysInItsGroupOfNodes(t *testing.T) {
	n := newNode(t, regular(2, 2, 2, 8), setup{memory: true})
	nodes := func(pod *v1.Pod) string {
		if refusal := n.admit(pod); refusal != "" {
			return refusal
		}
		return n.create(pod).GetResources().GetLinux().GetCpusetMems()
	}
	same(t, "after an init container", nodes(podOf("a", "init 100m 6Gi", "app 100m 7Gi")), "0")
	same(t, "the init container's block", n.memory("a", "init")[0].GetSize(), 0)
	same(t, "the next", nodes(podOf("b", "app 100m 1Gi")), "1")
	n.Free("a")
	same(t, "two nodes, one in use", nodes(podOf("c", "app 100m 9Gi")), topology.ReasonUnexpected)
	n.Free("b")
	same(t, "two nodes", nodes(podOf("d", "app 100m 9Gi")), "0-1")
	same(t, "a small one joins", nodes(podOf("e", "app 100m 1Gi")), "0-1")
	huge := podOf("f", "app 100m")
	huge.Spec.Containers[0].Resources.Requests["hugepages-1Gi"] = resource.MustParse("5Gi")
	same(t, "too many huge pages", nodes(huge), topology.ReasonUnexpected)
}

func TestReservedMemoryIsChecked(t *testing.T) {
	for want, r := range map[string]kubeletv1beta1.MemoryReservation{
		"no NUMA node 2":     {NumaNode: 2},
		"must equal the 1Gi": {Limits: v1.ResourceList{"memory": resource.MustParse("2Gi")}},
		"at most":            {Limits: v1.ResourceList{"memory": resource.MustParse("9Gi")}},
	} {
		if _, err := memory.New(regular(2, 2, 2, 8), []kubeletv1beta1.MemoryReservation{r}, gib); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestCloserNodesArePreferred(t *testing.T) {
	m := regular(1, 3, 3, 6)
	for i, distances := range [][]int{{10, 30, 11}, {30, 10, 30}, {11, 30, 10}} {
		m.Nodes[i].Distances = distances
	}
	for closest, want := range map[bool]topology.Mask{false: 0b011, true: 0b101} {
		policy, err := topology.NewPolicy(topology.Restricted, topology.Options{PreferClosest: closest, MaxNodes: 8}, m)
		must(t, err)
		best, _ := policy.Merge(map[string][]topology.Hint{"cpu": {{Nodes: 0b011, Preferred: true}, {Nodes: 0b101, Preferred: true}, {Nodes: 0b111}}})
		same(t, "nodes", best.Nodes, want)
	}
	if _, err := topology.NewPolicy(topology.Restricted, topology.Options{MaxNodes: 8}, regular(1, 9, 9, 9)); err == nil {
		t.Error("nine nodes were accepted")
	}
}

func TestNoCPUIsEverSharedOrLost(t *testing.T) {
	options := []cpus.Options{{}, {FullPCPUsOnly: true}, {DistributeAcrossNUMA: true}, {DistributeAcrossNUMA: true, FullPCPUsOnly: true}, {DistributeAcrossCores: true}, {AlignByUncoreCache: true}, {AlignBySocket: true}}
	policies := []string{"", topology.BestEffort, topology.Restricted, topology.SingleNUMANode}
	for seed := range len(options) * len(policies) {
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		m := []*topology.Machine{recorded(t, "two-sockets"), regular(2, 4, 8, 16)}[random.IntN(2)]
		s := with(options[seed%len(options)], policies[seed%len(policies)])
		s.podScope = random.IntN(2) == 0
		n := newNode(t, m, s)
		var pods []*v1.Pod
		for step := range 30 {
			size := func(name string) string { return fmt.Sprint(name, " ", 1+random.IntN(4)) }
			pod := podOf(fmt.Sprint(step), []string{size("init1"), size("side"), size("init2"), size("app")}[random.IntN(4):]...)
			if err := (&assignAttempt{Resources: n.Resources, pod: pod, needed: n.local}).run(t.Context()); err == nil {
				pods = append(pods, pod)
			} else if n.Free(pod.UID); len(pods) > 0 {
				i := random.IntN(len(pods))
				n.Free(pods[i].UID)
				pods = slices.Delete(pods, i, i+1)
			}
			seen := n.options.CPUs.Shared()
			for _, pod := range pods {
				busy, all := seen, seen
				for c, role := range podspec.Containers(pod) {
					own, nodes, cores := n.options.CPUs.Assigned(pod.UID, c.Name), topology.Mask(0), map[int]bool{}
					for _, id := range own.List() {
						nodes, cores[m.CPUs[id].Core] = nodes|topology.MaskOf(m.CPUs[id].Node), true
					}
					if own.Size() != spec.ExclusiveCPUs(pod, c) || !own.Intersection(busy).IsEmpty() || own.Contains(0) ||
						s.FullPCPUsOnly && 2*len(cores) != own.Size() || s.policy == topology.SingleNUMANode && !s.AlignBySocket && nodes.Count() != 1 {
						t.Fatalf("seed %d, step %d: %s/%s has %s while %s are in use", seed, step, pod.UID, c.Name, own, busy)
					}
					if all = all.Union(own); role != podspec.Init {
						busy = busy.Union(own)
					}
				}
				seen = all
			}
			same(t, fmt.Sprint("CPUs accounted for with seed ", seed), seen.Size(), len(m.CPUs))
		}
	}
}
