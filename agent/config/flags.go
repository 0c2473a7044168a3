package config

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/version"
)

// A flag describes one command-line flag.
type flag struct {
	name string
	// field is the KubeletConfiguration field that the flag sets. A flag without
	// one has help instead.
	field, help string
	value       value
}

// These are the help texts of flags that are parsed and not used. The first logs a warning. The second does not: it is
// for flags that tune stock's internals, which Keelson does not have.
const (
	ignored  = "accepted and ignored"
	noEffect = "has no effect"
)

func sets(name, field string, v value) flag  { return flag{name: name, field: field, value: v} }
func option(name, help string, v value) flag { return flag{name: name, help: help, value: v} }
func ignore(name string, v value) flag       { return flag{name: name, help: ignored, value: v} }
func unused(name string, v value) flag       { return flag{name: name, help: noEffect, value: v} }

// IsOwnFlag reports whether a flag, such as "--proxy-mode", is one that stock's kubelet lacks.
func IsOwnFlag(name string) bool {
	return slices.ContainsFunc(new(loader).ownFlags(new(Config)), func(f flag) bool { return "--"+f.name == name })
}

func (l *loader) ownFlags(c *Config) []flag {
	return []flag{
		option("device-plugin-timeout", "fail the pods that wait for a device plugin once it has been away this long; 0 lets them wait", duration(&c.DevicePluginTimeout)),
		option("endpoint-removal-timeout", "hold a terminating pod's stop signal for up to this long, until Services have let it go; 0 sends it at once", duration(&c.EndpointRemovalTimeout)),
		option("kubernetes-release", version.PinUsage, value{kind: "release", set: l.version.SetPin}),
		option("network-policy", "enforce NetworkPolicies; the default is true with --pod-network=bridge", optionalToggle(&c.NetworkPolicy)),
		option("offline-restart", "keep pods and what they need, Secrets too, on disk, to start them after a reboot with no API server", toggle(&c.OfflineRestart)),
		option("pod-network", `"bridge" to give pods a network with no add-on`, text(&c.PodNetwork)),
		option("proxy-config", "also run the proxy half, on this KubeProxyConfiguration", text(&c.ProxyConfig)),
		option("proxy-mode", "also run the proxy half, in this mode", text(&c.ProxyMode)),
	}
}

// flags returns Keelson's own flags, every flag that stock's kubelet has in any served release, and those that
// distributions add. They are bound to c, which must be defaulted.
func (l *loader) flags(c *Config) []flag {
	return append(l.ownFlags(c), []flag{
		option("bootstrap-kubeconfig", "a kubeconfig with which to ask for a client certificate, if --kubeconfig is absent or has expired", text(&c.BootstrapKubeconfig)),
		option("cert-dir", "the folder for the certificates that Keelson makes or is issued", text(&c.CertDir)),
		option("cloud-provider", `"external" if a cloud controller initializes the Node`, cloudProvider(&c.ExternalCloudProvider)),
		option("config", "a KubeletConfiguration, in YAML or JSON", text(&l.file)),
		option("config-dir", "a folder of *.conf files to lay over --config, in name order", text(&l.dropInDir)),
		option("experimental-allocatable-ignore-eviction", "leave evictionHard out of allocatable", toggle(&c.AllocatableIgnoresEviction)),
		option("help", "print this text and exit", toggle(&l.help)),
		option("hostname-override", "the Node's name, if not the host name", text(&c.Hostname)),
		option("image-credential-provider-bin-dir", "the folder of credential provider plugins", text(&c.ImageCredentialProviderBinDir)),
		option("image-credential-provider-config", "a CredentialProviderConfig", text(&c.ImageCredentialProviderConfig)),
		option("kubeconfig", "how to reach the API server; without it, only static pods run", text(&c.Kubeconfig)),
		option("lock-file", "a file to lock before the start; Keelson waits while another process holds it", text(&c.LockFile)),
		option("exit-on-lock-contention", "stop when another process opens --lock-file", toggle(&c.ExitOnLockContention)),
		option("node-ip", "the node's address, or one of each family; 0.0.0.0 or :: picks a family", l.nodeAddresses(&c.NodeIPs)),
		option("node-labels", "labels to register the Node with", labels(&c.NodeLabels)),
		option("root-dir", "the folder for pods' volumes and state", text(&c.RootDir)),
		option("runtime-cgroups", "the cgroup of the container runtime, whose usage is reported", text(&c.RuntimeCgroup)),
		option("version", `print the version and exit, in full with "raw"; or the version to report, such as v1.34.3-1`, value{kind: boolKind, set: l.version.SetVersion}),

		sets("address", "address", address(&c.Address)),
		sets("allowed-unsafe-sysctls", "allowedUnsafeSysctls", list(&c.AllowedUnsafeSysctls)),
		sets("anonymous-auth", "authentication.anonymous.enabled", toggle(c.Authentication.Anonymous.Enabled)),
		sets("authentication-token-webhook", "authentication.webhook.enabled", toggle(c.Authentication.Webhook.Enabled)),
		sets("authentication-token-webhook-cache-ttl", "authentication.webhook.cacheTTL", duration(&c.Authentication.Webhook.CacheTTL)),
		sets("authorization-mode", "authorization.mode", text(&c.Authorization.Mode)),
		sets("authorization-webhook-cache-authorized-ttl", "authorization.webhook.cacheAuthorizedTTL", duration(&c.Authorization.Webhook.CacheAuthorizedTTL)),
		sets("authorization-webhook-cache-unauthorized-ttl", "authorization.webhook.cacheUnauthorizedTTL", duration(&c.Authorization.Webhook.CacheUnauthorizedTTL)),
		sets("cgroup-driver", "cgroupDriver", text(&c.CgroupDriver)),
		sets("cgroup-root", "cgroupRoot", text(&c.CgroupRoot)),
		sets("cgroups-per-qos", "cgroupsPerQOS", toggle(c.CgroupsPerQOS)),
		sets("client-ca-file", "authentication.x509.clientCAFile", text(&c.Authentication.X509.ClientCAFile)),
		sets("cluster-dns", "clusterDNS", list(&c.ClusterDNS)),
		sets("cluster-domain", "clusterDomain", text(&c.ClusterDomain)),
		sets("container-log-max-files", "containerLogMaxFiles", number(c.ContainerLogMaxFiles)),
		sets("container-log-max-size", "containerLogMaxSize", text(&c.ContainerLogMaxSize)),
		sets("container-runtime-endpoint", "containerRuntimeEndpoint", text(&c.ContainerRuntimeEndpoint)),
		sets("contention-profiling", "enableContentionProfiling", toggle(&c.EnableContentionProfiling)),
		sets("cpu-cfs-quota", "cpuCFSQuota", toggle(c.CPUCFSQuota)),
		sets("cpu-cfs-quota-period", "cpuCFSQuotaPeriod", duration(c.CPUCFSQuotaPeriod)),
		sets("cpu-manager-policy", "cpuManagerPolicy", text(&c.CPUManagerPolicy)),
		sets("cpu-manager-policy-options", "cpuManagerPolicyOptions", pairs(&c.CPUManagerPolicyOptions, "=")),
		sets("cpu-manager-reconcile-period", "cpuManagerReconcilePeriod", duration(&c.CPUManagerReconcilePeriod)),
		sets("enable-controller-attach-detach", "enableControllerAttachDetach", toggle(c.EnableControllerAttachDetach)),
		sets("enable-debugging-handlers", "enableDebuggingHandlers", toggle(c.EnableDebuggingHandlers)),
		sets("enable-server", "enableServer", toggle(c.EnableServer)),
		sets("enforce-node-allocatable", "enforceNodeAllocatable", list(&c.EnforceNodeAllocatable)),
		sets("event-burst", "eventBurst", number(&c.EventBurst)),
		sets("event-qps", "eventRecordQPS", number(c.EventRecordQPS)),
		sets("eviction-hard", "evictionHard", pairs(&c.EvictionHard, "<")),
		sets("eviction-max-pod-grace-period", "evictionMaxPodGracePeriod", number(&c.EvictionMaxPodGracePeriod)),
		sets("eviction-minimum-reclaim", "evictionMinimumReclaim", pairs(&c.EvictionMinimumReclaim, "=")),
		sets("eviction-pressure-transition-period", "evictionPressureTransitionPeriod", duration(&c.EvictionPressureTransitionPeriod)),
		sets("eviction-soft", "evictionSoft", pairs(&c.EvictionSoft, "<")),
		sets("eviction-soft-grace-period", "evictionSoftGracePeriod", pairs(&c.EvictionSoftGracePeriod, "=")),
		sets("fail-cgroupv1", "failCgroupV1", toggle(c.FailCgroupV1)),
		sets("fail-swap-on", "failSwapOn", toggle(c.FailSwapOn)),
		sets("feature-gates", "featureGates", featureGates(&c.FeatureGates)),
		sets("file-check-frequency", "fileCheckFrequency", duration(&c.FileCheckFrequency)),
		sets("hairpin-mode", "hairpinMode", text(&c.HairpinMode)),
		sets("healthz-bind-address", "healthzBindAddress", address(&c.HealthzBindAddress)),
		sets("healthz-port", "healthzPort", number(c.HealthzPort)),
		sets("http-check-frequency", "httpCheckFrequency", duration(&c.HTTPCheckFrequency)),
		sets("image-gc-high-threshold", "imageGCHighThresholdPercent", number(c.ImageGCHighThresholdPercent)),
		sets("image-gc-low-threshold", "imageGCLowThresholdPercent", number(c.ImageGCLowThresholdPercent)),
		sets("image-service-endpoint", "imageServiceEndpoint", text(&c.ImageServiceEndpoint)),
		sets("kernel-memcg-notification", "kernelMemcgNotification", toggle(&c.KernelMemcgNotification)),
		sets("kube-api-burst", "kubeAPIBurst", number(&c.KubeAPIBurst)),
		sets("kube-api-content-type", "contentType", text(&c.ContentType)),
		sets("kube-api-qps", "kubeAPIQPS", number(c.KubeAPIQPS)),
		sets("kube-reserved", "kubeReserved", pairs(&c.KubeReserved, "=")),
		sets("kube-reserved-cgroup", "kubeReservedCgroup", text(&c.KubeReservedCgroup)),
		sets("kubelet-cgroups", "kubeletCgroups", text(&c.KubeletCgroups)),
		sets("local-storage-capacity-isolation", "localStorageCapacityIsolation", toggle(c.LocalStorageCapacityIsolation)),
		sets("log-flush-frequency", "logging.flushFrequency", duration(&c.Logging.FlushFrequency.Duration)),
		sets("log-json-info-buffer-size", "logging.options.json.infoBufferSize", quantity(&c.Logging.Options.JSON.InfoBufferSize)),
		sets("log-json-split-stream", "logging.options.json.splitStream", toggle(&c.Logging.Options.JSON.SplitStream)),
		sets("log-text-info-buffer-size", "logging.options.text.infoBufferSize", quantity(&c.Logging.Options.Text.InfoBufferSize)),
		sets("log-text-split-stream", "logging.options.text.splitStream", toggle(&c.Logging.Options.Text.SplitStream)),
		sets("logging-format", "logging.format", text(&c.Logging.Format)),
		sets("make-iptables-util-chains", "makeIPTablesUtilChains", toggle(c.MakeIPTablesUtilChains)),
		sets("manifest-url", "staticPodURL", text(&c.StaticPodURL)),
		sets("manifest-url-header", "staticPodURLHeader", headers(&c.StaticPodURLHeader)),
		sets("max-open-files", "maxOpenFiles", number(&c.MaxOpenFiles)),
		sets("max-pods", "maxPods", number(&c.MaxPods)),
		sets("memory-manager-policy", "memoryManagerPolicy", text(&c.MemoryManagerPolicy)),
		sets("minimum-image-ttl-duration", "imageMinimumGCAge", duration(&c.ImageMinimumGCAge)),
		sets("node-status-max-images", "nodeStatusMaxImages", number(c.NodeStatusMaxImages)),
		sets("node-status-update-frequency", "nodeStatusUpdateFrequency", duration(&c.NodeStatusUpdateFrequency)),
		sets("oom-score-adj", "oomScoreAdj", number(c.OOMScoreAdj)),
		sets("pod-cidr", "podCIDR", text(&c.PodCIDR)),
		sets("pod-manifest-path", "staticPodPath", text(&c.StaticPodPath)),
		sets("pod-max-pids", "podPidsLimit", number(c.PodPidsLimit)),
		sets("pod-sysctls", "defaultPodSysctls", pairs(&c.DefaultPodSysctls, "=")), // a flag of GKE's kubelet
		sets("pods-per-core", "podsPerCore", number(&c.PodsPerCore)),
		sets("port", "port", number(&c.Port)),
		sets("protect-kernel-defaults", "protectKernelDefaults", toggle(&c.ProtectKernelDefaults)),
		sets("provider-id", "providerID", text(&c.ProviderID)),
		sets("qos-reserved", "qosReserved", pairs(&c.QOSReserved, "=")),
		sets("read-only-port", "readOnlyPort", number(&c.ReadOnlyPort)),
		sets("register-node", "registerNode", toggle(c.RegisterNode)),
		sets("register-with-taints", "registerWithTaints", taints(&c.RegisterWithTaints)),
		sets("registry-burst", "registryBurst", number(&c.RegistryBurst)),
		sets("registry-qps", "registryPullQPS", number(c.RegistryPullQPS)),
		sets("reserved-cpus", "reservedSystemCPUs", text(&c.ReservedSystemCPUs)),
		sets("reserved-memory", "reservedMemory", numaMemory(&c.ReservedMemory)),
		sets("resolv-conf", "resolvConf", text(c.ResolverConfig)),
		sets("rotate-certificates", "rotateCertificates", toggle(&c.RotateCertificates)),
		sets("rotate-server-certificates", "serverTLSBootstrap", toggle(&c.ServerTLSBootstrap)),
		sets("runonce", "runOnce", toggle(&c.RunOnce)),
		sets("runtime-request-timeout", "runtimeRequestTimeout", duration(&c.RuntimeRequestTimeout)),
		sets("seccomp-default", "seccompDefault", toggle(c.SeccompDefault)),
		sets("serialize-image-pulls", "serializeImagePulls", toggle(c.SerializeImagePulls)),
		sets("streaming-connection-idle-timeout", "streamingConnectionIdleTimeout", duration(&c.StreamingConnectionIdleTimeout)),
		sets("sync-frequency", "syncFrequency", duration(&c.SyncFrequency)),
		sets("system-cgroups", "systemCgroups", text(&c.SystemCgroups)),
		sets("system-reserved", "systemReserved", pairs(&c.SystemReserved, "=")),
		sets("system-reserved-cgroup", "systemReservedCgroup", text(&c.SystemReservedCgroup)),
		sets("tls-cert-file", "tlsCertFile", text(&c.TLSCertFile)),
		sets("tls-cipher-suites", "tlsCipherSuites", list(&c.TLSCipherSuites)),
		sets("tls-min-version", "tlsMinVersion", text(&c.TLSMinVersion)),
		sets("tls-private-key-file", "tlsPrivateKeyFile", text(&c.TLSPrivateKeyFile)),
		sets("topology-manager-policy", "topologyManagerPolicy", text(&c.TopologyManagerPolicy)),
		sets("topology-manager-policy-options", "topologyManagerPolicyOptions", pairs(&c.TopologyManagerPolicyOptions, "=")),
		sets("topology-manager-scope", "topologyManagerScope", text(&c.TopologyManagerScope)),
		sets("v", "logging.verbosity", scalar("int", &c.Logging.Verbosity, parseLevel)),
		sets("vmodule", "logging.vmodule", modules(&c.Logging.VModule)),
		sets("volume-plugin-dir", "volumePluginDir", text(&c.VolumePluginDir)),
		sets("volume-stats-agg-period", "volumeStatsAggPeriod", duration(&c.VolumeStatsAggPeriod)),

		// Stock's flags for things that Keelson does differently or not at all.
		ignore("experimental-mounter-path", text(new(string))),
		ignore("maximum-dead-containers", number(new(int64))),
		ignore("maximum-dead-containers-per-container", number(new(int64))),
		ignore("minimum-container-ttl-duration", duration(new(metav1.Duration))),
		unused("pod-infra-container-image", text(new(string))),

		// cAdvisor's flags.
		unused("application-metrics-count-limit", number(new(int64))),
		ignore("boot-id-file", text(new(string))),
		unused("container-hints", text(new(string))),
		unused("containerd", text(new(string))),
		unused("containerd-namespace", text(new(string))),
		ignore("enable-load-reader", toggle(new(bool))),
		unused("event-storage-age-limit", text(new(string))),
		unused("event-storage-event-limit", text(new(string))),
		unused("global-housekeeping-interval", duration(new(metav1.Duration))),
		unused("housekeeping-interval", duration(new(metav1.Duration))),
		unused("log-cadvisor-usage", toggle(new(bool))),
		ignore("machine-id-file", text(new(string))),
		unused("storage-driver-buffer-duration", duration(new(metav1.Duration))),
		unused("storage-driver-db", text(new(string))),
		unused("storage-driver-host", text(new(string))),
		unused("storage-driver-password", text(new(string))),
		unused("storage-driver-secure", toggle(new(bool))),
		unused("storage-driver-table", text(new(string))),
		unused("storage-driver-user", text(new(string))),
	}...)
}
