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

// enforceLimits evicts the pods that store more than they said they would.
func (e *Evictor) enforceLimits(ctx context.Context) {
	var fault faultLog
	for wake.Sleep(ctx, limitsInterval, nil) {
		pods := slices.DeleteFunc(e.unevicted(), func(pod *v1.Pod) bool { return !hasStorageLimit(pod) })
		if len(pods) > 0 {
			fault.note(ctx, "Pods' storage cannot be compared with its limits", e.checkLimits(ctx, pods))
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
	// A pod that cannot be measured must not shield the others.
	unmeasured := e.node.Stats.RefreshDisk(measuring, pods)
	stats, err := e.measure(ctx, NodeFS, reading{}, pods)
	index := byUID(stats)
	var checks errgroup.Group
	for _, pod := range pods {
		if limit, _ := overLimit(pod, index[pod.UID], nodefs == imagefs); limit != "" {
			checks.Go(func() error { return e.enforceLimit(ctx, pod, limit, nodefs == imagefs) })
		}
	}
	return errors.Join(unmeasured, err, checks.Wait())
}

// enforceLimit frees what only the node can free of a pod that seems to be over a limit, and evicts it if it is over without that.
func (e *Evictor) enforceLimit(ctx context.Context, pod *v1.Pod, limit string, oneDisk bool) error {
	var kept error
	if limit != volumeLimit {
		removing, cancel := context.WithTimeout(ctx, limitsInterval)
		defer cancel()
		kept = e.node.Pods.RemoveEnded(removing, pod.UID)
	}
	counting, cancel := context.WithTimeout(ctx, recountTimeout)
	defer cancel()
	stats, err := e.node.Stats.Recount(counting, pod, func(stats statsapi.PodStats) bool {
		limit, _ := overLimit(pod, stats, oneDisk)
		return limit != ""
	})
	if limit, message := overLimit(pod, stats, oneDisk); err == nil && limit != "" {
		e.evict(ctx, pod, limit, Order{Message: message, Grace: briefGrace})
	}
	return errors.Join(kept, err)
}

// hasSizeLimit leaves out volumes in memory, which the kernel holds to their size.
func hasSizeLimit(volume v1.Volume) bool {
	dir := volume.EmptyDir
	return dir != nil && onNodeDisk(volume) && dir.SizeLimit != nil && dir.SizeLimit.Sign() > 0
}

// hasStorageLimit is asked of every pod at each interval, so it adds nothing up.
func hasStorageLimit(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if _, set := c.Resources.Limits[v1.ResourceEphemeralStorage]; set {
			return true
		}
	}
	return slices.ContainsFunc(pod.Spec.Volumes, hasSizeLimit)
}

// overLimit returns the first limit that a pod exceeds, as the metric names it, or "".
// A container's writable layer counts toward its own limit only on a node with one disk.
func overLimit(pod *v1.Pod, stats statsapi.PodStats, oneDisk bool) (limit, message string) {
	const storage = v1.ResourceEphemeralStorage
	usage := func(used int64) string { return fmt.Sprintf("It used %s.", NodeFS.Format(used)) }
	for _, volume := range pod.Spec.Volumes {
		if used := fileUse(storage, volumeStats(stats, volume.Name)); hasSizeLimit(volume) && used > volume.EmptyDir.SizeLimit.Value() {
			return volumeLimit, fmt.Sprintf("Usage of EmptyDir volume %q exceeds the limit %q. %s", volume.Name, volume.EmptyDir.SizeLimit, usage(used))
		}
	}
	used := fileUse(storage, stats.EphemeralStorage)
	if most, set := podresource.PodLimits(pod, podresource.PodResourcesOptions{})[storage]; set && used > most.Value() {
		return "ephemeralpodfs.limit", fmt.Sprintf("Pod ephemeral local storage usage exceeds the total limit of containers %s. %s", &most, usage(used))
	}
	for _, c := range stats.Containers {
		container, role := podspec.Container(pod, c.Name)
		if container == nil || role == podspec.Init {
			continue
		}
		used := containerUse(storage, reading{layers: oneDisk, podFiles: true}, c)
		if most := container.Resources.Limits.StorageEphemeral(); !most.IsZero() && used > most.Value() {
			return "ephemeralcontainerfs.limit", fmt.Sprintf("Container %s exceeded its local ephemeral storage limit %q. %s", c.Name, most, usage(used))
		}
	}
	return "", ""
}
