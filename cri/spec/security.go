package spec

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/podspec"
)

// containerSecurity merges a container's security context with its pod's. The container's fields win.
func containerSecurity(node Node, p Pod, in Instance) (*rt.LinuxContainerSecurityContext, error) {
	pod, c := p.Pod, in.Container
	podContext, containerContext := podSecurity(pod), cmp.Or(c.SecurityContext, &v1.SecurityContext{})

	requested := cmp.Or(containerContext.RunAsUser, podContext.RunAsUser)
	uid, username := runAs(requested, in.Image)
	if ptr.Deref(cmp.Or(containerContext.RunAsNonRoot, podContext.RunAsNonRoot), false) {
		if err := checkNonRoot(uid, username, requested != nil); err != nil {
			return nil, fmt.Errorf(`%w (pod: "%s_%s(%s)", container: %s)`, err, pod.Name, pod.Namespace, pod.UID, c.Name)
		}
	}
	policy, policyErr := groupsPolicy(podContext)
	seccomp, seccompErr := seccompProfile(node, cmp.Or(containerContext.SeccompProfile, podContext.SeccompProfile))
	appArmor, appArmorName, appArmorErr := appArmorProfile(cmp.Or(containerContext.AppArmorProfile, annotatedAppArmor(pod, c.Name), podContext.AppArmorProfile))
	if err := errors.Join(policyErr, seccompErr, appArmorErr, checkUserNamespace(p)); err != nil {
		return nil, err
	}

	namespaces := p.namespaces()
	if in.TargetID != "" && namespaces.Pid == rt.NamespaceMode_CONTAINER {
		namespaces.Pid, namespaces.TargetId = rt.NamespaceMode_TARGET, in.TargetID
	}
	security := &rt.LinuxContainerSecurityContext{
		Capabilities:             capabilities(containerContext.Capabilities),
		Privileged:               ptr.Deref(containerContext.Privileged, false),
		NamespaceOptions:         namespaces,
		SelinuxOptions:           seLinux(cmp.Or(containerContext.SELinuxOptions, podContext.SELinuxOptions)),
		RunAsUser:                int64Value(uid),
		RunAsUsername:            username,
		RunAsGroup:               int64Value(cmp.Or(containerContext.RunAsGroup, podContext.RunAsGroup)),
		ReadonlyRootfs:           ptr.Deref(containerContext.ReadOnlyRootFilesystem, false),
		SupplementalGroups:       slices.Concat(fsGroup(podContext), podContext.SupplementalGroups, p.VolumeGroups),
		SupplementalGroupsPolicy: policy,
		NoNewPrivs:               !ptr.Deref(containerContext.AllowPrivilegeEscalation, true),
		Seccomp:                  seccomp,
		Apparmor:                 appArmor,
		ApparmorProfile:          appArmorName, //nolint:staticcheck // Older runtimes read only this field.
	}
	if ptr.Deref(containerContext.ProcMount, v1.DefaultProcMount) != v1.UnmaskedProcMount {
		security.MaskedPaths = append([]string{
			"/proc/asound", "/proc/acpi", "/proc/interrupts", "/proc/kcore", "/proc/keys",
			"/proc/latency_stats", "/proc/timer_list", "/proc/timer_stats", "/proc/sched_debug",
			"/proc/scsi", "/sys/firmware", "/sys/devices/virtual/powercap",
		}, node.Host.ThermalPaths...)
		security.ReadonlyPaths = []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"}
	}
	return security, nil
}

// runAs returns the container's user as a number, or else as a name.
func runAs(requested *int64, image *rt.Image) (uid *int64, username string) {
	switch {
	case requested != nil:
		return requested, ""
	case image.GetUid() == nil && image.GetUsername() != "":
		return nil, image.GetUsername()
	default:
		return new(image.GetUid().GetValue()), ""
	}
}

func checkNonRoot(uid *int64, username string, requested bool) error {
	switch {
	case uid == nil:
		return fmt.Errorf("container has runAsNonRoot and image has non-numeric user (%s), cannot verify user is non-root", username)
	case *uid == 0 && requested:
		return errors.New("container's runAsUser breaks non-root policy")
	case *uid == 0:
		return errors.New("container has runAsNonRoot and image will run as root")
	case *uid < 0 || *uid > math.MaxInt32:
		// Cut to 32 bits, such an ID can be root's.
		return fmt.Errorf("container has runAsNonRoot and image has an invalid user id (%d), outside 1 to %d", *uid, math.MaxInt32)
	}
	return nil
}

// checkUserNamespace keeps a pod that asked for isolation from running without it.
func checkUserNamespace(p Pod) error {
	if podspec.HasUserNamespace(p.Pod) && len(p.UserNamespace.GetUids()) == 0 {
		return errors.New("spec.hostUsers is false, but the pod has no range of user IDs")
	}
	return nil
}

func podSecurity(pod *v1.Pod) *v1.PodSecurityContext {
	return cmp.Or(pod.Spec.SecurityContext, &v1.PodSecurityContext{})
}

func fsGroup(podContext *v1.PodSecurityContext) []int64 {
	if podContext.FSGroup == nil {
		return nil
	}
	return []int64{*podContext.FSGroup}
}

func groupsPolicy(podContext *v1.PodSecurityContext) (rt.SupplementalGroupsPolicy, error) {
	policy := ptr.Deref(podContext.SupplementalGroupsPolicy, v1.SupplementalGroupsPolicyMerge)
	if value, known := rt.SupplementalGroupsPolicy_value[string(policy)]; known {
		return rt.SupplementalGroupsPolicy(value), nil
	}
	return 0, fmt.Errorf("unsupported supplementalGroupsPolicy %q", policy)
}

func capabilities(requested *v1.Capabilities) *rt.Capability {
	if requested == nil {
		return nil
	}
	result := &rt.Capability{}
	for _, name := range requested.Add {
		result.AddCapabilities = append(result.AddCapabilities, string(name))
	}
	for _, name := range requested.Drop {
		result.DropCapabilities = append(result.DropCapabilities, string(name))
	}
	return result
}

func seLinux(label *v1.SELinuxOptions) *rt.SELinuxOption {
	if label == nil {
		return nil
	}
	return &rt.SELinuxOption{User: label.User, Role: label.Role, Type: label.Type, Level: label.Level}
}

func int64Value(n *int64) *rt.Int64Value {
	if n == nil {
		return nil
	}
	return &rt.Int64Value{Value: *n}
}
