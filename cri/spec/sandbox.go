package spec

import (
	"cmp"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/podspec"
)

// Sandbox returns the configuration of a pod's sandbox.
func Sandbox(node Node, p Pod) (*rt.PodSandboxConfig, error) {
	pod := p.Pod
	podContext := podSecurity(pod)
	policy, err := groupsPolicy(podContext)
	if err := cmp.Or(err, checkUserNamespace(p)); err != nil {
		return nil, err
	}
	security := &rt.LinuxSandboxSecurityContext{
		NamespaceOptions:         p.namespaces(),
		SelinuxOptions:           seLinux(podContext.SELinuxOptions),
		RunAsUser:                int64Value(podContext.RunAsUser),
		RunAsGroup:               int64Value(podContext.RunAsGroup),
		SupplementalGroups:       slices.Concat(fsGroup(podContext), p.VolumeGroups, podContext.SupplementalGroups),
		SupplementalGroupsPolicy: policy,
		Privileged:               hasPrivileged(pod),
		// The pod's own profile is for its containers, and may forbid the system calls of the pause container.
		Seccomp: &rt.SecurityProfile{ProfileType: rt.SecurityProfile_RuntimeDefault},
	}
	labels := make(map[string]string, len(pod.Labels)+3)
	maps.Copy(labels, pod.Labels)
	maps.Copy(labels, podLabels(pod)) // last, so that a pod cannot pose as another
	config := &rt.PodSandboxConfig{
		Metadata:     &rt.PodSandboxMetadata{Name: pod.Name, Namespace: pod.Namespace, Uid: string(pod.UID), Attempt: p.Attempt},
		LogDirectory: PodLogDir(node.PodLogsDir, pod.Namespace, pod.Name, pod.UID),
		DnsConfig:    p.DNS,
		PortMappings: portMappings(pod),
		Labels:       labels,
		Annotations:  maps.Clone(pod.Annotations),
		Linux: &rt.LinuxPodSandboxConfig{
			CgroupParent:    p.CgroupParent,
			SecurityContext: security,
			Sysctls:         sysctls(node.Sysctls, pod),
			Overhead:        Overhead(node, pod),
			Resources:       sandboxResources(node, pod),
		},
	}
	if !pod.Spec.HostNetwork {
		config.Hostname = p.Hostname
	}
	return config, nil
}

func (p Pod) namespaces() *rt.NamespaceOption {
	pod := p.Pod
	options := &rt.NamespaceOption{Network: rt.NamespaceMode_POD, Ipc: rt.NamespaceMode_POD, Pid: rt.NamespaceMode_CONTAINER, UsernsOptions: p.UserNamespace}
	if pod.Spec.HostNetwork {
		options.Network = rt.NamespaceMode_NODE
	}
	if pod.Spec.HostIPC {
		options.Ipc = rt.NamespaceMode_NODE
	}
	switch {
	case pod.Spec.HostPID:
		options.Pid = rt.NamespaceMode_NODE
	case ptr.Deref(pod.Spec.ShareProcessNamespace, false):
		options.Pid = rt.NamespaceMode_POD
	}
	return options
}

func hasPrivileged(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if c.SecurityContext != nil && ptr.Deref(c.SecurityContext.Privileged, false) {
			return true
		}
	}
	return false
}

// portMappings lists the ports of app containers, with or without a host port, and then
// the host ports of sidecars. An unnamed port that a container repeats is listed once.
func portMappings(pod *v1.Pod) []*rt.PortMapping {
	var apps, sidecars []*rt.PortMapping
	for c, role := range podspec.Containers(pod) {
		seen := map[v1.ContainerPort]bool{}
		for _, port := range c.Ports {
			if seen[port] {
				continue
			}
			seen[port] = true
			mapping := &rt.PortMapping{
				Protocol:      rt.Protocol(rt.Protocol_value[string(port.Protocol)]),
				ContainerPort: port.ContainerPort,
				HostPort:      port.HostPort,
				HostIp:        port.HostIP,
			}
			if role == podspec.App {
				apps = append(apps, mapping)
			} else if role == podspec.Sidecar && port.HostPort != 0 {
				sidecars = append(sidecars, mapping)
			}
		}
	}
	return append(apps, sidecars...)
}

// sysctls returns a pod's sysctls over the node's defaults, with dots as separators, the only form that runc takes.
// A default applies only in a namespace that the pod does not share with the node.
func sysctls(defaults map[string]string, pod *v1.Pod) map[string]string {
	values := map[string]string{}
	for name, value := range defaults {
		if namespace, dotted, _ := sysctl.GetNamespace(name); hasOwnNamespace(pod, namespace) {
			values[dotted] = value
		}
	}
	for _, setting := range podSecurity(pod).Sysctls {
		values[sysctl.NormalizeName(setting.Name)] = setting.Value
	}
	return values
}

func hasOwnNamespace(pod *v1.Pod, namespace sysctl.Namespace) bool {
	switch namespace {
	case sysctl.NetNamespace, sysctl.UTSNamespace:
		return !pod.Spec.HostNetwork
	case sysctl.IPCNamespace:
		return !pod.Spec.HostIPC
	case sysctl.UserNamespace:
		return podspec.HasUserNamespace(pod)
	}
	return false
}
