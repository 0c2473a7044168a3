package csi

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"
)

const (
	// A node may not watch claims, so it reads them every resyncInterval, or every fastResyncInterval during a resize.
	resyncInterval     = time.Minute
	fastResyncInterval = 5 * time.Second
	// measureTimeout is long, because each call on a hung mount blocks one of the driver's threads, even after it times out.
	measureTimeout = 10 * time.Minute
)

// NextResync returns when Resync is next due.
func (p *PublishedVolume) NextResync() time.Time {
	if !p.confirmed {
		return time.Now().Add(fastResyncInterval)
	}
	due := time.Now().Add(resyncInterval)
	if p.tokensDue.After(time.Now()) && p.tokensDue.Before(due) {
		return p.tokensDue
	}
	return due
}

// Resync publishes the volume again if it is not yet confirmed or the driver sets
// requiresRepublish, and expands it if its claim asks for that. It returns when to call again. A
// failure is recorded as an event, and leaves the volume in use. Calls must not overlap.
func (p *PublishedVolume) Resync(ctx context.Context) time.Time {
	v, r := p.volumes, p.request
	if d, _ := v.lookup(r.volumeID().driver); d == nil {
		return time.Now().Add(fastResyncInterval)
	}
	settings, err := v.options.Objects.CSIDriver(ctx, r.volumeID().driver)
	if err == nil && (!p.confirmed || settings != nil && ptr.Deref(settings.RequiresRepublish, false)) {
		_, err = p.Publish(ctx)
	}
	if err != nil && ctx.Err() == nil {
		p.warnStepFailed("SetUp", fmt.Errorf("%w; the pod keeps the volume", err))
	}
	failed := err != nil
	if r.Claim != nil {
		resizing, err := p.expand(ctx, false)
		if err != nil && ctx.Err() == nil {
			p.warn("VolumeResizeFailed", fmt.Sprintf("NodeExpandVolume.NodeExpandVolume failed for volume %q : %v", r.name(), err))
		}
		if failed = failed || err != nil; resizing && !failed {
			return time.Now().Add(fastResyncInterval)
		}
	}
	if failed {
		return time.Now().Add(resyncInterval / 3)
	}
	return p.NextResync()
}

// Paths returns the mounts and symlinks through which the pod has the volume, and the
// vol_data.json files that tear-down needs.
func (p *PublishedVolume) Paths() (paths, volData []string) {
	l, m := p.volumes.layout, p.request.podMount()
	staged := filepath.Join(l.globalDataDir(m.globalMount(p.request.volumeID())), volDataFile)
	if m.block {
		return []string{l.podPath(m), l.targetPath(m), l.deviceBind(m)}, []string{staged}
	}
	return []string{l.targetPath(m)}, []string{staged, filepath.Join(l.podPath(m), volDataFile)}
}

// Measure calls NodeGetVolumeStats. The error is errors.ErrUnsupported if the driver reports no statistics.
func (p *PublishedVolume) Measure(ctx context.Context) (statsapi.FsStats, error) {
	v, r := p.volumes, p.request
	d, err := v.awaitDriver(ctx, r.volumeID().driver, 0)
	if err != nil {
		return statsapi.FsStats{}, err
	} else if !d.capabilities.Has(spec.NodeServiceCapability_RPC_GET_VOLUME_STATS) {
		return statsapi.FsStats{}, errors.ErrUnsupported
	}
	ctx, cancel := context.WithTimeout(ctx, measureTimeout)
	defer cancel()
	reply, err := spec.NewNodeClient(call{driver: d, migrated: r.Migrated}).NodeGetVolumeStats(ctx, &spec.NodeGetVolumeStatsRequest{
		VolumeId: r.volumeID().handle, VolumePath: v.layout.targetPath(r.podMount()), StagingTargetPath: p.stagingPath(d),
	})
	if err != nil {
		return statsapi.FsStats{}, err
	} else if len(reply.GetUsage()) == 0 {
		return statsapi.FsStats{}, errors.ErrUnsupported
	}
	stats := statsapi.FsStats{Time: metav1.Now()}
	for _, usage := range reply.GetUsage() {
		total, used, available := new(uint64(max(usage.GetTotal(), 0))), new(uint64(max(usage.GetUsed(), 0))), new(uint64(max(usage.GetAvailable(), 0)))
		switch usage.GetUnit() {
		case spec.VolumeUsage_BYTES:
			stats.CapacityBytes, stats.UsedBytes, stats.AvailableBytes = total, used, available
		case spec.VolumeUsage_INODES:
			stats.Inodes, stats.InodesUsed, stats.InodesFree = total, used, available
		}
	}
	return stats, nil
}
