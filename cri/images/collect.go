package images

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/wake"
)

const (
	collectInterval = 5 * time.Minute
	// imageCallTimeout is how long a pass waits for a call about one image before it goes on to the others.
	imageCallTimeout = 5 * time.Second
	// slowRemovalTimeout is how long a pass that has nothing else to remove waits for unfinished removals.
	slowRemovalTimeout = 30 * time.Second
	maxInspections     = 16
)

// GCOptions holds the policy and the dependencies of image garbage collection.
type GCOptions struct {
	// A disk that is HighPercent full is brought down to LowPercent. A HighPercent of 100 turns that off.
	HighPercent, LowPercent int64
	// No image is removed within MinAge of being first seen. One that is unused for MaxAge is removed, unless
	// MaxAge is zero.
	MinAge, MaxAge time.Duration

	Runtime Runtime
	// Disk measures the images' file system. It waits until the runtime has answered.
	Disk func(context.Context) (available, capacity int64, err error)
	// Active returns the pods whose images must be kept.
	Active func() []*v1.Pod
	// Changed is called after a removal.
	Changed func()
	// Warn records an event about the node.
	Warn func(reason, message string)
}

// A Collector garbage-collects unused images.
type Collector struct {
	GCOptions
	usage   *usageTracker
	records *records
	// removing holds the IDs whose removal is in progress, perhaps since an earlier pass.
	removing sync.Map
	removed  *prometheus.CounterVec
	// pass allows one pass at a time.
	pass *semaphore.Weighted
}

// NewCollector returns a Collector that shares p's usage and pull records.
func NewCollector(p *Puller, options GCOptions, metrics prometheus.Registerer) (*Collector, error) {
	c := &Collector{
		GCOptions: options, usage: &p.usage, records: p.records, pass: semaphore.NewWeighted(1),
		removed: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "kubelet_image_garbage_collected_total", Help: "Images removed, for their age or for space.",
		}, []string{"reason"}),
	}
	return c, metrics.Register(c.removed)
}

// Run collects by age and by disk usage until ctx ends.
func (c *Collector) Run(ctx context.Context) error {
	for failed := false; ctx.Err() == nil; {
		wait, err := c.collect(ctx)
		if err != nil && ctx.Err() == nil {
			slog.Warn("Image collection failed", "err", err)
			if failed {
				c.Warn("ImageGCFailed", err.Error())
			}
		}
		failed = err != nil
		wake.Sleep(ctx, wait, nil)
	}
	return nil
}

// RemoveUnused removes every unused image that is older than MinAge. Eviction calls it under disk pressure.
func (c *Collector) RemoveUnused(ctx context.Context) error {
	_, _, err := c.freeSpace(ctx, math.MaxInt64)
	return err
}

// collect makes one pass, and returns the time until the next.
func (c *Collector) collect(ctx context.Context) (time.Duration, error) {
	available, capacity, diskErr := c.Disk(ctx)
	var excess int64
	switch {
	case diskErr != nil || c.HighPercent >= 100:
	case capacity == 0:
		diskErr = errors.New("invalid capacity 0 on image filesystem")
		c.Warn("InvalidDiskCapacity", diskErr.Error())
	case 100-available*100/capacity >= c.HighPercent:
		excess = capacity*(100-c.LowPercent)/100 - available
	}
	freed, wait, err := c.freeSpace(ctx, excess)
	if err == nil && freed < excess && wait == collectInterval {
		text := fmt.Sprintf("Insufficient free disk space on the node's image filesystem (%d%% of %.1f GiB used). Unused images gave %d of the %d bytes needed; "+
			"the rest is taken by images in use, logs, volumes or other files.", 100-available*100/capacity, float64(capacity)/(1<<30), freed, excess)
		c.Warn("FreeDiskSpaceFailed", text)
		err = errors.New(text)
	}
	return wait, errors.Join(diskErr, err)
}

// freeSpace removes the images that exceed MaxAge, and others until bytes are freed. wait is the time until
// the next pass, which is shortened if a skipped image will reach MinAge sooner.
func (c *Collector) freeSpace(ctx context.Context, bytes int64) (freed int64, wait time.Duration, errs error) {
	wait = collectInterval
	if err := c.pass.Acquire(ctx, 1); err != nil {
		return 0, wait, err
	}
	defer c.pass.Release(1)
	unused, err := c.unusedImages(ctx)
	if err != nil {
		return 0, wait, err
	}
	var required requiredImages
	var slow []removal
	// await waits for a removal, and reports whether it has ended.
	await := func(r removal, limit <-chan time.Time) bool {
		select {
		case err := <-r.done:
			if errs = errors.Join(errs, err); err == nil {
				freed += int64(r.image.GetSize())
			}
			return true
		case <-limit:
		case <-ctx.Done():
		}
		return false
	}
	for _, image := range unused {
		reason := "space"
		if c.MaxAge > 0 && time.Since(cmp.Or(image.lastUsed, image.firstSeen)) >= c.MaxAge {
			reason = "age"
		} else if freed >= bytes {
			continue
		}
		if left := c.MinAge - time.Since(image.firstSeen); left > 0 {
			wait = min(wait, left)
			continue
		}
		if isRequired, err := c.isRequired(ctx, &required, image.Image); err != nil {
			return freed, wait, errors.Join(errs, err)
		} else if isRequired {
			c.usage.observe(image.GetId(), true, time.Now())
			continue
		}
		if _, inProgress := c.removing.LoadOrStore(image.GetId(), nil); inProgress {
			continue
		}
		r := removal{image.Image, make(chan error, 1)}
		go func() { r.done <- c.remove(context.WithoutCancel(ctx), r.image, reason) }()
		if !await(r, time.After(imageCallTimeout)) {
			slow = append(slow, r)
		}
	}
	end := time.Now().Add(slowRemovalTimeout)
	for _, r := range slow {
		if freed < bytes && !await(r, time.After(max(time.Until(end), time.Millisecond))) {
			errs = errors.Join(errs, fmt.Errorf("remove image %s: the runtime has not answered yet", r.image.GetId()))
		}
	}
	return freed, wait, errs
}

type removal struct {
	image *rt.Image
	done  chan error
}

// remove may outlast its pass. The CRI client sets the call's deadline.
func (c *Collector) remove(ctx context.Context, image *rt.Image, reason string) error {
	id, began := image.GetId(), time.Now()
	defer c.removing.Delete(id)
	if _, err := c.Runtime.RemoveImage(ctx, &rt.RemoveImageRequest{Image: &rt.ImageSpec{Image: id}}); err != nil {
		return fmt.Errorf("remove image %s: %w", id, err)
	}
	slog.Info("Removed an unused image", "id", id, "tags", image.GetRepoTags(), "bytes", image.GetSize(), "reason", reason)
	c.usage.forget(func(other string, _ imageUsage) bool { return other == id })
	c.records.remove(id, began)
	c.removed.WithLabelValues(reason).Inc()
	c.Changed()
	return nil
}
