package podspec

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	podresource "k8s.io/component-helpers/resource"
)

// IsExtended reports whether a resource is outside Kubernetes' own domain, as
// example.com/gpu is. Its name must stay valid with the prefix that a quota gives it.
func IsExtended(name v1.ResourceName) bool {
	text := string(name)
	return strings.Contains(text, "/") && !strings.Contains(text, v1.ResourceDefaultNamespacePrefix) &&
		!strings.HasPrefix(text, v1.DefaultResourceRequestsPrefix) && len(validation.IsQualifiedName(v1.DefaultResourceRequestsPrefix+text)) == 0
}

// QOS returns a pod's quality-of-service class. The class in the status wins,
// because a pod keeps the class that it was created with.
func QOS(pod *v1.Pod) v1.PodQOSClass {
	if pod.Status.QOSClass != "" {
		return pod.Status.QOSClass
	}
	var all []v1.ResourceRequirements
	if podresource.IsPodLevelResourcesSet(pod) {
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
		for _, name := range Resizable() {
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
