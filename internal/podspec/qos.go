package podspec

import v1 "k8s.io/api/core/v1"

// QOS returns a pod's quality-of-service class. The class in the status wins,
// because a pod keeps the class that it was created with.
func QOS(pod *v1.Pod) v1.PodQOSClass {
	if pod.Status.QOSClass != "" {
		return pod.Status.QOSClass
	}
	var holders []v1.ResourceRequirements
	if pod.Spec.Resources != nil {
		holders = append(holders, *pod.Spec.Resources)
	} else {
		for c, role := range Containers(pod) {
			if role != Ephemeral {
				holders = append(holders, c.Resources)
			}
		}
	}
	asks, exact := false, true
	for _, holder := range holders {
		for _, name := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} {
			request, limit := holder.Requests[name], holder.Limits[name]
			asks = asks || request.Sign() > 0 || limit.Sign() > 0
			exact = exact && limit.Sign() > 0 && limit.Equal(request)
		}
	}
	switch {
	case !asks:
		return v1.PodQOSBestEffort
	case exact:
		return v1.PodQOSGuaranteed
	default:
		return v1.PodQOSBurstable
	}
}
