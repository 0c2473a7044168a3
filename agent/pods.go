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

func (a *Agent) podSettings() pod.Settings {
	cfg, host := a.cfg, spec.ReadHost()
	settings := pod.Settings{
		Spec: spec.Node{
			RootDir: cfg.RootDir, PodLogsDir: cfg.PodLogsDir, Host: host, CgroupV2: cgroup.IsV2(),
			CPUCFSQuota: *cfg.CPUCFSQuota, CPUCFSQuotaPeriod: cfg.CPUCFSQuotaPeriod.Duration,
			SeccompDefault:       ptr.Deref(cfg.SeccompDefault, false),
			SingleProcessOOMKill: ptr.Deref(cfg.SingleProcessOOMKill, false),
			StaticCPUs:           cfg.CPUManagerPolicy == "static", StaticMemory: cfg.MemoryManagerPolicy == "Static",
			LimitedSwap: cfg.MemorySwap.SwapBehavior == "LimitedSwap",
		},
		DNS:         dns.Settings{ClusterDNS: cfg.ClusterDNS, ClusterDomain: cfg.ClusterDomain, ResolvConf: *cfg.ResolverConfig},
		Admission:   admission.Policy{AllowedUnsafeSysctls: cfg.AllowedUnsafeSysctls, AppArmor: host.AppArmor},
		LogLinksDir: logLinksDir, CallTimeout: cfg.RuntimeRequestTimeout.Duration, MaxRestartBackOff: maxRestartDelay, Checkpoints: a.sizeCheckpoints(),
	}
	if limit := cfg.CrashLoopBackOff.MaxContainerRestartPeriod; limit != nil {
		settings.MaxRestartBackOff = limit.Duration
	}
	if swap := a.node.Current().Status.NodeInfo.Swap; swap != nil && swap.Capacity != nil {
		settings.Spec.Swap = *swap.Capacity
	}
	if s := settings.Spec; s.LimitedSwap && (!s.CgroupV2 || !s.Host.SwapControl) {
		slog.Warn("LimitedSwap needs cgroup v2 with swap accounting, so containers run as with NoSwap")
	}
	a.check(settings.Admission.Validate())
	return settings
}

func (a *Agent) imagePuller() *images.Puller {
	cfg := a.cfg
	puller, err := images.New(a.runtime, a.objects, a.events, images.Options{
		Serialize:   ptr.Deref(cfg.SerializeImagePulls, false),
		MaxParallel: int(ptr.Deref(cfg.MaxParallelImagePulls, 0)),
		QPS:         float32(*cfg.RegistryPullQPS), Burst: int(cfg.RegistryBurst),
		RootDir: cfg.RootDir, Accounts: a.objects,
		Verification:   images.Verification{Policy: cfg.ImagePullCredentialsVerificationPolicy, Allowlist: cfg.PreloadedImagesVerificationAllowlist},
		ProviderConfig: cfg.ImageCredentialProviderConfig, ProviderBinDir: cfg.ImageCredentialProviderBinDir,
	})
	a.check(err)
	return puller
}

func (a *Agent) userNamespaces() *userns.Ranges {
	settings := ptr.Deref(a.cfg.UserNamespaces, kubeletv1beta1.UserNamespaces{})
	ranges, err := userns.New(a.cfg.RootDir, int(a.cfg.MaxPods), ptr.Deref(settings.IDsPerPod, 0))
	a.check(err)
	return ranges
}

func (a *Agent) logRotator() *logs.Rotator {
	size, err := resource.ParseQuantity(a.cfg.ContainerLogMaxSize)
	a.check(err)
	rotator := logs.NewRotator(a.runtime, size.Value(), int(*a.cfg.ContainerLogMaxFiles), a.cfg.ContainerLogMonitorInterval.Duration)
	a.run(rotator.Run, func(ctx context.Context) error { return rotator.KeepLinks(ctx, logLinksDir) })
	return rotator
}

func (a *Agent) prober() *probes.Scheduler {
	var runtime probes.Runtime = a.runtime
	if a.cfg.IgnoreExecProbeTimeouts {
		runtime = probes.IgnoringTimeouts{Runtime: runtime}
	}
	scheduler := probes.New(runtime, a.events)
	a.run(scheduler.Run)
	return scheduler
}

// tracer returns nil unless tracing is configured.
func (a *Agent) tracer() pod.Tracer {
	settings := a.cfg.Tracing
	if settings == nil {
		return nil
	}
	exporter, err := tracing.New(ptr.Deref(settings.Endpoint, ""), ptr.Deref(settings.SamplingRatePerMillion, 0), a.cfg.NodeName)
	a.check(err)
	a.run(exporter.Run)
	return exporter
}

// sizeCheckpoints keeps the checkpoints of containers' resources, which a stock kubelet needs to take the node back.
func (a *Agent) sizeCheckpoints() *sizes.Checkpoints {
	checkpoints, err := sizes.Open(a.cfg.RootDir)
	a.check(err)
	a.run(checkpoints.Run, func(ctx context.Context) error {
		// A pod may have gone while no agent ran, which shows only once every source has synced.
		if wake.Await(ctx, a.pool.Synced()) {
			gone := checkpoints.Pods()
			for _, pod := range a.pool.Pods() {
				gone.Delete(pod.UID)
			}
			for uid := range gone {
				checkpoints.Forget(uid)
			}
		}
		return nil
	})
	return checkpoints
}
