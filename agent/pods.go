package agent

import (
	"context"
	"log/slog"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/ptr"

	"keelson/agent/admission"
	"keelson/agent/cgroup"
	"keelson/agent/pod"
	"keelson/agent/resources/sizes"
	"keelson/agent/tracing"
	"keelson/cri/images"
	"keelson/cri/logs"
	"keelson/cri/spec"
	"keelson/cri/userns"
	"keelson/internal/wake"
	"keelson/network/pod/dns"
	"keelson/probes"
)

const (
	logLinksDir     = "/var/log/containers"
	maxRestartDelay = 5 * time.Minute
)

func (b *builder) podSettings() (pod.Settings, error) {
	checkpoints, err := b.sizeCheckpoints()
	if err != nil {
		return pod.Settings{}, err
	}
	cfg, host := b.cfg, spec.ReadHost()
	settings := pod.Settings{
		Gates: cfg.Gates, Standalone: b.client == nil,
		Spec: spec.Node{
			RootDir: cfg.RootDir, PodLogsDir: cfg.PodLogsDir, Host: host, CgroupV2: cgroup.IsV2(),
			CPUCFSQuota: *cfg.CPUCFSQuota, CPUCFSQuotaPeriod: cfg.CPUCFSQuotaPeriod.Duration,
			SeccompDefault:       ptr.Deref(cfg.SeccompDefault, false),
			SingleProcessOOMKill: ptr.Deref(cfg.SingleProcessOOMKill, false),
			StaticCPUs:           cfg.CPUManagerPolicy == "static", StaticMemory: cfg.MemoryManagerPolicy == "Static",
			LimitedSwap: cfg.MemorySwap.SwapBehavior == "LimitedSwap", MemoryQoS: b.memoryQoS(), Sysctls: cfg.DefaultPodSysctls,
		},
		DNS:         dns.Settings{ClusterDNS: cfg.ClusterDNS, ClusterDomain: cfg.ClusterDomain, ResolvConf: *cfg.ResolverConfig},
		Admission:   admission.Policy{AllowedUnsafeSysctls: cfg.AllowedUnsafeSysctls, AppArmor: host.AppArmor},
		LogLinksDir: logLinksDir, CallTimeout: cfg.RuntimeRequestTimeout.Duration, MaxRestartBackOff: maxRestartDelay, Checkpoints: checkpoints,
		EndpointTimeout: cfg.EndpointRemovalTimeout.Duration,
	}
	if limit := cfg.CrashLoopBackOff.MaxContainerRestartPeriod; limit != nil {
		settings.MaxRestartBackOff = limit.Duration
	}
	if swap := b.node.Current().Status.NodeInfo.Swap; swap != nil && swap.Capacity != nil {
		settings.Spec.Swap = *swap.Capacity
	}
	if s := settings.Spec; s.LimitedSwap && (!s.CgroupV2 || !s.Host.SwapControl) {
		slog.Warn("LimitedSwap needs cgroup v2 with swap accounting, so containers run as with NoSwap")
	}
	warnOfIdleMemoryQoS(settings.Spec)
	return settings, settings.Admission.Validate()
}

func (b *builder) imagePuller() (*images.Puller, error) {
	cfg := b.cfg
	return images.New(b.runtime, b.objects, b.events, images.Options{
		Serialize:   ptr.Deref(cfg.SerializeImagePulls, false),
		MaxParallel: int(ptr.Deref(cfg.MaxParallelImagePulls, 0)),
		QPS:         float32(*cfg.RegistryPullQPS), Burst: int(cfg.RegistryBurst),
		RootDir: cfg.RootDir, Accounts: b.objects, Gates: cfg.Gates, Metrics: b.metrics,
		Verification:   images.Verification{Policy: cfg.ImagePullCredentialsVerificationPolicy, Allowlist: cfg.PreloadedImagesVerificationAllowlist},
		ProviderConfig: cfg.ImageCredentialProviderConfig, ProviderBinDir: cfg.ImageCredentialProviderBinDir,
	})
}

func (b *builder) userNamespaces() (*userns.Ranges, error) {
	settings := ptr.Deref(b.cfg.UserNamespaces, kubeletv1beta1.UserNamespaces{})
	return userns.New(b.cfg.RootDir, int(b.cfg.MaxPods), ptr.Deref(settings.IDsPerPod, 0))
}

func (b *builder) logRotator() (*logs.Rotator, error) {
	size, err := resource.ParseQuantity(b.cfg.ContainerLogMaxSize)
	if err != nil {
		return nil, err
	}
	rotator := logs.NewRotator(b.runtime, size.Value(), int(*b.cfg.ContainerLogMaxFiles), b.cfg.ContainerLogMonitorInterval.Duration)
	b.run(rotator.Run, func(ctx context.Context) error { return rotator.KeepLinks(ctx, logLinksDir) })
	return rotator, nil
}

func (b *builder) prober() *probes.Scheduler {
	var runtime probes.Runtime = b.runtime
	if b.cfg.Gates.TurnedOff("ExecProbeTimeout") {
		runtime = probes.IgnoringTimeouts{Runtime: runtime}
	}
	scheduler := probes.New(runtime, b.events)
	b.run(scheduler.Run)
	return scheduler
}

// tracer returns nil unless tracing is configured.
func (b *builder) tracer() (pod.Tracer, error) {
	settings := b.cfg.Tracing
	if settings == nil {
		return nil, nil
	}
	exporter, err := tracing.New(ptr.Deref(settings.Endpoint, ""), ptr.Deref(settings.SamplingRatePerMillion, 0), b.cfg.NodeName)
	if err != nil {
		return nil, err
	}
	b.run(exporter.Run)
	return exporter, nil
}

// sizeCheckpoints keeps the checkpoints of containers' resources, which a stock kubelet needs to take the node back.
func (b *builder) sizeCheckpoints() (*sizes.Checkpoints, error) {
	checkpoints, err := sizes.Open(b.cfg.RootDir)
	if err != nil {
		return nil, err
	}
	b.run(checkpoints.Run, func(ctx context.Context) error {
		// A pod may have gone while no agent ran, which shows only once every source has synced.
		if wake.Await(ctx, b.pool.Synced()) {
			gone := checkpoints.Pods()
			for _, pod := range b.pool.Pods() {
				gone.Delete(pod.UID)
			}
			for uid := range gone {
				checkpoints.Forget(uid)
			}
		}
		return nil
	})
	return checkpoints, nil
}
