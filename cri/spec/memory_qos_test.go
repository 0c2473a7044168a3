package spec

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/internal/gates"
)

func TestMemoryQoS(t *testing.T) {
	const (
		burstable  = `containers: [{resources: {requests: {memory: 1Mi}, limits: {memory: 3Mi}}}]`
		guaranteed = `containers: [{resources: {requests: {cpu: 1, memory: 1Mi}, limits: {cpu: 1, memory: 1Mi}}}]`
	)
	both := MemoryQoS{Tiered: true, ThrottlingFactor: 0.5}
	off := MemoryQoS{ThrottlingFactor: 0.9, Gates: gates.Set{Given: map[string]bool{"MemoryQoS": false}}}
	for name, test := range map[string]struct {
		qos            MemoryQoS
		spec           string
		min, low, high string
	}{
		"by default":                 {MemoryQoS{}, burstable, "0", "0", ""},
		"the former default, unused": {off, burstable, "", "", ""},
		"burstable":                  {both, burstable, "", "1048576", "2097152"},
		"guaranteed":                 {both, guaranteed, "1048576", "", ""},
		"best effort":                {both, `containers: [{}]`, "0", "0", "4194304"},
		"the pod's limit":            {both, `{resources: {limits: {memory: 3Mi}}, containers: [{}]}`, "0", "0", ""},
		"less than a page to spare":  {both, `containers: [{resources: {requests: {memory: 1048576}, limits: {memory: 1048676}}}]`, "", "1048576", ""},
	} {
		t.Run(name, func(t *testing.T) {
			node := Node{CgroupV2: true, MemoryQoS: test.qos, Allocatable: v1.ResourceList{"memory": resource.MustParse("8Mi")}}
			pod := podFrom(t, test.spec)
			got := Resources(node, pod, &pod.Spec.Containers[0]).Unified
			same(t, []string{got["memory.min"], got["memory.low"], got["memory.high"]}, []string{test.min, test.low, test.high})
			if test.high == "" {
				same(t, ResizedResources(node, pod, &pod.Spec.Containers[0]).Unified["memory.high"], "max")
			}
			node.CgroupV2 = false
			same(t, ResizedResources(node, pod, &pod.Spec.Containers[0]).Unified, nil)
		})
	}
}
