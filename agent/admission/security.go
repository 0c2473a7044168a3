package admission

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"

	"keelson/internal/podspec"
)

func checkAppArmor(pod *v1.Pod, policy Policy) Result {
	confined := func(p *v1.AppArmorProfile) bool { return p != nil && p.Type != v1.AppArmorProfileTypeUnconfined }
	wanted := pod.Spec.SecurityContext != nil && confined(pod.Spec.SecurityContext.AppArmorProfile)
	for c := range podspec.Containers(pod) {
		profile := pod.Annotations[v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix+c.Name]
		if profile != "" && profile != v1.DeprecatedAppArmorBetaProfileNameUnconfined ||
			c.SecurityContext != nil && confined(c.SecurityContext.AppArmorProfile) {
			wanted = true
		}
	}
	if wanted && !policy.AppArmor {
		return Result{Reason: "AppArmor", Message: "Cannot enforce AppArmor: AppArmor is not enabled on the host"}
	}
	return Result{}
}

func checkGroups(pod *v1.Pod, policy Policy) Result {
	sc := pod.Spec.SecurityContext
	if !policy.SupplementalGroupsPolicy && sc != nil && sc.SupplementalGroupsPolicy != nil && *sc.SupplementalGroupsPolicy == v1.SupplementalGroupsPolicyStrict {
		return Result{Reason: "SupplementalGroupsPolicyNotSupported", Message: "SupplementalGroupsPolicy=Strict is not supported in this node"}
	}
	return Result{}
}

// Validate rejects a pattern that would allow sysctls which are not namespaced.
func (p Policy) Validate() error {
	for _, pattern := range p.AllowedUnsafeSysctls {
		if namespace, _, _ := sysctl.GetNamespace(pattern); namespace == sysctl.UnknownNamespace {
			return fmt.Errorf("allowedUnsafeSysctls: the sysctls %q are not known to be namespaced", pattern)
		}
	}
	return nil
}

func checkSysctls(pod *v1.Pod, policy Policy) Result {
	if pod.Spec.SecurityContext == nil {
		return Result{}
	}
	for _, s := range pod.Spec.SecurityContext.Sysctls {
		name := sysctl.NormalizeName(s.Name)
		namespace, _, _ := sysctl.GetNamespace(name)
		allowed := slices.Contains(safeSysctls, name) || slices.ContainsFunc(policy.AllowedUnsafeSysctls, func(pattern string) bool {
			_, stem, isPrefix := sysctl.GetNamespace(pattern)
			return name == stem || isPrefix && strings.HasPrefix(name, stem)
		})
		var why string
		switch {
		case !allowed, namespace == sysctl.UnknownNamespace:
			why = "not allowlisted"
		case namespace == sysctl.NetNamespace && pod.Spec.HostNetwork, namespace == sysctl.IPCNamespace && pod.Spec.HostIPC,
			namespace == sysctl.UserNamespace && !podspec.HasUserNamespace(pod):
			why = fmt.Sprintf("not allowed with host %s enabled", namespace)
		default:
			continue
		}
		return Result{Reason: "SysctlForbidden", Message: fmt.Sprintf("forbidden sysctl: %q %s", name, why)}
	}
	return Result{}
}

// safeSysctls are those that any pod may set. Each has been namespaced since Linux 4.15.
var safeSysctls = []string{
	"kernel.shm_rmid_forced",
	"net.ipv4.ip_local_port_range", "net.ipv4.ip_local_reserved_ports", "net.ipv4.ip_unprivileged_port_start",
	"net.ipv4.ping_group_range", "net.ipv4.tcp_fin_timeout", "net.ipv4.tcp_syncookies",
	"net.ipv4.tcp_keepalive_intvl", "net.ipv4.tcp_keepalive_probes", "net.ipv4.tcp_keepalive_time",
	"net.ipv4.tcp_rmem", "net.ipv4.tcp_wmem", "net.ipv4.tcp_notsent_lowat", "net.ipv4.tcp_slow_start_after_idle",
}
