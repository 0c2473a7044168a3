package spec

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

func TestResources(t *testing.T) {
	capacity := v1.ResourceList{v1.ResourceMemory: resource.MustParse("1000Mi")}
	for name, test := range map[string]struct {
		node Node
		spec string
		want *rt.LinuxContainerResources
	}{
		"best effort": {Node{CPUCFSQuota: true}, `containers: [{name: a}]`,
			&rt.LinuxContainerResources{CpuShares: 2, CpuPeriod: 100000, OomScoreAdj: 1000}},
		"the kernel's bounds": {Node{CPUCFSQuota: true}, `containers: [{name: a, resources: {requests: {cpu: 1m}, limits: {cpu: 1m}}}]`,
			&rt.LinuxContainerResources{CpuShares: 2, CpuPeriod: 100000, CpuQuota: 1000, OomScoreAdj: 999}},
		"no swap on v1": {Node{Host: Host{SwapControl: true}}, `containers: [{name: a, resources: {requests: {cpu: 300, memory: 1Mi}, limits: {cpu: 300, memory: 1Mi}}}]`,
			&rt.LinuxContainerResources{CpuShares: 262144, MemoryLimitInBytes: 1 << 20, MemorySwapLimitInBytes: 1 << 20, OomScoreAdj: -997}},
		"no swap and group kill on v2": {Node{CgroupV2: true, Host: Host{SwapControl: true}}, `containers: [{name: a, resources: {requests: {memory: 250Mi}}}]`,
			&rt.LinuxContainerResources{CpuShares: 2, OomScoreAdj: 750, Unified: map[string]string{"memory.oom.group": "1", "memory.swap.max": "0", "memory.min": "0", "memory.low": "0"}}},
		"single process kill": {Node{CgroupV2: true, SingleProcessOOMKill: true}, `containers: [{name: a, resources: {requests: {memory: 1000Mi}}}]`,
			&rt.LinuxContainerResources{CpuShares: 2, OomScoreAdj: 3, Unified: map[string]string{"memory.min": "0", "memory.low": "0"}}},
		"node critical": {Node{}, `{priority: 2000001000, priorityClassName: system-node-critical, containers: [{name: a}]}`,
			&rt.LinuxContainerResources{CpuShares: 2, OomScoreAdj: -997}},
		"a sidecar outlasts the smallest app": {Node{}, `
initContainers: [{name: a, restartPolicy: Always}]
containers: [{name: b, resources: {requests: {memory: 300Mi}}}, {name: c, resources: {requests: {memory: 100Mi}}}]`,
			&rt.LinuxContainerResources{CpuShares: 2, OomScoreAdj: 900}},
		"pod-level resources fill the gaps": {Node{CPUCFSQuota: true, Host: Host{HugePageSizes: []string{"64KB", "2MB", "1GB"}}}, `
resources: {requests: {memory: 300Mi}, limits: {cpu: 2, memory: 400Mi, hugepages-2Mi: 8Mi, hugepages-1Gi: 1Gi}}
containers: [{name: a, resources: {requests: {memory: 100Mi}, limits: {memory: 200Mi, hugepages-2Mi: 4Mi}}}, {name: b}]`,
			&rt.LinuxContainerResources{CpuShares: 2048, CpuPeriod: 100000, CpuQuota: 200000, MemoryLimitInBytes: 200 << 20, OomScoreAdj: 800,
				HugepageLimits: []*rt.HugepageLimit{{PageSize: "64KB"}, {PageSize: "2MB", Limit: 4 << 20}, {PageSize: "1GB", Limit: 1 << 30}}}},
	} {
		t.Run(name, func(t *testing.T) {
			pod := podFrom(t, test.spec)
			c, _ := podspec.Container(pod, "a")
			test.node.Capacity = capacity
			same(t, Resources(test.node, pod, c), test.want)
		})
	}
}
