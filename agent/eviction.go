package agent

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod"
	"keelson/agent/stats"
	"keelson/cri/images"
	"keelson/eviction"
	"keelson/internal/wake"
)

// evictor builds eviction, and the image collection that it calls on.
func (b *builder) evictor(puller *images.Puller, usage *stats.Stats) (*eviction.Evictor, error) {
	imageDisk := func(ctx context.Context) (available, capacity int64, err error) {
		_, fs, _, err := usage.Filesystems(ctx)
		if err != nil || fs == nil || fs.AvailableBytes == nil || fs.CapacityBytes == nil {
			return 0, 0, err
		}
		return int64(*fs.AvailableBytes), int64(*fs.CapacityBytes), nil
	}
	storedNode := func(ctx context.Context) *v1.Node {
		if !wake.Await(ctx, b.node.Synced()) {
			return nil
		}
		return b.node.Current()
	}
	warn := func(reason, message string) { b.node.Event(v1.EventTypeWarning, reason, message) }
	cfg := b.cfg
	collector, err := images.NewCollector(puller, images.GCOptions{
		HighPercent: int64(*cfg.ImageGCHighThresholdPercent), LowPercent: int64(*cfg.ImageGCLowThresholdPercent),
		MinAge: cfg.ImageMinimumGCAge.Duration, MaxAge: cfg.ImageMaximumGCAge.Duration,
		Runtime: b.runtime, Disk: imageDisk, Active: b.pool.Active, Changed: b.node.ImagesChanged, Warn: warn,
	}, b.metrics)
	if err != nil {
		return nil, err
	}
	evictor, err := eviction.New(eviction.Settings{
		Hard: cfg.EvictionHard, Soft: cfg.EvictionSoft, SoftGracePeriod: cfg.EvictionSoftGracePeriod, MinimumReclaim: cfg.EvictionMinimumReclaim,
		MaxPodGracePeriod: time.Duration(cfg.EvictionMaxPodGracePeriod) * time.Second, TransitionPeriod: cfg.EvictionPressureTransitionPeriod.Duration,
		EnforcePods: slices.Contains(cfg.EnforceNodeAllocatable, "pods"), StorageLimits: *cfg.LocalStorageCapacityIsolation,
	}, eviction.Node{
		Stats: usage, Pods: b.pool, PodCgroup: b.podCgroup, Evict: b.evictPod, RemoveImages: collector.RemoveUnused,
		PingRuntime: b.pingRuntime, WaitForNode: storedNode, SetPressure: b.node.SetPressure, Warn: warn,
	}, b.metrics)
	if err != nil {
		return nil, err
	}
	b.run(collector.Run, evictor.Run)
	return evictor, nil
}

func (b *builder) podCgroup(ctx context.Context, p *v1.Pod) string {
	tree, err := b.cgroups.await(ctx)
	if err != nil {
		return ""
	}
	return tree.Parent(p)
}

func (b *builder) evictPod(ctx context.Context, uid types.UID, request eviction.Request) error {
	e := pod.Eviction{Reason: eviction.Reason, Message: request.Message, Grace: request.Grace, Annotations: request.Annotations}
	if request.Disruption {
		e.Disruption = request.Message
	}
	if tree, err := b.cgroups.await(ctx); err == nil && request.Grace == 0 {
		e.Kill = tree.Kill
	}
	return b.pool.Evict(ctx, uid, e)
}

func (b *builder) pingRuntime(ctx context.Context) error {
	_, err := b.runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{})
	return err
}
