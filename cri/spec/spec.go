// Package spec converts a Pod to CRI sandbox and container configs, field for field as stock's kuberuntime
// does, so that either agent can take over the other's pods. Only ReadHost reads the machine.
package spec

import (
	"fmt"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Node holds the node's settings and resources that a config depends on.
type Node struct {
	RootDir, PodLogsDir   string
	Allocatable, Capacity v1.ResourceList

	CgroupV2, CPUCFSQuota, SeccompDefault, SingleProcessOOMKill bool
	// CPUCFSQuotaPeriod is 100 ms when zero.
	CPUCFSQuotaPeriod time.Duration
	// StaticCPUs and StaticMemory say which of the static policies are on.
	StaticCPUs, StaticMemory bool
	// LimitedSwap shares Swap, in bytes, among the Burstable containers.
	LimitedSwap bool
	Swap        int64
	MemoryQoS   MemoryQoS
	// Sysctls are the defaults for every pod.
	Sysctls map[string]string

	Handlers []*rt.RuntimeHandler
	// Host comes from ReadHost.
	Host Host
}

// Pod is a pod and the inputs of its sandbox config.
type Pod struct {
	// Pod has podIPs and hostIPs in its status.
	Pod *v1.Pod
	// Hostname is the kernel's host name. A pod on the host network keeps the node's.
	Hostname              string
	Handler, CgroupParent string
	DNS                   *rt.DNSConfig
	UserNamespace         *rt.UserNamespace
	Attempt               uint32
	// VolumeGroups are the group IDs that the pod's PersistentVolumes grant by annotation.
	VolumeGroups []int64
}

// Instance holds the inputs of the config of one container instance.
type Instance struct {
	Container *v1.Container
	Attempt   uint32
	Image     *rt.Image
	Env       []*rt.KeyValue
	Mounts    []*rt.Mount
	Devices   []*rt.Device
	// HostsFile and TerminationLog are host paths, or empty for no such mount.
	HostsFile, TerminationLog string
	// TargetID is the container whose processes an ephemeral container sees.
	TargetID string
}

// PodLogDir returns the directory of a pod's container logs.
func PodLogDir(podLogsDir, namespace, name string, uid types.UID) string {
	return filepath.Join(podLogsDir, namespace+"_"+name+"_"+string(uid))
}

// LogPath returns the log file of one container instance, relative to PodLogDir.
func LogPath(containerName string, attempt uint32) string {
	return filepath.Join(containerName, fmt.Sprintf("%d.log", attempt))
}
