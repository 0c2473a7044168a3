package config

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/component-helpers/node/util/sysctl"
	kubeletapis "k8s.io/kubelet/pkg/apis"
	"k8s.io/utils/ptr"

	"keelson/cri/images"
)

// A validator collects all errors, so that one start shows them all.
type validator struct {
	locate func(field string) string
	errs   []error
}

func (l *loader) validate(c *Config) error {
	v := &validator{locate: l.locate}
	v.identity(c)
	v.serving(c)
	v.pods(c)
	v.sysctls(c)
	v.resources(c)
	v.policies(c)
	v.ratesAndIntervals(c)
	return errors.Join(v.errs...)
}

func (v *validator) identity(c *Config) {
	if c.ExitOnLockContention && c.LockFile == "" {
		v.errs = append(v.errs, errors.New("--exit-on-lock-contention needs --lock-file"))
	}
	v.syntax("the node's name (--hostname-override)", c.NodeName, validation.IsDNS1123Subdomain)
	// OpenShift marks each node with this label, and its API server lets a node choose its role.
	_, openShift := c.NodeLabels["node.openshift.io/os_id"]
	for _, key := range slices.Sorted(maps.Keys(c.NodeLabels)) {
		v.syntax("--node-labels", key, validation.IsQualifiedName)
		v.syntax("--node-labels", c.NodeLabels[key], validation.IsValidLabelValue)
		domain, _, qualified := strings.Cut(key, "/")
		reserved := qualified && (strings.HasSuffix("."+domain, ".kubernetes.io") || strings.HasSuffix("."+domain, ".k8s.io"))
		v.require(!reserved || kubeletapis.IsKubeletLabel(key) || openShift && domain == "node-role.kubernetes.io", "--node-labels",
			"a node may not give itself %q; use node.kubernetes.io/ or a domain of your own", key)
	}
	for _, taint := range c.RegisterWithTaints {
		v.syntax("registerWithTaints", taint.Key, validation.IsQualifiedName)
		v.syntax("registerWithTaints", taint.Value, validation.IsValidLabelValue)
		v.oneOf("registerWithTaints", string(taint.Effect), "NoSchedule", "PreferNoSchedule", "NoExecute")
	}
	v.require(c.PodNetwork == "" || c.PodNetwork == BridgeNetwork, "--pod-network", "got %q, want %s or nothing", c.PodNetwork, BridgeNetwork)
	v.require(c.PodNetwork == "" || c.Kubeconfig != "" || c.PodCIDR != "", "--pod-network", "without --kubeconfig, it needs podCIDR")
	v.require(!c.EnforcesNetworkPolicy() || c.Kubeconfig != "", "--network-policy", "it needs --kubeconfig, to read policies")
	ips := c.NodeIPs
	v.require(len(ips) < 2 || len(ips) == 2 && ips[0].Is4() != ips[1].Is4(), "--node-ip", "want one address, or one of each family")
	for _, ip := range ips {
		v.require(ip.IsGlobalUnicast() || ip.IsUnspecified() && len(ips) == 1, "--node-ip", "%s is not an address that other machines can reach", ip)
	}
}

func (v *validator) serving(c *Config) {
	v.address("address", c.Address)
	v.address("healthzBindAddress", c.HealthzBindAddress)
	within(v, "port", c.Port, 1, math.MaxUint16)
	within(v, "readOnlyPort", c.ReadOnlyPort, 0, math.MaxUint16)
	within(v, "healthzPort", *c.HealthzPort, 0, math.MaxUint16)
	v.oneOf("authorization.mode", string(c.Authorization.Mode), "Webhook", "AlwaysAllow")
	v.require(c.TLSCertFile == "" || c.TLSPrivateKeyFile != "", "tlsCertFile", "needs tlsPrivateKeyFile")
	v.require(c.TLSPrivateKeyFile == "" || c.TLSCertFile != "", "tlsPrivateKeyFile", "needs tlsCertFile")
	_, err := cliflag.TLSCurvePreferences(c.TLSCurvePreferences)
	v.require(err == nil, "tlsCurvePreferences", "%v", err)
	v.require(!ptr.Deref(c.EnableSystemLogQuery, false) || *c.EnableSystemLogHandler, "enableSystemLogQuery", "needs enableSystemLogHandler")
	if c.TLSMinVersion != "" {
		v.oneOf("tlsMinVersion", c.TLSMinVersion, "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13")
	}
	v.oneOf("logging.format", c.Logging.Format, "text", "json")
}

func (v *validator) pods(c *Config) {
	for _, server := range c.ClusterDNS {
		v.address("clusterDNS", server)
	}
	if c.PodCIDR != "" {
		for cidr := range strings.SplitSeq(c.PodCIDR, ",") {
			_, err := netip.ParsePrefix(cidr)
			v.require(err == nil, "podCIDR", "%q is not a CIDR", cidr)
		}
	}
	if c.StaticPodURL != "" {
		u, err := url.Parse(c.StaticPodURL)
		v.require(err == nil && (u.Scheme == "http" || u.Scheme == "https"), "staticPodURL", "want an http or https URL")
	}
	v.socket("containerRuntimeEndpoint", c.ContainerRuntimeEndpoint)
	if c.ImageServiceEndpoint != "" {
		v.socket("imageServiceEndpoint", c.ImageServiceEndpoint)
	}
	v.require(filepath.IsAbs(c.PodLogsDir), "podLogsDir", "%q is not an absolute path", c.PodLogsDir)
	_, err := parseAmount(c.ContainerLogMaxSize)
	v.require(err == nil, "containerLogMaxSize", "%v", err)
	atLeast(v, "containerLogMaxFiles", *c.ContainerLogMaxFiles, 2)
	v.oneOf("hairpinMode", c.HairpinMode, "promiscuous-bridge", "hairpin-veth", "none")
	v.oneOf("configMapAndSecretChangeDetectionStrategy", string(c.ConfigMapAndSecretChangeDetectionStrategy), "Watch", "Cache", "Get")
	if limit := c.MaxParallelImagePulls; limit != nil {
		atLeast(v, "maxParallelImagePulls", *limit, 1)
		v.require(*limit <= 1 || !*c.SerializeImagePulls, "maxParallelImagePulls", "cannot exceed 1 while serializeImagePulls is true")
	}
	policy := string(c.ImagePullCredentialsVerificationPolicy)
	if policy != "" {
		v.oneOf("imagePullCredentialsVerificationPolicy", policy, "NeverVerify", "NeverVerifyPreloadedImages", "NeverVerifyAllowlistedImages", "AlwaysVerify")
	}
	for _, pattern := range c.PreloadedImagesVerificationAllowlist {
		const field = "preloadedImagesVerificationAllowlist"
		v.require(policy == "NeverVerifyAllowlistedImages", field, "%q needs imagePullCredentialsVerificationPolicy NeverVerifyAllowlistedImages", pattern)
		v.require(images.IsAllowlistEntry(pattern), field, "got %q, want a repository with its registry and no tag, or a prefix that ends in /*", pattern)
	}
	within(v, "imageGCHighThresholdPercent", *c.ImageGCHighThresholdPercent, 0, 100)
	within(v, "imageGCLowThresholdPercent", *c.ImageGCLowThresholdPercent, 0, 100)
	if period := c.CrashLoopBackOff.MaxContainerRestartPeriod; period != nil {
		within(v, "crashLoopBackOff.maxContainerRestartPeriod", period.Duration, time.Second, 5*time.Minute)
	}
}

func (v *validator) sysctls(c *Config) {
	const field = "defaultPodSysctls"
	syntax, seen := regexp.MustCompile(`^[a-z0-9_-]+([./][a-z0-9_-]+)*$`), map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(c.DefaultPodSysctls)) {
		if !syntax.MatchString(name) {
			v.require(false, field, "%q is not the name of a sysctl", name)
			continue
		}
		namespace, dotted, _ := sysctl.GetNamespace(name)
		v.require(namespace != sysctl.UnknownNamespace, field, "%q is not known to be namespaced", name)
		v.require(seen[dotted] == "", field, "%q and %q are the same sysctl", seen[dotted], name)
		seen[dotted] = name
	}
}

func (v *validator) resources(c *Config) {
	_, err := c.Reserved()
	v.add(err)
	_, err = c.HardThresholds()
	v.add(err)
	_, err = parseThresholds("evictionSoft", c.EvictionSoft)
	v.add(err)
	atLeast(v, "maxPods", c.MaxPods, 0)
	atLeast(v, "podsPerCore", c.PodsPerCore, 0)
	atLeast(v, "maxOpenFiles", c.MaxOpenFiles, 0)
	within(v, "oomScoreAdj", *c.OOMScoreAdj, -1000, 1000)
	within(v, "cpuCFSQuotaPeriod", c.CPUCFSQuotaPeriod.Duration, time.Millisecond, time.Second)
	v.oneOf("cgroupDriver", c.CgroupDriver, "cgroupfs", "systemd")
	v.oneOf("cpuManagerPolicy", c.CPUManagerPolicy, "none", "static")
	v.oneOf("memoryManagerPolicy", c.MemoryManagerPolicy, "None", "Static")
	v.oneOf("topologyManagerPolicy", c.TopologyManagerPolicy, "none", "best-effort", "restricted", "single-numa-node")
	v.oneOf("topologyManagerScope", c.TopologyManagerScope, "container", "pod")
	if behavior := c.MemorySwap.SwapBehavior; behavior != "" {
		v.oneOf("memorySwap.swapBehavior", behavior, "NoSwap", "LimitedSwap")
	}
	const enforce = "enforceNodeAllocatable"
	for _, level := range c.EnforceNodeAllocatable {
		v.oneOf(enforce, level, "pods", "none", "kube-reserved", "system-reserved", "kube-reserved-compressible", "system-reserved-compressible")
		v.require(level != "none" || len(c.EnforceNodeAllocatable) == 1, enforce, `"none" must stand alone`)
		v.require(level == "none" || *c.CgroupsPerQOS, "cgroupsPerQOS", "must be true while %s has %q", enforce, level)
	}
}

func (v *validator) ratesAndIntervals(c *Config) {
	v.oneOf("contentType", c.ContentType, "application/vnd.kubernetes.protobuf", "application/json")
	atLeast(v, "kubeAPIQPS", *c.KubeAPIQPS, 0)
	atLeast(v, "kubeAPIBurst", c.KubeAPIBurst, 0)
	atLeast(v, "eventRecordQPS", *c.EventRecordQPS, 0)
	atLeast(v, "eventBurst", c.EventBurst, 0)
	atLeast(v, "registryPullQPS", *c.RegistryPullQPS, 0)
	atLeast(v, "registryBurst", c.RegistryBurst, 0)
	atLeast(v, "nodeStatusMaxImages", *c.NodeStatusMaxImages, -1)
	atLeast(v, "nodeLeaseDurationSeconds", c.NodeLeaseDurationSeconds, 1)
	atLeast(v, "nodeStatusUpdateFrequency", c.NodeStatusUpdateFrequency.Duration, time.Millisecond)
	atLeast(v, "nodeStatusReportFrequency", c.NodeStatusReportFrequency.Duration, time.Millisecond)
	atLeast(v, "syncFrequency", c.SyncFrequency.Duration, time.Millisecond)
	atLeast(v, "fileCheckFrequency", c.FileCheckFrequency.Duration, time.Millisecond)
	atLeast(v, "httpCheckFrequency", c.HTTPCheckFrequency.Duration, time.Millisecond)
	atLeast(v, "--endpoint-removal-timeout", c.EndpointRemovalTimeout.Duration, 0)
	atLeast(v, "runtimeRequestTimeout", c.RuntimeRequestTimeout.Duration, time.Millisecond)
	atLeast(v, "containerLogMonitorInterval", c.ContainerLogMonitorInterval.Duration, 3*time.Second)
	atLeast(v, "streamingConnectionIdleTimeout", c.StreamingConnectionIdleTimeout.Duration, 0)
	atLeast(v, "evictionPressureTransitionPeriod", c.EvictionPressureTransitionPeriod.Duration, 0)
}

func (v *validator) add(err error) {
	if fieldErr, ok := errors.AsType[*fieldError](err); ok {
		err = &fieldError{v.locate(fieldErr.field), fieldErr.cause}
	}
	v.errs = append(v.errs, err)
}

func (v *validator) require(ok bool, field, format string, args ...any) {
	if !ok {
		v.add(&fieldError{field, fmt.Errorf(format, args...)})
	}
}

func (v *validator) oneOf(field, got string, want ...string) {
	v.require(slices.Contains(want, got), field, "got %q, want one of %s", got, strings.Join(want, ", "))
}

func (v *validator) syntax(field, got string, check func(string) []string) {
	errs := check(got)
	v.require(len(errs) == 0, field, "%q: %s", got, strings.Join(errs, "; "))
}

func (v *validator) address(field, got string) {
	_, err := netip.ParseAddr(got)
	v.require(err == nil, field, "%q is not an IP address", got)
}

func (v *validator) socket(field, got string) {
	v.require(filepath.IsAbs(strings.TrimPrefix(got, "unix://")), field, "got %q, want unix:///path/to/socket", got)
}

func atLeast[T ~int32 | ~int64](v *validator, field string, got, least T) {
	v.require(got >= least, field, "got %v, want at least %v", got, least)
}

func within[T ~int32 | ~int64](v *validator, field string, got, least, most T) {
	v.require(got >= least && got <= most, field, "got %v, want %v to %v", got, least, most)
}
