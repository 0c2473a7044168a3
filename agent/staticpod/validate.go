package staticpod

import (
	"maps"
	"path"
	"reflect"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metavalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	podresource "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"keelson/internal/podspec"
)

// validate applies the API server's validation to everything that a node acts on: each name and path that reaches the
// disk or the runtime, and each value that the rest of the agent assumes to be valid. The pod must be defaulted.
func validate(pod *v1.Pod) field.ErrorList {
	f, spec, at := &validator{}, &pod.Spec, field.NewPath("spec")
	f.add(metavalidation.ValidateObjectMeta(&pod.ObjectMeta, true, metavalidation.NameIsDNSSubdomain, field.NewPath("metadata"))...)
	f.reference(spec.ServiceAccountName != "", at.Child("serviceAccountName"), "serviceaccounts")
	f.reference(len(spec.ImagePullSecrets) > 0, at.Child("imagePullSecrets"), "secrets")
	f.reference(len(spec.ResourceClaims) > 0, at.Child("resourceClaims"), "resourceclaims")
	oneOf(f, at.Child("restartPolicy"), spec.RestartPolicy, v1.RestartPolicyAlways, v1.RestartPolicyOnFailure, v1.RestartPolicyNever)
	if d := spec.ActiveDeadlineSeconds; d != nil {
		require(f, *d >= 1 && *d < 1<<31, at.Child("activeDeadlineSeconds"), *d, validation.InclusiveRangeError(1, 1<<31-1))
	}
	if spec.RuntimeClassName != nil {
		check(f, at.Child("runtimeClassName"), *spec.RuntimeClassName, validation.IsDNS1123Subdomain)
	}
	f.addIf(len(spec.Containers) == 0, field.Required(at.Child("containers"), ""))
	f.addIf(len(spec.EphemeralContainers) > 0, field.Forbidden(at.Child("ephemeralContainers"), "cannot be set on create"))
	f.addIf(len(spec.SchedulingGates) > 0, field.Forbidden(at.Child("schedulingGates"), "a static pod is never scheduled"))
	volumes, names, hostPorts := sets.New[string](), sets.New[string](), sets.New[string]()
	for i := range spec.Volumes {
		f.name(at.Child("volumes").Index(i).Child("name"), spec.Volumes[i].Name, volumes)
		f.volume(at.Child("volumes").Index(i), &spec.Volumes[i].VolumeSource)
	}
	for i := range spec.InitContainers {
		c, at := &spec.InitContainers[i], at.Child("initContainers").Index(i)
		f.container(at, c, names, volumes)
		f.fileKeys(at, c, spec.Volumes)
		f.ports(at.Child("ports"), c.Ports, spec.HostNetwork, sets.New[string]())
		if !podspec.IsSidecar(c) && (c.Lifecycle != nil || c.StartupProbe != nil || c.LivenessProbe != nil || c.ReadinessProbe != nil) {
			f.add(field.Forbidden(at, "an init container may have probes and hooks only with restartPolicy: Always"))
		}
	}
	for i := range spec.Containers {
		c, at := &spec.Containers[i], at.Child("containers").Index(i)
		f.container(at, c, names, volumes)
		f.fileKeys(at, c, spec.Volumes)
		f.ports(at.Child("ports"), c.Ports, spec.HostNetwork, hostPorts)
	}
	f.hostnameAndDNS(at, spec)
	f.podSecurity(at, spec)
	f.profileAnnotations(pod)
	f.podResources(at.Child("resources"), pod)
	f.amounts(at.Child("overhead"), spec.Overhead)
	return f.list
}

// hostnameAndDNS checks the fields that go into the pod's host name, hosts file and resolv.conf.
func (f *validator) hostnameAndDNS(at *field.Path, spec *v1.PodSpec) {
	if spec.Hostname != "" {
		check(f, at.Child("hostname"), spec.Hostname, validation.IsDNS1123Label)
	}
	if spec.Subdomain != "" {
		check(f, at.Child("subdomain"), spec.Subdomain, validation.IsDNS1123Label)
	}
	if name := spec.HostnameOverride; name != nil {
		at := at.Child("hostnameOverride")
		check(f, at, *name, validation.IsDNS1123Subdomain)
		require(f, len(*name) <= 64, at, *name, validation.MaxLenError(64))
		f.addIf(spec.HostNetwork || ptr.Deref(spec.SetHostnameAsFQDN, false), field.Forbidden(at, "may not be set with hostNetwork or setHostnameAsFQDN"))
	}
	for i, alias := range spec.HostAliases {
		at := at.Child("hostAliases").Index(i)
		f.add(validation.IsValidIPForLegacyField(at.Child("ip"), alias.IP, false, nil)...)
		for j, name := range alias.Hostnames {
			check(f, at.Child("hostnames").Index(j), name, validation.IsDNS1123Subdomain)
		}
	}
	oneOf(f, at.Child("dnsPolicy"), spec.DNSPolicy, v1.DNSClusterFirst, v1.DNSClusterFirstWithHostNet, v1.DNSDefault, v1.DNSNone)
	dns, at := spec.DNSConfig, at.Child("dnsConfig")
	f.addIf(spec.DNSPolicy == v1.DNSNone && (dns == nil || len(dns.Nameservers) == 0), field.Required(at.Child("nameservers"), "dnsPolicy is None"))
	if dns == nil {
		return
	}
	require(f, len(dns.Nameservers) <= 3, at.Child("nameservers"), dns.Nameservers, "must not have more than 3 nameservers")
	for i, server := range dns.Nameservers {
		f.add(validation.IsValidIPForLegacyField(at.Child("nameservers").Index(i), server, false, nil)...)
	}
	for i, search := range dns.Searches {
		if search != "." {
			check(f, at.Child("searches").Index(i), strings.TrimSuffix(search, "."), validation.IsDNS1123SubdomainWithUnderscore)
		}
	}
	for i, option := range dns.Options {
		f.present(at.Child("options").Index(i).Child("name"), option.Name)
	}
}

func isStandard(name v1.ResourceName) bool {
	return name == v1.ResourceCPU || name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage || isHugePages(name)
}

func (f *validator) amounts(at *field.Path, list v1.ResourceList) {
	for _, name := range slices.Sorted(maps.Keys(list)) {
		at, amount := at.Key(string(name)), list[name]
		prefixed := podspec.IsExtended(name) || strings.Contains(string(name), v1.ResourceDefaultNamespacePrefix)
		require(f, isStandard(name) || prefixed, at, name, "must be a standard resource or have a domain prefix, as example.com/gpu has")
		require(f, amount.Sign() >= 0, at, amount.String(), "must be greater than or equal to 0")
	}
}

func (f *validator) resources(at *field.Path, r *v1.ResourceRequirements) {
	f.amounts(at.Child("limits"), r.Limits)
	f.amounts(at.Child("requests"), r.Requests)
	f.reference(len(r.Claims) > 0, at.Child("claims"), "resourceclaims")
	for _, name := range slices.Sorted(maps.Keys(r.Requests)) {
		at, request := at.Child("requests").Key(string(name)), r.Requests[name]
		limit, limited := r.Limits[name]
		if isHugePages(name) || podspec.IsExtended(name) {
			require(f, limited && request.Equal(limit), at, request.String(), "must be equal to the limit")
		} else if limited {
			require(f, request.Cmp(limit) <= 0, at, request.String(), "must be less than or equal to the limit of "+limit.String())
		}
	}
}

func (f *validator) podResources(at *field.Path, pod *v1.Pod) {
	r := pod.Spec.Resources
	if r == nil {
		return
	}
	f.resources(at, r)
	sums := podresource.AggregateContainerRequests(pod, podresource.PodResourcesOptions{})
	for _, name := range slices.Sorted(maps.Keys(r.Requests)) {
		at, request, sum := at.Child("requests").Key(string(name)), r.Requests[name], sums[name]
		require(f, podresource.IsSupportedPodLevelResource(name), at, name, "a pod as a whole may ask only for cpu, memory and huge pages")
		require(f, request.Cmp(sum) >= 0, at, request.String(), "must be at least the containers' total of "+sum.String())
	}
	for _, name := range slices.Sorted(maps.Keys(r.Limits)) {
		at, limit := at.Child("limits").Key(string(name)), r.Limits[name]
		require(f, podresource.IsSupportedPodLevelResource(name), at, name, "a pod as a whole may limit only cpu, memory and huge pages")
		for _, c := range pod.Spec.Containers {
			require(f, limit.Cmp(c.Resources.Limits[name]) >= 0, at, limit.String(), "must be at least the limit of container "+c.Name)
		}
	}
}

// validator collects a pod's validation errors.
type validator struct{ list field.ErrorList }

func (f *validator) add(errs ...*field.Error) { f.list = append(f.list, errs...) }

func (f *validator) addIf(invalid bool, err *field.Error) {
	if invalid {
		f.add(err)
	}
}

// require adds an error unless ok.
func require[T any](f *validator, ok bool, at *field.Path, value T, rule string) {
	f.addIf(!ok, field.Invalid(at, value, rule))
}

// check adds the errors that one of apimachinery's validation functions returns.
func check[T any](f *validator, at *field.Path, value T, validate func(T) []string) {
	for _, rule := range validate(value) {
		f.add(field.Invalid(at, value, rule))
	}
}

func oneOf[T ~string](f *validator, at *field.Path, value T, allowed ...T) {
	f.addIf(!slices.Contains(allowed, value), field.NotSupported(at, string(value), allowed))
}

// optionalOneOf is oneOf for a field that may be left out.
func optionalOneOf[T ~string](f *validator, at *field.Path, value *T, allowed ...T) {
	if value != nil {
		oneOf(f, at, *value, allowed...)
	}
}

// exactlyOne checks that one member of a union, a struct of pointers, is set.
func exactlyOne[T any](f *validator, at *field.Path, choice T, what string) {
	set := 0
	for _, member := range reflect.ValueOf(choice).Fields() {
		if !member.IsZero() {
			set++
		}
	}
	f.addIf(set != 1, field.Required(at, "must have exactly one "+what))
}

func (f *validator) present(at *field.Path, value string) bool {
	f.addIf(value == "", field.Required(at, ""))
	return value != ""
}

func (f *validator) unique(at *field.Path, value string, seen sets.Set[string]) {
	f.addIf(seen.Has(value), field.Duplicate(at, value))
	seen.Insert(value)
}

// name checks the name of a container or a volume, which becomes the name of a folder.
func (f *validator) name(at *field.Path, name string, seen sets.Set[string]) {
	if f.present(at, name) {
		check(f, at, name, validation.IsDNS1123Label)
		f.unique(at, name, seen)
	}
}

func (f *validator) noParent(at *field.Path, p string) {
	require(f, !slices.Contains(strings.Split(p, "/"), ".."), at, p, "must not contain '..'")
}

// descending checks that a path stays below the folder that it is joined to.
func (f *validator) descending(at *field.Path, p string) {
	require(f, !path.IsAbs(p), at, p, "must be a relative path")
	f.noParent(at, p)
}

// reference rejects a field that names an API object. The node authorizer allows such reads only for API pods.
func (f *validator) reference(used bool, at *field.Path, resource string) {
	f.addIf(used, field.Forbidden(at, "static pods may not reference "+resource))
}
