package staticpod

import (
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"keelson/internal/podspec"
)

func (f *validator) podSecurity(at *field.Path, spec *v1.PodSpec) {
	require(f, !spec.HostPID || !ptr.Deref(spec.ShareProcessNamespace, false), at.Child("shareProcessNamespace"), true, "cannot be combined with hostPID")
	if !ptr.Deref(spec.HostUsers, true) {
		require(f, !spec.HostNetwork && !spec.HostPID && !spec.HostIPC, at.Child("hostUsers"), false, "cannot be combined with hostNetwork, hostPID or hostIPC")
	}
	sc, at := spec.SecurityContext, at.Child("securityContext")
	f.id(at.Child("runAsUser"), sc.RunAsUser)
	f.id(at.Child("runAsGroup"), sc.RunAsGroup)
	f.id(at.Child("fsGroup"), sc.FSGroup)
	for i, group := range sc.SupplementalGroups {
		f.id(at.Child("supplementalGroups").Index(i), &group)
	}
	optionalOneOf(f, at.Child("supplementalGroupsPolicy"), sc.SupplementalGroupsPolicy, v1.SupplementalGroupsPolicyMerge, v1.SupplementalGroupsPolicyStrict)
	optionalOneOf(f, at.Child("fsGroupChangePolicy"), sc.FSGroupChangePolicy, v1.FSGroupChangeAlways, v1.FSGroupChangeOnRootMismatch)
	names := sets.New[string]()
	for i, s := range sc.Sysctls {
		at := at.Child("sysctls").Index(i).Child("name")
		words := strings.Split(strings.ReplaceAll(s.Name, "/", "."), ".")
		plain := strings.Trim(strings.Join(words, ""), "abcdefghijklmnopqrstuvwxyz0123456789-_") == ""
		require(f, plain && !slices.Contains(words, ""), at, s.Name, "must be lower-case words separated by dots or slashes")
		f.unique(at, s.Name, names)
	}
	f.profiles(at, sc.SeccompProfile, sc.AppArmorProfile)
}

func (f *validator) containerSecurity(at *field.Path, sc *v1.SecurityContext) {
	if sc == nil {
		return
	}
	f.id(at.Child("runAsUser"), sc.RunAsUser)
	f.id(at.Child("runAsGroup"), sc.RunAsGroup)
	optionalOneOf(f, at.Child("procMount"), sc.ProcMount, v1.DefaultProcMount, v1.UnmaskedProcMount)
	if allow := sc.AllowPrivilegeEscalation; allow != nil {
		require(f, *allow || !ptr.Deref(sc.Privileged, false), at.Child("allowPrivilegeEscalation"), false, "cannot be false in a privileged container")
	}
	f.profiles(at, sc.SeccompProfile, sc.AppArmorProfile)
}

func (f *validator) id(at *field.Path, id *int64) {
	if id != nil {
		check(f, at, *id, validation.IsValidUserID)
	}
}

func (f *validator) profiles(at *field.Path, seccomp *v1.SeccompProfile, appArmor *v1.AppArmorProfile) {
	profile := func(at *field.Path, kind string, name *string) {
		oneOf(f, at.Child("type"), kind, "RuntimeDefault", "Localhost", "Unconfined")
		named := name != nil && strings.TrimSpace(*name) != ""
		require(f, named == (kind == "Localhost"), at.Child("type"), kind, "localhostProfile goes with the type Localhost, and only with it")
	}
	if seccomp != nil {
		profile(at.Child("seccompProfile"), string(seccomp.Type), seccomp.LocalhostProfile)
		if seccomp.LocalhostProfile != nil {
			f.descending(at.Child("seccompProfile", "localhostProfile"), *seccomp.LocalhostProfile)
		}
	}
	if appArmor != nil {
		profile(at.Child("appArmorProfile"), string(appArmor.Type), appArmor.LocalhostProfile)
	}
}

// profileAnnotations checks the deprecated AppArmor annotations, where a typo would leave a container unconfined.
func (f *validator) profileAnnotations(pod *v1.Pod) {
	for _, key := range slices.Sorted(maps.Keys(pod.Annotations)) {
		name, ok := strings.CutPrefix(key, v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix)
		if !ok {
			continue
		}
		at, value := field.NewPath("metadata", "annotations").Key(key), pod.Annotations[key]
		c, _ := podspec.Container(pod, name)
		require(f, c != nil, at, name, "container not found")
		if value != "" && !strings.HasPrefix(value, v1.DeprecatedAppArmorBetaProfileNamePrefix) {
			oneOf(f, at, value, v1.DeprecatedAppArmorBetaProfileRuntimeDefault, v1.DeprecatedAppArmorBetaProfileNameUnconfined)
		}
	}
}
