package admission

import (
	"cmp"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"keelson/internal/podspec"
)

const (
	nodeOS     = v1.Linux
	anyAddress = "0.0.0.0"
)

func checkOS(pod *v1.Pod) Result {
	if label, ok := pod.Labels[v1.LabelOSStable]; ok && label != string(nodeOS) {
		return Result{Reason: "PodOSSelectorNodeLabelDoesNotMatch", Message: "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label"}
	}
	if pod.Spec.OS != nil && pod.Spec.OS.Name != nodeOS {
		return Result{Reason: "PodOSNotSupported", Message: "Failed to admit pod as the OS field doesn't match node OS"}
	}
	return Result{}
}

// checkPlacement repeats the scheduler's filters for node affinity, node name, host ports and taints.
func checkPlacement(pod *v1.Pod, others *AdmittedPods, node *v1.Node) Result {
	failed := func(predicate, why string) Result {
		return Result{Reason: predicate, Message: fmt.Sprintf("Predicate %s failed: %s", predicate, why)}
	}
	// A term that cannot be parsed matches nothing.
	if matches, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node); !matches {
		result := failed("NodeAffinity", "node(s) didn't match Pod's node affinity/selector")
		result.Affinity = true
		return result
	}
	if pod.Spec.NodeName != "" && pod.Spec.NodeName != node.Name {
		return failed("NodeName", "node(s) didn't match the requested node name")
	}
	taint, tainted := scheduling.FindMatchingUntoleratedTaint(klog.Background(), node.Spec.Taints, pod.Spec.Tolerations,
		func(t *v1.Taint) bool { return t.Effect == v1.TaintEffectNoExecute && !podspec.IsStatic(pod) }, true)
	if conflict := portConflict(pod, others); conflict != "" {
		result := failed("NodePorts", "node(s) didn't have free ports for the requested pod ports: "+conflict)
		result.Shortage = !tainted
		return result
	}
	if tainted {
		return failed("TaintToleration", "node(s) had taints that the pod didn't tolerate: "+taint.ToString())
	}
	return Result{}
}

// portConflict describes the first host port of a pod that another pod uses. It does not name the
// other pod, which may be in a namespace that the reader cannot see.
func portConflict(pod *v1.Pod, others *AdmittedPods) string {
	for _, want := range hostPorts(pod) {
		for holder, ports := range others.ports {
			for _, held := range ports {
				if holder != pod.UID && want.HostPort == held.HostPort && want.Protocol == held.Protocol &&
					(want.HostIP == held.HostIP || want.HostIP == anyAddress || held.HostIP == anyAddress) {
					return fmt.Sprintf("%d/%s is taken", want.HostPort, want.Protocol)
				}
			}
		}
	}
	return ""
}

// hostPorts lists the ports that a pod holds for as long as it runs.
func hostPorts(pod *v1.Pod) []v1.ContainerPort {
	var ports []v1.ContainerPort
	for c, role := range podspec.Containers(pod) {
		for _, port := range c.Ports {
			if port.HostPort > 0 && (role == podspec.App || role == podspec.Sidecar) {
				port.HostIP, port.Protocol = cmp.Or(port.HostIP, anyAddress), cmp.Or(port.Protocol, v1.ProtocolTCP)
				ports = append(ports, port)
			}
		}
	}
	return ports
}

// checkPressure rejects a new pod that the node's pressure conditions would get evicted.
func checkPressure(pod *v1.Pod, node *v1.Node) Result {
	var pressure []v1.NodeConditionType
	for _, c := range node.Status.Conditions {
		if c.Status == v1.ConditionTrue && slices.Contains([]v1.NodeConditionType{v1.NodeMemoryPressure, v1.NodeDiskPressure, v1.NodePIDPressure}, c.Type) {
			pressure = append(pressure, c.Type)
		}
	}
	if len(pressure) == 0 || podspec.IsCritical(pod) || pod.Status.StartTime != nil {
		return Result{}
	}
	taint := &v1.Taint{Key: v1.TaintNodeMemoryPressure, Effect: v1.TaintEffectNoSchedule}
	if slices.Equal(pressure, []v1.NodeConditionType{v1.NodeMemoryPressure}) &&
		(podspec.QOS(pod) != v1.PodQOSBestEffort || scheduling.TolerationsTolerateTaint(klog.Background(), pod.Spec.Tolerations, taint, true)) {
		return Result{}
	}
	return Result{Reason: "Evicted", Message: fmt.Sprintf("The node had condition: %v. ", pressure)}
}
