package agent

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod"
	"keelson/cri/images"
	"keelson/eviction"
	"keelson/internal/kube"
)

type pressureParts struct {
	evictor *eviction.Evictor
}

// wirePressure builds image collection and eviction.
func (a *Agent) wirePressure() error {
	cfg := a.cfg
	collector, err := images.NewCollector(a.images, images.Collection{
		HighPercent: int64(*cfg.ImageGCHighThresholdPercent), LowPercent: int64(*cfg.ImageGCLowThresholdPercent),
		MinAge: cfg.ImageMinimumGCAge.Duration, MaxAge: cfg.ImageMaximumGCAge.Duration,
		Runtime: a.runtime, Disk: a.imageDisk, Active: a.pods.pool.Active, Changed: a.node.ImagesChanged, Warn: a.warnOfPressure,
	}, a.metrics)
	if err != nil {
		return err
	}
	a.evictor, err = eviction.New(eviction.Settings{
		Hard: cfg.EvictionHard, Soft: cfg.EvictionSoft, SoftGracePeriod: cfg.EvictionSoftGracePeriod, MinimumReclaim: cfg.EvictionMinimumReclaim,
		MaxPodGracePeriod: time.Duration(cfg.EvictionMaxPodGracePeriod) * time.Second, TransitionPeriod: cfg.EvictionPressureTransitionPeriod.Duration,
		EnforcePods: slices.Contains(cfg.EnforceNodeAllocatable, "pods"), StorageLimits: *cfg.LocalStorageCapacityIsolation,
	}, eviction.Node{
		Stats: a.stats, Pods: a.pods.pool, PodCgroup: a.podCgroup, Evict: a.evictPod, RemoveImages: collector.RemoveUnused,
		PingRuntime: a.pingRuntime, Stored: a.storedNode, SetPressure: a.setPressure, Warn: a.warnOfPressure,
	}, a.metrics)
	if err != nil {
		return err
	}
	a.parts = append(a.parts, collector.Run, a.evictor.Run)
	return nil
}

func (a *Agent) imageDisk(ctx context.Context) (available, capacity int64, err error) {
	_, fs, _, err := a.stats.Filesystems(ctx)
	if err != nil || fs == nil || fs.AvailableBytes == nil || fs.CapacityBytes == nil {
		return 0, 0, err
	}
	return int64(*fs.AvailableBytes), int64(*fs.CapacityBytes), nil
}

func (a *Agent) podCgroup(ctx context.Context, p *v1.Pod) string {
	tree, err := a.cgroups(ctx)
	if err != nil {
		return ""
	}
	return tree.Parent(p)
}

func (a *Agent) evictPod(ctx context.Context, uid types.UID, order eviction.Order) error {
	e := pod.Eviction{Reason: eviction.Reason, Message: order.Message, Grace: order.Grace, Annotations: order.Annotations}
	if order.Disruption {
		e.Disruption = order.Message
	}
	if tree, err := a.cgroups(ctx); err == nil && order.Grace == 0 {
		e.Kill = tree.Kill
	}
	return a.pods.pool.Evict(ctx, uid, e)
}

func (a *Agent) pingRuntime(ctx context.Context) error {
	_, err := a.runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{})
	return err
}

func (a *Agent) storedNode(ctx context.Context) *v1.Node {
	if !closed(ctx, a.node.Synced()) {
		return nil
	}
	return a.node.Current()
}

// setPressure leaves a condition that has not been measured yet as the Node has it.
func (a *Agent) setPressure(known map[v1.NodeConditionType]bool) {
	for _, c := range a.node.Current().Status.Conditions {
		isPressure := c.Type == v1.NodeMemoryPressure || c.Type == v1.NodeDiskPressure || c.Type == v1.NodePIDPressure
		if _, measured := known[c.Type]; isPressure && !measured {
			known[c.Type] = c.Status == v1.ConditionTrue
		}
	}
	a.node.SetPressure(known)
}

func (a *Agent) warnOfPressure(reason, message string) {
	a.events.Event(kube.NodeReference(a.cfg.NodeName), v1.EventTypeWarning, reason, message)
}
