package csi

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/wake"
)

// ErrAttachLimit means that a volume cannot be attached, because the node has as many as it can take.
var ErrAttachLimit = errors.New("the node has reached its volume attachment limit")

// limitTimeout bounds a NodeGetInfo that a pod waits for. With waitLimit, it stays below the caller's timeout.
const limitTimeout = 10 * time.Second

// A limit is the most volumes of a driver that the node can have. Zero is no limit.
type limit struct {
	volumes int64
	// asked is when the driver was last asked for it, whether or not it answered.
	asked time.Time
}

// limitPeriod returns how often a driver's limit is to be read again, or zero for never.
func (v *Volumes) limitPeriod(ctx context.Context, name string) (time.Duration, error) {
	if !v.options.Gates.On("MutableCSINodeAllocatableCount") {
		return 0, nil
	}
	settings, err := v.options.Objects.CSIDriver(ctx, name)
	if settings == nil {
		return 0, err
	}
	return time.Duration(min(ptr.Deref(settings.NodeAllocatableUpdatePeriodSeconds, 0), math.MaxInt32)) * time.Second, nil
}

// followLimits runs followLimit for each driver, and starts over when the drivers, their settings or the release change.
func (v *Volumes) followLimits(ctx context.Context) {
	for ctx.Err() == nil {
		releaseChanged := v.options.Gates.Changed()
		drivers, registered := v.newestDrivers()
		round, endRound := context.WithCancel(ctx)
		var running sync.WaitGroup
		for name := range drivers {
			running.Go(func() { v.followLimit(round, name) })
		}
		select {
		case <-registered:
		case <-v.options.Objects.CSIDriversChanged():
		case <-releaseChanged:
		case <-ctx.Done():
		}
		endRound()
		running.Wait()
	}
}

// followLimit reads a driver's limit as often as its CSIDriver asks. It returns at once if that is never.
func (v *Volumes) followLimit(ctx context.Context, name string) {
	for pause := time.Duration(0); wake.Sleep(ctx, pause, nil); {
		d, _ := v.lookup(name)
		if d == nil {
			return
		}
		period, err := v.limitPeriod(ctx, name)
		if err != nil {
			pause = recheckInterval
		} else if period <= 0 {
			return
		} else if pause = time.Until(d.limit.Load().asked.Add(period)); pause <= 0 {
			v.readLimit(ctx, d, callTimeout)
		}
	}
}

// readLimit asks a driver for its limit, and has the CSINode updated if that has changed. After a failure, the limit
// stays as it was.
func (v *Volumes) readLimit(ctx context.Context, d *driver, timeout time.Duration) {
	bounded, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	info, err := spec.NewNodeClient(call{driver: d}).NodeGetInfo(bounded, &spec.NodeGetInfoRequest{})
	switch {
	case ctx.Err() != nil:
	case err != nil:
		slog.Warn("Cannot read a CSI driver's limit of volumes", "err", err)
		d.limit.Store(&limit{d.limit.Load().volumes, time.Now()})
	case d.limit.Swap(&limit{info.GetMaxVolumesPerNode(), time.Now()}).volumes != info.GetMaxVolumesPerNode():
		v.nodeInfoStale.Send()
	}
}

// checkAttachLimit returns ErrAttachLimit if the driver has refused an attachment for lack of room, and its limit is
// one that may change. It then reads the limit again, so that the scheduler sends no more such pods.
func (v *Volumes) checkAttachLimit(ctx context.Context, name string, attachment *storagev1.VolumeAttachment) error {
	if attachment == nil || attachment.Status.Attached || attachment.DeletionTimestamp != nil || attachment.Status.AttachError == nil ||
		ptr.Deref(attachment.Status.AttachError.ErrorCode, 0) != int32(codes.ResourceExhausted) {
		return nil
	}
	if period, _ := v.limitPeriod(ctx, name); period <= 0 {
		return nil
	}
	if d, _ := v.lookup(name); d != nil {
		v.readLimit(ctx, d, limitTimeout)
	}
	return fmt.Errorf("%w for driver %s", ErrAttachLimit, name)
}
