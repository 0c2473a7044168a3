// Package policies tests the CPU, memory and topology policies and the reservations, on a cluster of one node.
//
// The tests need root, bin/keelson and two CPUs. They share the node's exclusive CPUs, so none is parallel.
package policies

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/cpuset"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// The reserved memory is kubeReserved's and the lab's eviction threshold.
const settings = `
cpuManagerPolicy: static
memoryManagerPolicy: Static
topologyManagerPolicy: best-effort
kubeReserved: {cpu: 500m, memory: 100Mi, pid: "300"}
reservedMemory: [{numaNode: 0, limits: {memory: 200Mi}}]
podPidsLimit: 64
`

const checkpoints = "/var/lib/kubelet/cpu_manager_state /var/lib/kubelet/memory_manager_state"

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	node    *lab.Node
)

func agent(kind lab.Kind, more string) lab.Agent {
	return lab.Agent{Kind: kind, Config: settings + more, NoProxy: true}
}

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "policies", Nodes: []lab.Agent{agent(lab.Keelson, "")}}, func(c *lab.Cluster) error {
		cluster, node = c, c.Nodes[0]
		return nil
	})
}

type fixture struct{ *labtest.Fixture }

func begin(t *testing.T) *fixture {
	if runtime.NumCPU() < 2 {
		t.Skip("an exclusive CPU needs a second one for the system")
	}
	return &fixture{labtest.Begin(t, cluster)}
}

func bestEffort(name string) *v1.Pod {
	return labtest.NewPod(name, node, labtest.Shell("app", labtest.Idle))
}

func guaranteed(name, cpu string) *v1.Pod {
	pod := bestEffort(name)
	pod.Spec.Containers[0].Resources.Limits = v1.ResourceList{"cpu": resource.MustParse(cpu), "memory": resource.MustParse("64Mi")}
	return pod
}

// allowed returns the CPUs that the kernel lets the first process of a pod's container use.
func (f *fixture) allowed(pod *v1.Pod) (cpus cpuset.CPUSet) {
	f.Helper()
	f.Eventually("the CPUs of pod "+pod.Name, func() error {
		line, err := f.Exec(pod, "grep Cpus_allowed_list /proc/1/status")
		if err == nil {
			cpus, err = cpuset.Parse(strings.TrimSpace(strings.TrimPrefix(line, "Cpus_allowed_list:")))
		}
		return err
	})
	return cpus
}

// exclusive checks that a pod has one CPU and that the others have left it, and returns it.
func (f *fixture) exclusive(pod *v1.Pod, others ...*v1.Pod) cpuset.CPUSet {
	f.Helper()
	own := f.allowed(pod)
	f.Must(labtest.Want(own.Size() == 1, "pod %s may use CPUs %s, want one", pod.Name, own))
	for _, other := range others {
		shared := f.allowed(other)
		f.Must(labtest.Want(shared.Intersection(own).IsEmpty(), "pod %s may use CPUs %s, and %s is pod %s's", other.Name, shared, own, pod.Name))
	}
	return own
}

// keeps checks that a pod still has the same CPU to itself, in the same container.
func (f *fixture) keeps(pod *v1.Pod, own cpuset.CPUSet, others ...*v1.Pod) {
	f.Helper()
	now := f.exclusive(pod, others...)
	f.Must(labtest.Want(now.Equals(own), "pod %s went from CPU %s to %s", pod.Name, own, now))
	f.Must(f.RunsOnly(node, pod))
}

// control returns the first word of each control file that has one of these names, in the cgroups that match a pattern.
func (f *fixture) control(cgroups, v1Name, v2Name string) []string {
	f.Helper()
	return strings.Fields(f.On(node, fmt.Sprintf(
		`find /sys/fs/cgroup \( -path '%[1]s/%[2]s' -o -path '%[1]s/%[3]s' \) -exec cut -d' ' -f1 {} + 2>/dev/null; true`, cgroups, v1Name, v2Name)))
}
