package agent

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/fields"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/admission"
	"keelson/agent/cgroup"
	"keelson/agent/pod"
	"keelson/agent/staticpod"
	"keelson/cri"
	"keelson/cri/images"
	"keelson/cri/logs"
	"keelson/cri/progress"
	"keelson/cri/spec"
	"keelson/cri/userns"
	"keelson/internal/kube"
	"keelson/network/pod/dns"
	"keelson/probes"
)

const (
	logLinksDir     = "/var/log/containers"
	maxRestartDelay = 5 * time.Minute
)

// pods is the pool and what it works with.
type pods struct {
	machine   *pod.Machine
	manifests *manifests
	pool      *pod.Pool
	// watcher is nil until the runtime has answered.
	watcher atomic.Pointer[cri.Watcher]
}

// healthy fails when news from the runtime has stopped reaching the pods, for
// longer than two calls that time out would explain.
func (p *pods) healthy() error {
	if watcher := p.watcher.Load(); watcher != nil && watcher.Idle() > 2*p.machine.CallTimeout+time.Minute {
		return fmt.Errorf("pods were last compared with the runtime %s ago", watcher.Idle().Round(time.Second))
	}
	return nil
}

// newPods builds all that pods need, except what depends on the runtime's answers.
func (a *Agent) newPods(timeout time.Duration) (*pods, error) {
	cfg := a.cfg
	settings := a.podSettings(timeout)
	if err := settings.Admission.Validate(); err != nil {
		return nil, err
	}
	puller, err := images.New(a.runtime, a.objects, a.events, images.Options{
		Serialize:   *cmp.Or(cfg.SerializeImagePulls, new(false)),
		MaxParallel: int(*cmp.Or(cfg.MaxParallelImagePulls, new(int32))),
		QPS:         float32(*cfg.RegistryPullQPS), Burst: int(cfg.RegistryBurst),
		RootDir: cfg.RootDir, Accounts: a.objects,
		Verification:   images.Verification{Policy: cfg.ImagePullCredentialsVerificationPolicy, Allowlist: cfg.PreloadedImagesVerificationAllowlist},
		ProviderConfig: cfg.ImageCredentialProviderConfig, ProviderBinDir: cfg.ImageCredentialProviderBinDir,
	})
	if err != nil {
		return nil, err
	}
	var idsPerPod int64
	if cfg.UserNamespaces != nil && cfg.UserNamespaces.IDsPerPod != nil {
		idsPerPod = *cfg.UserNamespaces.IDsPerPod
	}
	ranges, err := userns.New(cfg.RootDir, int(cfg.MaxPods), idsPerPod)
	if err != nil {
		return nil, err
	}
	logSize, err := resource.ParseQuantity(cfg.ContainerLogMaxSize)
	if err != nil {
		return nil, err
	}

	a.images = puller
	rotator := logs.NewRotator(a.runtime, logSize.Value(), int(*cfg.ContainerLogMaxFiles), cfg.ContainerLogMonitorInterval.Duration)
	scheduler, cluster := probes.New(a.probeRuntime(), a.events), newCluster(a.client, a.objects)
	p := &pods{
		manifests: &manifests{mirrors: staticpod.NewMirrors(a.client, a.node.Current)},
		machine: &pod.Machine{
			Settings: settings, Runtime: a.runtime, Node: a.node, Cluster: cluster, Objects: a.objects,
			Images: puller, UserNamespaces: ranges, Probes: scheduler, Logs: rotator, Events: a.events, Metrics: pod.NewMetrics(a.metrics),
		},
	}
	p.pool = pod.NewPool(p.machine, p.manifests)
	p.manifests.Static = staticpod.NewStatic(staticpod.StaticOptions{
		NodeName: cfg.NodeName, RootDir: cfg.RootDir, Admit: p.manifests.mirrors.Admit,
		Path: cfg.StaticPodPath, FileInterval: cfg.FileCheckFrequency.Duration,
		URL: cfg.StaticPodURL, Header: http.Header(cfg.StaticPodURLHeader), URLInterval: cfg.HTTPCheckFrequency.Duration,
		Running: func(ctx context.Context) ([]*rt.PodSandbox, error) {
			reply, err := a.runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{})
			return reply.GetItems(), err
		},
	}, p.pool.SetStatic)
	keepLinks := func(ctx context.Context) error { return rotator.KeepLinks(ctx, logLinksDir) }
	a.parts = append(a.parts, rotator.Run, keepLinks, scheduler.Run, cluster.Run, p.manifests.mirrors.Run, a.followAPI)
	return p, nil
}

func (a *Agent) podSettings(timeout time.Duration) pod.Settings {
	cfg := a.cfg
	settings := pod.Settings{
		Spec: spec.Node{
			RootDir: cfg.RootDir, PodLogsDir: cfg.PodLogsDir, Host: spec.ReadHost(), CgroupV2: cgroup.IsV2(),
			CPUCFSQuota: *cfg.CPUCFSQuota, CPUCFSQuotaPeriod: cfg.CPUCFSQuotaPeriod.Duration,
			SeccompDefault:       *cmp.Or(cfg.SeccompDefault, new(false)),
			SingleProcessOOMKill: *cmp.Or(cfg.SingleProcessOOMKill, new(false)),
		},
		DNS:         dns.Settings{ClusterDNS: cfg.ClusterDNS, ClusterDomain: cfg.ClusterDomain, ResolvConf: *cfg.ResolverConfig},
		Admission:   admission.Policy{AllowedUnsafeSysctls: cfg.AllowedUnsafeSysctls, AppArmor: admission.HostAppArmor()},
		LogLinksDir: logLinksDir, CallTimeout: timeout, MaxRestartDelay: maxRestartDelay,
	}
	if limit := cfg.CrashLoopBackOff.MaxContainerRestartPeriod; limit != nil {
		settings.MaxRestartDelay = limit.Duration
	}
	return settings
}

// runPods waits for the runtime, completes the machine from its answers, and runs the pool.
func (a *Agent) runPods(ctx context.Context) error {
	version, err := a.runtime.Await(ctx)
	if err != nil {
		return err
	}
	tree, err := a.setUpCgroups(ctx)
	if err != nil {
		return err
	}
	a.tree = tree
	close(a.treeReady)
	if !closed(ctx, a.node.RuntimeSeen()) {
		return nil
	}
	machine, pool := a.pods.machine, a.pods.pool
	machine.RuntimeName, machine.Cgroups = version.GetRuntimeName(), tree
	if version.GetRuntimeName() == "containerd" {
		machine.PullMeter = progress.New(a.runtime.ImageConnection())
	}
	machine.Admission.SupplementalGroupsPolicy = a.node.RuntimeFeatures().GetSupplementalGroupsPolicy()
	slog.Info("Using the container runtime", "name", version.GetRuntimeName(), "version", version.GetRuntimeVersion())
	watcher := cri.NewWatcher(a.runtime, version, pool)
	a.pods.watcher.Store(watcher)
	return runAll(ctx, pool.Run, watcher.Run, a.pods.manifests.Run)
}

// cgroups waits until the runtime has named its cgroup driver and the tree is set up.
func (a *Agent) cgroups(ctx context.Context) (*cgroup.Tree, error) {
	if !closed(ctx, a.treeReady) {
		return nil, ctx.Err()
	}
	return a.tree, nil
}

// followAPI feeds the pool the pods that are bound to this node.
func (a *Agent) followAPI(ctx context.Context) error {
	pool := a.pods.pool
	if a.client == nil {
		pool.APISynced()
		return nil
	}
	shelf := a.client.OfflineStore("pods")
	mirror := kube.NewCache(a.client.Pods(""), kube.CacheOptions[*v1.Pod]{
		FieldSelector: fields.OneTermEqualSelector("spec.nodeName", a.cfg.NodeName).String(),
		OnChange:      a.noticeKubeProxy(pool.APIChanged),
		OfflineStore:  shelf,
	})
	return runAll(ctx, mirror.Run, func(ctx context.Context) error {
		// Admission needs the Node's labels and taints.
		if !closed(ctx, mirror.Synced()) || !closed(ctx, a.node.Synced()) {
			return nil
		}
		if shelf != nil && shelf.Offline() {
			pool.APIRecalled()
		}
		if closed(ctx, mirror.Listed()) {
			pool.APISynced()
		}
		return nil
	})
}

// closed waits for a channel to close, and reports false if ctx ends first.
func closed(ctx context.Context, done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-ctx.Done():
		return false
	}
}
