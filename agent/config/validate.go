package config

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	kubeletapis "k8s.io/kubelet/pkg/apis"

	"keelson/cri/images"
)

// A checker collects every fault, so that one start shows them all.
type checker struct {
	locate func(field string) string
	faults []error
}

func (l *loader) validate(c *Config) error {
	k := &checker{locate: l.locate}
	k.identity(c)
	k.serving(c)
	k.pods(c)
	k.resources(c)
	k.policies(c)
	k.pacing(c)
	return errors.Join(k.faults...)
}

func (k *checker) identity(c *Config) {
	k.syntax("the node's name (--hostname-override)", c.NodeName, validation.IsDNS1123Subdomain)
	for _, key := range slices.Sorted(maps.Keys(c.NodeLabels)) {
		k.syntax("--node-labels", key, validation.IsQualifiedName)
		k.syntax("--node-labels", c.NodeLabels[key], validation.IsValidLabelValue)
		domain, _, qualified := strings.Cut(key, "/")
		reserved := qualified && (strings.HasSuffix("."+domain, ".kubernetes.io") || strings.HasSuffix("."+domain, ".k8s.io"))
		k.require(!reserved || kubeletapis.IsKubeletLabel(key), "--node-labels",
			"a node may not give itself %q; use node.kubernetes.io/ or a domain of your own", key)
	}
	for _, taint := range c.RegisterWithTaints {
		k.syntax("registerWithTaints", taint.Key, validation.IsQualifiedName)
		k.syntax("registerWithTaints", taint.Value, validation.IsValidLabelValue)
		k.oneOf("registerWithTaints", string(taint.Effect), "NoSchedule", "PreferNoSchedule", "NoExecute")
	}
	k.require(c.PodNetwork == "" || c.PodNetwork == BridgeNetwork, "--pod-network", "got %q, want %s or nothing", c.PodNetwork, BridgeNetwork)
	k.require(c.PodNetwork == "" || c.Kubeconfig != "" || c.PodCIDR != "", "--pod-network", "without --kubeconfig, it needs podCIDR")
	ips := c.NodeIPs
	k.require(len(ips) < 2 || len(ips) == 2 && ips[0].Is4() != ips[1].Is4(), "--node-ip", "want one address, or one of each family")
	for _, ip := range ips {
		k.require(ip.IsGlobalUnicast() || ip.IsUnspecified() && len(ips) == 1, "--node-ip", "%s is not an address that other machines can reach", ip)
	}
}

func (k *checker) serving(c *Config) {
	k.address("address", c.Address)
	k.address("healthzBindAddress", c.HealthzBindAddress)
	within(k, "port", c.Port, 1, math.MaxUint16)
	within(k, "readOnlyPort", c.ReadOnlyPort, 0, math.MaxUint16)
	within(k, "healthzPort", *c.HealthzPort, 0, math.MaxUint16)
	k.oneOf("authorization.mode", string(c.Authorization.Mode), "Webhook", "AlwaysAllow")
	k.require(c.TLSCertFile == "" || c.TLSPrivateKeyFile != "", "tlsCertFile", "needs tlsPrivateKeyFile")
	k.require(c.TLSPrivateKeyFile == "" || c.TLSCertFile != "", "tlsPrivateKeyFile", "needs tlsCertFile")
	if c.TLSMinVersion != "" {
		k.oneOf("tlsMinVersion", c.TLSMinVersion, "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13")
	}
	k.oneOf("logging.format", c.Logging.Format, "text", "json")
}

func (k *checker) pods(c *Config) {
	for _, server := range c.ClusterDNS {
		k.address("clusterDNS", server)
	}
	if c.PodCIDR != "" {
		for cidr := range strings.SplitSeq(c.PodCIDR, ",") {
			_, err := netip.ParsePrefix(cidr)
			k.require(err == nil, "podCIDR", "%q is not a CIDR", cidr)
		}
	}
	if c.StaticPodURL != "" {
		u, err := url.Parse(c.StaticPodURL)
		k.require(err == nil && (u.Scheme == "http" || u.Scheme == "https"), "staticPodURL", "want an http or https URL")
	}
	k.socket("containerRuntimeEndpoint", c.ContainerRuntimeEndpoint)
	if c.ImageServiceEndpoint != "" {
		k.socket("imageServiceEndpoint", c.ImageServiceEndpoint)
	}
	k.require(filepath.IsAbs(c.PodLogsDir), "podLogsDir", "%q is not an absolute path", c.PodLogsDir)
	_, err := parseAmount(c.ContainerLogMaxSize)
	k.require(err == nil, "containerLogMaxSize", "%v", err)
	atLeast(k, "containerLogMaxFiles", *c.ContainerLogMaxFiles, 2)
	k.oneOf("hairpinMode", c.HairpinMode, "promiscuous-bridge", "hairpin-veth", "none")
	k.oneOf("configMapAndSecretChangeDetectionStrategy", string(c.ConfigMapAndSecretChangeDetectionStrategy), "Watch", "Cache", "Get")
	if limit := c.MaxParallelImagePulls; limit != nil {
		atLeast(k, "maxParallelImagePulls", *limit, 1)
		k.require(*limit <= 1 || !*c.SerializeImagePulls, "maxParallelImagePulls", "cannot exceed 1 while serializeImagePulls is true")
	}
	policy := string(c.ImagePullCredentialsVerificationPolicy)
	if policy != "" {
		k.oneOf("imagePullCredentialsVerificationPolicy", policy, "NeverVerify", "NeverVerifyPreloadedImages", "NeverVerifyAllowlistedImages", "AlwaysVerify")
	}
	for _, pattern := range c.PreloadedImagesVerificationAllowlist {
		const field = "preloadedImagesVerificationAllowlist"
		k.require(policy == "NeverVerifyAllowlistedImages", field, "%q needs imagePullCredentialsVerificationPolicy NeverVerifyAllowlistedImages", pattern)
		k.require(images.IsAllowlistEntry(pattern), field, "got %q, want a repository with its registry and no tag, or a prefix that ends in /*", pattern)
	}
	within(k, "imageGCHighThresholdPercent", *c.ImageGCHighThresholdPercent, 0, 100)
	within(k, "imageGCLowThresholdPercent", *c.ImageGCLowThresholdPercent, 0, 100)
	if period := c.CrashLoopBackOff.MaxContainerRestartPeriod; period != nil {
		within(k, "crashLoopBackOff.maxContainerRestartPeriod", period.Duration, time.Second, 5*time.Minute)
	}
}

func (k *checker) resources(c *Config) {
	_, err := c.Reserved()
	k.add(err)
	_, err = c.HardThresholds()
	k.add(err)
	_, err = parseThresholds("evictionSoft", c.EvictionSoft)
	k.add(err)
	atLeast(k, "maxPods", c.MaxPods, 0)
	atLeast(k, "podsPerCore", c.PodsPerCore, 0)
	atLeast(k, "maxOpenFiles", c.MaxOpenFiles, 0)
	within(k, "oomScoreAdj", *c.OOMScoreAdj, -1000, 1000)
	within(k, "cpuCFSQuotaPeriod", c.CPUCFSQuotaPeriod.Duration, time.Millisecond, time.Second)
	k.oneOf("cgroupDriver", c.CgroupDriver, "cgroupfs", "systemd")
	k.oneOf("cpuManagerPolicy", c.CPUManagerPolicy, "none", "static")
	k.oneOf("memoryManagerPolicy", c.MemoryManagerPolicy, "None", "Static")
	k.oneOf("topologyManagerPolicy", c.TopologyManagerPolicy, "none", "best-effort", "restricted", "single-numa-node")
	k.oneOf("topologyManagerScope", c.TopologyManagerScope, "container", "pod")
	if behavior := c.MemorySwap.SwapBehavior; behavior != "" {
		k.oneOf("memorySwap.swapBehavior", behavior, "NoSwap", "LimitedSwap")
	}
	const enforce = "enforceNodeAllocatable"
	for _, level := range c.EnforceNodeAllocatable {
		k.oneOf(enforce, level, "pods", "none", "kube-reserved", "system-reserved", "kube-reserved-compressible", "system-reserved-compressible")
		k.require(level != "none" || len(c.EnforceNodeAllocatable) == 1, enforce, `"none" must stand alone`)
		k.require(level == "none" || *c.CgroupsPerQOS, "cgroupsPerQOS", "must be true while %s has %q", enforce, level)
	}
}

func (k *checker) pacing(c *Config) {
	k.oneOf("contentType", c.ContentType, "application/vnd.kubernetes.protobuf", "application/json")
	atLeast(k, "kubeAPIQPS", *c.KubeAPIQPS, 0)
	atLeast(k, "kubeAPIBurst", c.KubeAPIBurst, 0)
	atLeast(k, "eventRecordQPS", *c.EventRecordQPS, 0)
	atLeast(k, "eventBurst", c.EventBurst, 0)
	atLeast(k, "registryPullQPS", *c.RegistryPullQPS, 0)
	atLeast(k, "registryBurst", c.RegistryBurst, 0)
	atLeast(k, "nodeStatusMaxImages", *c.NodeStatusMaxImages, -1)
	atLeast(k, "nodeLeaseDurationSeconds", c.NodeLeaseDurationSeconds, 1)
	atLeast(k, "nodeStatusUpdateFrequency", c.NodeStatusUpdateFrequency.Duration, time.Millisecond)
	atLeast(k, "nodeStatusReportFrequency", c.NodeStatusReportFrequency.Duration, time.Millisecond)
	atLeast(k, "syncFrequency", c.SyncFrequency.Duration, time.Millisecond)
	atLeast(k, "fileCheckFrequency", c.FileCheckFrequency.Duration, time.Millisecond)
	atLeast(k, "httpCheckFrequency", c.HTTPCheckFrequency.Duration, time.Millisecond)
	atLeast(k, "runtimeRequestTimeout", c.RuntimeRequestTimeout.Duration, time.Millisecond)
	atLeast(k, "containerLogMonitorInterval", c.ContainerLogMonitorInterval.Duration, 3*time.Second)
	atLeast(k, "streamingConnectionIdleTimeout", c.StreamingConnectionIdleTimeout.Duration, 0)
	atLeast(k, "evictionPressureTransitionPeriod", c.EvictionPressureTransitionPeriod.Duration, 0)
}

func (k *checker) add(err error) {
	if fault, ok := errors.AsType[*fieldError](err); ok {
		err = &fieldError{k.locate(fault.field), fault.cause}
	}
	k.faults = append(k.faults, err)
}

func (k *checker) require(ok bool, field, format string, args ...any) {
	if !ok {
		k.add(&fieldError{field, fmt.Errorf(format, args...)})
	}
}

func (k *checker) oneOf(field, got string, want ...string) {
	k.require(slices.Contains(want, got), field, "got %q, want one of %s", got, strings.Join(want, ", "))
}

func (k *checker) syntax(field, got string, check func(string) []string) {
	faults := check(got)
	k.require(len(faults) == 0, field, "%q: %s", got, strings.Join(faults, "; "))
}

func (k *checker) address(field, got string) {
	_, err := netip.ParseAddr(got)
	k.require(err == nil, field, "%q is not an IP address", got)
}

func (k *checker) socket(field, got string) {
	k.require(filepath.IsAbs(strings.TrimPrefix(got, "unix://")), field, "got %q, want unix:///path/to/socket", got)
}

func atLeast[T ~int32 | ~int64](k *checker, field string, got, least T) {
	k.require(got >= least, field, "got %v, want at least %v", got, least)
}

func within[T ~int32 | ~int64](k *checker, field string, got, least, most T) {
	k.require(got >= least && got <= most, field, "got %v, want %v to %v", got, least, most)
}
