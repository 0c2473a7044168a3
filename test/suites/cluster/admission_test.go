package cluster

import (
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestUnfitPodIsRejectedWithItsReason(t *testing.T) {
	f := parallel(t)
	ports := []v1.ContainerPort{{ContainerPort: 80, HostPort: 18080}}
	holder := labtest.NewPod("holder", node1, labtest.Shell("app", labtest.Idle))
	holder.Spec.Containers[0].Ports = ports
	holder = f.Start(holder)

	request := func(name v1.ResourceName, amount string) func(*v1.PodSpec) {
		return func(s *v1.PodSpec) {
			s.Containers[0].Resources.Requests = v1.ResourceList{name: resource.MustParse(amount)}
		}
	}
	reasons := map[string]string{}
	for reason, spoil := range map[string]func(*v1.PodSpec){
		"OutOfcpu":          request(v1.ResourceCPU, "100000"),
		"OutOfmemory":       request(v1.ResourceMemory, "1Pi"),
		"NodeAffinity":      func(s *v1.PodSpec) { s.NodeSelector = map[string]string{"no-such": "label"} },
		"NodePorts":         func(s *v1.PodSpec) { s.Containers[0].Ports = ports },
		"PodOSNotSupported": func(s *v1.PodSpec) { s.OS = &v1.PodOS{Name: v1.Windows} },
		"SysctlForbidden": func(s *v1.PodSpec) {
			s.SecurityContext = &v1.PodSecurityContext{Sysctls: []v1.Sysctl{{Name: "kernel.msgmax", Value: "1000"}}}
		},
	} {
		pod := labtest.NewPod(fmt.Sprint("unfit-", len(reasons)), node1, labtest.Shell("app", labtest.Idle))
		spoil(&pod.Spec)
		reasons[f.Create(pod).Name] = reason
	}
	for name, reason := range reasons {
		pod := f.AwaitEnd(name, v1.PodFailed)
		if pod.Status.Reason != reason {
			t.Fatalf("pod %s failed with %q (%s), want %s", name, pod.Status.Reason, pod.Status.Message, reason)
		}
		f.AwaitEvent(name, reason, "")
		if sandboxes, _ := f.InRuntime(node1, pod); len(sandboxes) > 0 {
			t.Errorf("the pod rejected with %s has a sandbox", reason)
		}
	}
	f.AssertUndisturbed(holder)
}

// largePod describes a pod of which one fits on a node, and two do not.
func (f *fixture) largePod(name string, node *lab.Node, script string) *v1.Pod {
	f.Helper()
	object, err := client.CoreV1().Nodes().Get(f.Ctx, node.Name, metav1.GetOptions{})
	f.Must(err)
	app := labtest.Shell("app", script)
	app.Resources.Requests = v1.ResourceList{v1.ResourceCPU: *resource.NewMilliQuantity(object.Status.Allocatable.Cpu().MilliValue()*6/10, resource.DecimalSI)}
	return labtest.NewPod(name, node, app)
}

func TestReplacementOfAFinishedPodIsAdmittedAtOnce(t *testing.T) {
	f := serial(t)
	pod := f.largePod("", node2, "true")
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	for i := range 6 {
		pod.Name = fmt.Sprint("large-", i)
		f.AwaitEnd(f.Create(pod).Name, v1.PodSucceeded)
	}
}

func TestCriticalPodPreemptsWhatIsInItsWay(t *testing.T) {
	f := serial(t)
	bystander := f.Start(labtest.NewPod("bystander", node2, labtest.Shell("app", labtest.Idle)))
	job := f.largePod("victim", node2, labtest.Idle) // which exits with 0 on SIGTERM
	job.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	f.Start(job)

	critical := f.largePod("critical", node2, labtest.Idle)
	critical.Spec.PriorityClassName = "system-node-critical"
	f.Start(critical)
	victim := f.AwaitEnd("victim", v1.PodFailed)
	if victim.Status.Reason != "Preempting" || !labtest.HasCondition(victim, v1.DisruptionTarget) {
		t.Errorf("the victim has reason %q and conditions %v, want Preempting and DisruptionTarget", victim.Status.Reason, victim.Status.Conditions)
	}
	f.AssertUndisturbed(bystander)
}
