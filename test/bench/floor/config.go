package floor

import (
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// PodNameLabel is on each container, as it is on an agent's.
const PodNameLabel = "io.kubernetes.pod.name"

// All pods share the files that an agent makes for each.
const (
	home    = "/var/lib/floor"
	prepare = "mkdir -p " + home + "/token; cp /etc/hosts " + home + "; touch " + home + "/message"
)

func namespaces() *rt.NamespaceOption { return &rt.NamespaceOption{Pid: rt.NamespaceMode_CONTAINER} }

func sandboxConfig(pod *v1.Pod) *rt.PodSandboxConfig {
	return &rt.PodSandboxConfig{
		Metadata:     &rt.PodSandboxMetadata{Name: pod.Name, Namespace: "floor", Uid: pod.Name},
		Hostname:     pod.Name,
		LogDirectory: home + "/logs/" + pod.Name,
		DnsConfig:    &rt.DNSConfig{Servers: []string{"10.96.0.10"}},
		Linux: &rt.LinuxPodSandboxConfig{
			CgroupParent: "/floor",
			SecurityContext: &rt.LinuxSandboxSecurityContext{
				NamespaceOptions: namespaces(), Seccomp: &rt.SecurityProfile{ProfileType: rt.SecurityProfile_RuntimeDefault},
			},
		},
	}
}

// containerConfig asks for what any agent must: the three mounts, a log and the default protections.
func containerConfig(sandbox *rt.PodSandboxConfig, c v1.Container) *rt.ContainerConfig {
	return &rt.ContainerConfig{
		Metadata: &rt.ContainerMetadata{Name: c.Name},
		Image:    &rt.ImageSpec{Image: c.Image},
		Command:  c.Command,
		Labels:   map[string]string{PodNameLabel: sandbox.GetMetadata().GetName()},
		LogPath:  c.Name + ".log",
		Mounts: []*rt.Mount{
			{HostPath: home + "/token", ContainerPath: "/var/run/secrets/kubernetes.io/serviceaccount", Readonly: true},
			{HostPath: home + "/hosts", ContainerPath: "/etc/hosts"},
			{HostPath: home + "/message", ContainerPath: v1.TerminationMessagePathDefault},
		},
		Linux: &rt.LinuxContainerConfig{
			Resources: &rt.LinuxContainerResources{CpuShares: 2, CpuPeriod: 100000, OomScoreAdj: 1000},
			SecurityContext: &rt.LinuxContainerSecurityContext{
				NamespaceOptions: namespaces(),
				MaskedPaths: []string{
					"/proc/asound", "/proc/acpi", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats", "/proc/timer_list",
					"/proc/timer_stats", "/proc/sched_debug", "/proc/scsi", "/sys/firmware", "/sys/devices/virtual/powercap",
				},
				ReadonlyPaths: []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"},
			},
		},
	}
}
