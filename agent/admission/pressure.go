package admission

import (
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/klog/v2"

	"keelson/internal/podspec"
)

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
