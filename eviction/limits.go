package eviction

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	podresource "k8s.io/component-helpers/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/podspec"
	"keelson/internal/wake"
)

const (
	limitsInterval = 10 * time.Second
	recountTimeout = 30 * time.Second
	volumeLimit    = "emptydirfs.limit"
)

// enforceLimits evicts the pods that exceed an ephemeral-storage limit or an emptyDir's sizeLimit.
func (e *Evictor) enforceLimits(ctx context.Context) {
	var errLog errorLog
	for wake.Sleep(ctx, limitsInterval, nil) {
		pods := slices.DeleteFunc(e.evictable(nil), func(pod *v1.Pod) bool { return !hasStorageLimit(pod) })
		if len(pods) > 0 {
			errLog.log(ctx, "Pods' storage cannot be compared with its limits", e.checkLimits(ctx, pods))
		}
	}
}

func (e *Evictor) checkLimits(ctx context.Context, pods []*v1.Pod) error {
	measuring, cancel := context.WithTimeout(ctx, diskTimeout)
	defer cancel()
	nodefs, imagefs, _, err := e.node.Stats.Filesystems(measuring)
	if err != nil {
		return err
	}
	// If one pod cannot be measured, the others are still checked.
	statsErr := e.node.Stats.RefreshDisk(measuring, pods)
	stats, err := e.podStats(ctx, NodeFS, observation{}, pods)
	index := byUID(stats)
	var checks errgroup.Group
	for _, pod := range pods {
		if limit, _ := overLimit(pod, index[pod.UID], nodefs == imagefs); limit != "" {
			checks.Go(func() error { return e.enforceLimit(ctx, pod, limit, nodefs == imagefs) })
		}
	}
	return errors.Join(statsErr, err, checks.Wait())
}

// enforceLimit removes the exited containers of a pod that seems to exceed a limit, since the pod cannot free
// their files itself. It evicts the pod if it exceeds a limit without them.
func (e *Evictor) enforceLimit(ctx context.Context, pod *v1.Pod, limit string, sharedImageFS bool) error {
	var removeErr error
	if limit != volumeLimit {
		removing, cancel := context.WithTimeout(ctx, limitsInterval)
		defer cancel()
		removeErr = e.node.Pods.RemoveExitedContainers(removing, pod.UID)
	}
	counting, cancel := context.WithTimeout(ctx, recountTimeout)
	defer cancel()
	stats, err := e.node.Stats.Recount(counting, pod, func(stats statsapi.PodStats) bool {
		limit, _ := overLimit(pod, stats, sharedImageFS)
		return limit != ""
	})
	if limit, message := overLimit(pod, stats, sharedImageFS); err == nil && limit != "" {
		e.evict(ctx, pod, limit, Request{Message: message, Grace: minGracePeriod})
	}
	return errors.Join(removeErr, err)
}

// hasSizeLimit leaves out volumes in memory, which the kernel holds to their size.
func hasSizeLimit(volume v1.Volume) bool {
	dir := volume.EmptyDir
	return dir != nil && onNodeDisk(volume) && dir.SizeLimit != nil && dir.SizeLimit.Sign() > 0
}

// hasStorageLimit runs for every pod at each interval, so it avoids summing the pod's limits.
func hasStorageLimit(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if _, set := c.Resources.Limits[v1.ResourceEphemeralStorage]; set {
			return true
		}
	}
	return slices.ContainsFunc(pod.Spec.Volumes, hasSizeLimit)
}

// overLimit returns the first limit that a pod exceeds, as the metric names it, or "".
// A container's writable layer counts toward its own limit only if imagefs is nodefs.
func overLimit(pod *v1.Pod, stats statsapi.PodStats, sharedImageFS bool) (limit, message string) {
	const storage = v1.ResourceEphemeralStorage
	usage := func(used int64) string { return fmt.Sprintf("It used %s.", NodeFS.Format(used)) }
	for _, volume := range pod.Spec.Volumes {
		if used := fsUsage(storage, volumeStats(stats, volume.Name)); hasSizeLimit(volume) && used > volume.EmptyDir.SizeLimit.Value() {
			return volumeLimit, fmt.Sprintf("Usage of EmptyDir volume %q exceeds the limit %q. %s", volume.Name, volume.EmptyDir.SizeLimit, usage(used))
		}
	}
	used := fsUsage(storage, stats.EphemeralStorage)
	if allowed, set := podresource.PodLimits(pod, podresource.PodResourcesOptions{})[storage]; set && used > allowed.Value() {
		return "ephemeralpodfs.limit", fmt.Sprintf("Pod ephemeral local storage usage exceeds the total limit of containers %s. %s", &allowed, usage(used))
	}
	for _, c := range stats.Containers {
		container, role := podspec.Container(pod, c.Name)
		if container == nil || role == podspec.Init {
			continue
		}
		used := containerUsage(storage, observation{layers: sharedImageFS, podFiles: true}, c)
		if allowed := container.Resources.Limits.StorageEphemeral(); !allowed.IsZero() && used > allowed.Value() {
			return "ephemeralcontainerfs.limit", fmt.Sprintf("Container %s exceeded its local ephemeral storage limit %q. %s", c.Name, allowed, usage(used))
		}
	}
	return "", ""
}
