package config

import (
	"maps"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
)

// Default returns the settings of a node with no flags and no files. NodeName and Hostname are empty.
func Default() *Config {
	c := &Config{RootDir: "/var/lib/kubelet", CertDir: "/var/lib/kubelet/pki", EndpointRemovalTimeout: metav1.Duration{Duration: 2 * time.Second}}
	fillDefaults(&c.KubeletConfiguration)
	return c
}

// fillDefaults gives each unset field stock's default. The exceptions are serializeImagePulls, which is false so that
// one stalled pull does not block the others, and failCgroupV1, which applyGates may turn on.
func fillDefaults(k *kubeletv1beta1.KubeletConfiguration) {
	for _, on := range []**bool{
		&k.EnableServer, &k.Authentication.Webhook.Enabled, &k.EnableDebuggingHandlers,
		&k.EnableSystemLogHandler, &k.EnableProfilingHandler, &k.EnableDebugFlagsHandler,
		&k.CgroupsPerQOS, &k.CPUCFSQuota, &k.FailSwapOn, &k.LocalStorageCapacityIsolation,
		&k.RegisterNode, &k.EnableControllerAttachDetach, &k.MakeIPTablesUtilChains,
	} {
		ifNil(on, true)
	}
	for _, off := range []**bool{
		&k.Authentication.Anonymous.Enabled, &k.SerializeImagePulls, &k.SeccompDefault,
		&k.MergeDefaultEvictionSettings, &k.FailCgroupV1,
	} {
		ifNil(off, false)
	}

	// Serving.
	ifZero(&k.Address, "0.0.0.0")
	ifZero(&k.Port, 10250)
	ifZero(&k.HealthzBindAddress, "127.0.0.1")
	ifNil(&k.HealthzPort, 10248)
	ifZero(&k.Authentication.Webhook.CacheTTL.Duration, 2*time.Minute)
	ifZero(&k.Authorization.Mode, kubeletv1beta1.KubeletAuthorizationModeWebhook)
	ifZero(&k.Authorization.Webhook.CacheAuthorizedTTL.Duration, 5*time.Minute)
	ifZero(&k.Authorization.Webhook.CacheUnauthorizedTTL.Duration, 30*time.Second)
	ifZero(&k.StreamingConnectionIdleTimeout.Duration, 4*time.Hour)

	// The API server. If only nodeStatusUpdateFrequency is set, it is the report frequency too.
	ifZero(&k.NodeStatusReportFrequency, k.NodeStatusUpdateFrequency)
	ifZero(&k.NodeStatusReportFrequency.Duration, 5*time.Minute)
	ifZero(&k.NodeStatusUpdateFrequency.Duration, 10*time.Second)
	ifZero(&k.NodeLeaseDurationSeconds, 40)
	ifNil(&k.NodeStatusMaxImages, 50)
	ifZero(&k.ContentType, "application/vnd.kubernetes.protobuf")
	ifNil(&k.KubeAPIQPS, 50)
	ifZero(&k.KubeAPIBurst, 100)
	ifNil(&k.EventRecordQPS, 50)
	ifZero(&k.EventBurst, 100)
	ifZero(&k.ConfigMapAndSecretChangeDetectionStrategy, kubeletv1beta1.WatchChangeDetectionStrategy)

	// Pods.
	ifZero(&k.MaxPods, 110)
	ifZero(&k.SyncFrequency.Duration, time.Minute)
	ifZero(&k.FileCheckFrequency.Duration, 20*time.Second)
	ifZero(&k.HTTPCheckFrequency.Duration, 20*time.Second)
	ifZero(&k.ContainerRuntimeEndpoint, "unix:///run/containerd/containerd.sock")
	ifZero(&k.RuntimeRequestTimeout.Duration, 2*time.Minute)
	ifNil(&k.ResolverConfig, "/etc/resolv.conf")
	ifZero(&k.HairpinMode, kubeletv1beta1.PromiscuousBridge)
	ifNil(&k.IPTablesMasqueradeBit, 14)
	ifNil(&k.IPTablesDropBit, 15)
	ifZero(&k.VolumePluginDir, "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/")
	ifZero(&k.VolumeStatsAggPeriod.Duration, time.Minute)

	// Images and container logs.
	ifNil(&k.RegistryPullQPS, 5)
	ifZero(&k.RegistryBurst, 10)
	ifZero(&k.ImageMinimumGCAge.Duration, 2*time.Minute)
	ifNil(&k.ImageGCHighThresholdPercent, 85)
	ifNil(&k.ImageGCLowThresholdPercent, 80)
	ifZero(&k.PodLogsDir, "/var/log/pods")
	ifZero(&k.ContainerLogMaxSize, "10Mi")
	ifNil(&k.ContainerLogMaxFiles, 5)
	ifNil(&k.ContainerLogMaxWorkers, 1)
	ifNil(&k.ContainerLogMonitorInterval, metav1.Duration{Duration: 10 * time.Second})

	// Resources.
	ifZero(&k.CgroupDriver, "cgroupfs")
	ifNil(&k.CPUCFSQuotaPeriod, metav1.Duration{Duration: 100 * time.Millisecond})
	ifNil(&k.PodPidsLimit, -1)
	*k.PodPidsLimit = max(*k.PodPidsLimit, -1)
	ifZero(&k.MemoryReservationPolicy, kubeletv1beta1.NoneMemoryReservationPolicy)
	ifZero(&k.CPUManagerPolicy, "none")
	ifZero(&k.CPUManagerReconcilePeriod.Duration, 10*time.Second)
	ifZero(&k.MemoryManagerPolicy, kubeletv1beta1.NoneMemoryManagerPolicy)
	ifZero(&k.TopologyManagerPolicy, kubeletv1beta1.NoneTopologyManagerPolicy)
	ifZero(&k.TopologyManagerScope, kubeletv1beta1.ContainerTopologyManagerScope)
	if k.EnforceNodeAllocatable == nil {
		k.EnforceNodeAllocatable = []string{"pods"}
	}
	ifZero(&k.EvictionPressureTransitionPeriod.Duration, 5*time.Minute)
	if k.EvictionHard == nil || *k.MergeDefaultEvictionSettings {
		thresholds := map[string]string{
			MemoryAvailable: "100Mi", NodeFSAvailable: "10%", NodeFSInodesFree: "5%",
			ImageFSAvailable: "15%", ImageFSInodesFree: "5%",
		}
		maps.Copy(thresholds, k.EvictionHard)
		k.EvictionHard = thresholds
	}

	// The process.
	ifNil(&k.OOMScoreAdj, -999)
	ifZero(&k.MaxOpenFiles, 1000000)
	ifZero(&k.Logging.Format, "text")
	if k.Logging.FlushFrequency.Duration.Duration == 0 {
		k.Logging.FlushFrequency.Duration.Duration = 5 * time.Second
		k.Logging.FlushFrequency.SerializeAsString = true
	}
}

// ifZero defaults a non-pointer field. kubeadm writes 0 or 0s there to mean the default.
func ifZero[T comparable](field *T, value T) {
	var zero T
	if *field == zero {
		*field = value
	}
}

// ifNil defaults a pointer field. An explicit zero is kept.
func ifNil[T any](field **T, value T) {
	if *field == nil {
		*field = &value
	}
}
