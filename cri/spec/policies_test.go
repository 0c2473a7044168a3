package spec

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// sized returns a pod whose container asks for just the CPU that it is limited to.
func sized(cpu, memoryRequest, memoryLimit string) *v1.Pod {
	list := func(memory string) v1.ResourceList {
		return v1.ResourceList{"cpu": resource.MustParse(cpu), "memory": resource.MustParse(memory)}
	}
	return &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Resources: v1.ResourceRequirements{Requests: list(memoryRequest), Limits: list(memoryLimit)}}}}}
}

func swappingNode() Node {
	return Node{CgroupV2: true, LimitedSwap: true, Swap: 400, Host: Host{SwapControl: true}, Capacity: v1.ResourceList{"memory": resource.MustParse("1000")}}
}

func TestOnlyBurstableMemoryMaySwap(t *testing.T) {
	critical := sized("1", "250", "500")
	critical.Spec.Priority = new(int32(2_000_000_000))
	for pod, want := range map[*v1.Pod]string{sized("1", "250", "500"): "100", sized("1", "250", "250"): "0", sized("0", "250", "250"): "0", critical: "0"} {
		if got := Resources(swappingNode(), pod, &pod.Spec.Containers[0]).GetUnified()["memory.swap.max"]; got != want {
			t.Errorf("%v: got %s, want %s", pod.Spec.Containers[0].Resources, got, want)
		}
	}
}

func TestPoliciesRuleOutSomeResizes(t *testing.T) {
	restarting := sized("1", "2", "9")
	restarting.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: "memory", RestartPolicy: v1.RestartContainer}}
	for i, c := range []struct {
		node       Node
		has, wants *v1.Pod
		want       string
	}{
		{Node{}, sized("1", "1", "1"), sized("2", "2", "2"), ""},
		{Node{StaticCPUs: true}, sized("1", "1", "1"), sized("2", "1", "1"), "CPU Manager"},
		{Node{StaticCPUs: true}, sized("1", "1", "1"), sized("1", "2", "2"), ""},
		{Node{StaticCPUs: true}, sized("1", "1", "9"), sized("2", "1", "9"), ""},
		{Node{StaticMemory: true}, sized("1", "1", "1"), sized("1", "2", "2"), "Memory Manager"},
		{swappingNode(), sized("1", "1", "9"), sized("1", "2", "9"), "swap"},
		{swappingNode(), sized("1", "1", "9"), restarting, ""},
	} {
		if _, got := ResizeObstacle(c.node, c.has, c.wants); !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("case %d: got %q, want %q", i, got, c.want)
		}
	}
}
