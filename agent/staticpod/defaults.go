package staticpod

import (
	"strings"

	"github.com/distribution/reference"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation/field"
	podresource "k8s.io/component-helpers/resource"

	"keelson/internal/podspec"
)

func orDefault[T comparable](field *T, value T) {
	var zero T
	if *field == zero {
		*field = value
	}
}

// setDefaults fills in what the API server would. It leaves out the volume kinds
// that a static pod cannot use, or that Keelson does not mount.
func setDefaults(pod *v1.Pod) {
	spec := &pod.Spec
	orDefault(&spec.DNSPolicy, v1.DNSClusterFirst)
	orDefault(&spec.RestartPolicy, v1.RestartPolicyAlways)
	orDefault(&spec.SchedulerName, v1.DefaultSchedulerName)
	orDefault(&spec.SecurityContext, &v1.PodSecurityContext{})
	orDefault(&spec.EnableServiceLinks, new(v1.DefaultEnableServiceLinks))
	orDefault(&spec.TerminationGracePeriodSeconds, new(int64(v1.DefaultTerminationGracePeriodSeconds)))
	if *spec.TerminationGracePeriodSeconds < 0 {
		*spec.TerminationGracePeriodSeconds = 1
	}
	orDefault(&spec.ServiceAccountName, spec.DeprecatedServiceAccount)
	for c := range podspec.Containers(pod) {
		defaultContainer(c, spec.HostNetwork)
	}
	for i := range spec.Volumes {
		defaultVolume(&spec.Volumes[i].VolumeSource)
	}
	if spec.Resources != nil {
		defaultPodResources(pod)
	}
	roundUp(spec.Overhead)
}

func defaultContainer(c *v1.Container, hostNetwork bool) {
	orDefault(&c.ImagePullPolicy, pullPolicy(c.Image))
	orDefault(&c.TerminationMessagePath, v1.TerminationMessagePathDefault)
	orDefault(&c.TerminationMessagePolicy, v1.TerminationMessageReadFile)
	for i := range c.Ports {
		orDefault(&c.Ports[i].Protocol, v1.ProtocolTCP)
		if hostNetwork {
			orDefault(&c.Ports[i].HostPort, c.Ports[i].ContainerPort)
		}
	}
	for _, env := range c.Env {
		if env.ValueFrom != nil && env.ValueFrom.FieldRef != nil {
			orDefault(&env.ValueFrom.FieldRef.APIVersion, "v1")
		}
		if env.ValueFrom != nil && env.ValueFrom.FileKeyRef != nil {
			orDefault(&env.ValueFrom.FileKeyRef.Optional, new(false))
		}
	}
	fillFrom(&c.Resources.Requests, c.Resources.Limits, func(v1.ResourceName) bool { return true })
	roundUp(c.Resources.Requests, c.Resources.Limits)
	for _, probe := range []*v1.Probe{c.StartupProbe, c.LivenessProbe, c.ReadinessProbe} {
		if probe != nil {
			defaultProbe(probe)
		}
	}
	if c.Lifecycle != nil {
		for _, hook := range []*v1.LifecycleHandler{c.Lifecycle.PostStart, c.Lifecycle.PreStop} {
			if hook != nil {
				defaultHTTPGet(hook.HTTPGet)
			}
		}
	}
}

// pullPolicy is Always for the tag latest, which is also the tag of a name with neither tag nor digest.
func pullPolicy(image string) v1.PullPolicy {
	if named, err := reference.ParseNormalizedNamed(image); err == nil {
		if tagged, ok := reference.TagNameOnly(named).(reference.Tagged); ok && tagged.Tag() == "latest" {
			return v1.PullAlways
		}
	}
	return v1.PullIfNotPresent
}

func defaultProbe(p *v1.Probe) {
	orDefault(&p.TimeoutSeconds, 1)
	orDefault(&p.PeriodSeconds, 10)
	orDefault(&p.SuccessThreshold, 1)
	orDefault(&p.FailureThreshold, 3)
	defaultHTTPGet(p.HTTPGet)
	if p.GRPC != nil {
		orDefault(&p.GRPC.Service, new(""))
	}
}

func defaultHTTPGet(get *v1.HTTPGetAction) {
	if get != nil {
		orDefault(&get.Path, "/")
		orDefault(&get.Scheme, v1.URISchemeHTTP)
	}
}

func defaultVolume(v *v1.VolumeSource) {
	orDefault(v, v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	if v.HostPath != nil {
		orDefault(&v.HostPath.Type, new(v1.HostPathUnset))
	}
	if v.DownwardAPI != nil {
		orDefault(&v.DownwardAPI.DefaultMode, new(v1.DownwardAPIVolumeSourceDefaultMode))
	}
	if v.Projected != nil {
		orDefault(&v.Projected.DefaultMode, new(v1.ProjectedVolumeSourceDefaultMode))
	}
	forEachDownwardFile(v, nil, func(_ *field.Path, file v1.DownwardAPIVolumeFile) {
		if file.FieldRef != nil {
			orDefault(&file.FieldRef.APIVersion, "v1")
		}
	})
}

// defaultPodResources completes the resources of the pod as a whole. A missing
// request is the containers' sum if they have one, and otherwise the limit.
func defaultPodResources(pod *v1.Pod) {
	r := pod.Spec.Resources
	if len(r.Limits)+len(r.Requests) > 0 {
		fillFrom(&r.Limits, podresource.AggregateContainerLimits(pod, podresource.PodResourcesOptions{}), func(name v1.ResourceName) bool {
			_, requested := r.Requests[name]
			return isHugePages(name) && !requested
		})
	}
	if len(r.Limits) > 0 {
		fillFrom(&r.Requests, podresource.AggregateContainerRequests(pod, podresource.PodResourcesOptions{}), func(name v1.ResourceName) bool {
			return name == v1.ResourceCPU || name == v1.ResourceMemory
		})
		fillFrom(&r.Requests, r.Limits, podresource.IsSupportedPodLevelResource)
	}
	roundUp(r.Requests, r.Limits)
}

func isHugePages(name v1.ResourceName) bool {
	return strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
}

// fillFrom copies into list each resource of from that list lacks and wanted accepts.
func fillFrom(list *v1.ResourceList, from v1.ResourceList, wanted func(v1.ResourceName) bool) {
	for name, amount := range from {
		if _, has := (*list)[name]; !has && wanted(name) {
			if *list == nil {
				*list = v1.ResourceList{}
			}
			(*list)[name] = amount.DeepCopy()
		}
	}
}

func roundUp(lists ...v1.ResourceList) {
	for _, list := range lists {
		for name, amount := range list {
			amount.RoundUp(resource.Milli)
			list[name] = amount
		}
	}
}
