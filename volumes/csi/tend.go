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
	// A node may not watch claims, so it reads them at resyncInterval, and at busyInterval while one is being resized.
	resyncInterval     = time.Minute
	fastResyncInterval = 5 * time.Second
	// measureTimeout is long, since each call on a dead mount holds one of the driver's threads.
	measureTimeout = 10 * time.Minute
)

// NextResync returns when Tend should first be called.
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

// Resync publishes the volume again if its driver asks for that, and expands it if its
// claim does. It returns when to call again. A failure is an event, and leaves the
// volume in use. Calls must not overlap.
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

// Paths returns the mounts and links through which the pod has the volume, and the records that its release needs.
func (p *PublishedVolume) Paths() (places, records []string) {
	l, u := p.volumes.layout, p.request.podMount()
	staged := filepath.Join(l.globalDataDir(u.globalMount(p.request.volumeID())), volDataFile)
	if u.block {
		return []string{l.podPath(u), l.targetPath(u), l.deviceBind(u)}, []string{staged}
	}
	return []string{l.targetPath(u)}, []string{staged, filepath.Join(l.podPath(u), volDataFile)}
}

// Measure asks the driver what the volume holds. The error is errors.ErrUnsupported if it cannot say.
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
