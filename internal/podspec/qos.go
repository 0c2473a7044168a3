package podspec

import v1 "k8s.io/api/core/v1"

// QOS returns a pod's quality-of-service class. The class in the status wins,
// because a pod keeps the class that it was created with.
func QOS(pod *v1.Pod) v1.PodQOSClass {
	if pod.Status.QOSClass != "" {
		return pod.Status.QOSClass
	}
	var all []v1.ResourceRequirements
	if pod.Spec.Resources != nil {
		all = append(all, *pod.Spec.Resources)
	} else {
		for c, role := range Containers(pod) {
			if role != Ephemeral {
				all = append(all, c.Resources)
			}
		}
	}
	anySet, guaranteed := false, true
	for _, resources := range all {
		for _, name := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} {
			request, limit := resources.Requests[name], resources.Limits[name]
			anySet = anySet || request.Sign() > 0 || limit.Sign() > 0
			guaranteed = guaranteed && limit.Sign() > 0 && limit.Equal(request)
		}
	}
	switch {
	case !anySet:
		return v1.PodQOSBestEffort
	case guaranteed:
		return v1.PodQOSGuaranteed
	default:
		return v1.PodQOSBurstable
	}
}
