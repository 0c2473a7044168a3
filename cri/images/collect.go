package images

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	collectInterval = 5 * time.Minute
	// callPatience is how long a call about one image holds up the others.
	callPatience = 5 * time.Second
	// lastPatience is how long a pass that has nothing else to remove waits for the slow removals.
	lastPatience   = 30 * time.Second
	maxInspections = 16
)

// Store is the part of CRI that collecting needs.
type Store interface {
	ListImages(context.Context, *rt.ListImagesRequest, ...grpc.CallOption) (*rt.ListImagesResponse, error)
	ImageStatus(context.Context, *rt.ImageStatusRequest, ...grpc.CallOption) (*rt.ImageStatusResponse, error)
	RemoveImage(context.Context, *rt.RemoveImageRequest, ...grpc.CallOption) (*rt.RemoveImageResponse, error)
	ListContainers(context.Context, *rt.ListContainersRequest, ...grpc.CallOption) (*rt.ListContainersResponse, error)
	Status(context.Context, *rt.StatusRequest, ...grpc.CallOption) (*rt.StatusResponse, error)
}

// Collection says when unused images are removed, and from what.
type Collection struct {
	// A disk that is HighPercent full is brought down to LowPercent. A HighPercent of 100 turns that off.
	HighPercent, LowPercent int64
	// No image goes within MinAge of being first seen. One that is unused for MaxAge does, unless that is zero.
	MinAge, MaxAge time.Duration

	Runtime Store
	// Disk measures the images' file system. It waits until the runtime has answered.
	Disk func(context.Context) (available, capacity int64, err error)
	// Active returns the pods whose images must stay.
	Active func() []*v1.Pod
	// Changed is called after a removal.
	Changed func()
	// Warn records an event about the node.
	Warn func(reason, message string)
}

// A Collector removes the images that nothing needs.
type Collector struct {
	Collection
	uses    *uses
	records *records
	// removing holds the IDs whose removal is under way, perhaps since an earlier pass.
	removing sync.Map
	removed  *prometheus.CounterVec
	// turn admits one pass at a time.
	turn chan struct{}
}

// NewCollector returns a Collector that knows when p last gave each image to a container.
func NewCollector(p *Puller, collection Collection, metrics prometheus.Registerer) (*Collector, error) {
	c := &Collector{
		Collection: collection, uses: &p.uses, records: p.records, turn: make(chan struct{}, 1),
		removed: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "kubelet_image_garbage_collected_total", Help: "Images removed, for their age or for space.",
		}, []string{"reason"}),
	}
	return c, metrics.Register(c.removed)
}

// Run collects by age and by disk usage until ctx ends.
func (c *Collector) Run(ctx context.Context) error {
	for failed := false; ; {
		wait, err := c.collect(ctx)
		if err != nil && ctx.Err() == nil {
			slog.Warn("Image collection failed", "err", err)
			if failed {
				c.Warn("ImageGCFailed", err.Error())
			}
		}
		failed = err != nil
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(wait):
		}
	}
}

// RemoveUnused removes every image that can go, for a node under disk pressure.
func (c *Collector) RemoveUnused(ctx context.Context) error {
	_, _, err := c.sweep(ctx, math.MaxInt64)
	return err
}

// collect makes one pass, and returns the time until the next.
func (c *Collector) collect(ctx context.Context) (time.Duration, error) {
	available, capacity, unmeasured := c.Disk(ctx)
	var excess int64
	switch {
	case unmeasured != nil || c.HighPercent >= 100:
	case capacity == 0:
		unmeasured = errors.New("invalid capacity 0 on image filesystem")
		c.Warn("InvalidDiskCapacity", unmeasured.Error())
	case 100-available*100/capacity >= c.HighPercent:
		excess = capacity*(100-c.LowPercent)/100 - available
	}
	freed, wait, err := c.sweep(ctx, excess)
	if err == nil && freed < excess && wait == collectInterval {
		text := fmt.Sprintf("Failed to garbage collect required amount of images. Attempted to free %d bytes, but only found %d bytes eligible to free.", excess, freed)
		c.Warn("FreeDiskSpaceFailed", text)
		err = errors.New(text)
	}
	return wait, errors.Join(unmeasured, err)
}

// sweep removes the images that are too old, and others until bytes are freed. wait is
// short if an image that it had to leave will soon be old enough.
func (c *Collector) sweep(ctx context.Context, bytes int64) (freed int64, wait time.Duration, faults error) {
	wait = collectInterval
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return 0, wait, ctx.Err()
	}
	spares, err := c.spares(ctx)
	if err != nil {
		return 0, wait, err
	}
	var named wanted
	var slow []removal
	// finish waits for a removal, and reports whether it has ended.
	finish := func(r removal, limit <-chan time.Time) bool {
		select {
		case err := <-r.done:
			if faults = errors.Join(faults, err); err == nil {
				freed += int64(r.image.GetSize())
			}
			return true
		case <-limit:
		case <-ctx.Done():
		}
		return false
	}
	for _, image := range spares {
		reason := "space"
		if c.MaxAge > 0 && time.Since(image.idleSince()) >= c.MaxAge {
			reason = "age"
		} else if freed >= bytes {
			continue
		}
		if left := c.MinAge - time.Since(image.firstSeen); left > 0 {
			wait = min(wait, left)
			continue
		}
		if isWanted, err := c.isWanted(ctx, &named, image.Image); err != nil {
			return freed, wait, errors.Join(faults, err)
		} else if isWanted {
			c.uses.note(image.GetId(), true, time.Now())
			continue
		}
		if _, underWay := c.removing.LoadOrStore(image.GetId(), nil); underWay {
			continue
		}
		r := removal{image.Image, make(chan error, 1)}
		go func() { r.done <- c.remove(context.WithoutCancel(ctx), r.image, reason) }()
		if !finish(r, time.After(callPatience)) {
			slow = append(slow, r)
		}
	}
	end := time.Now().Add(lastPatience)
	for _, r := range slow {
		if freed < bytes && !finish(r, time.After(max(time.Until(end), time.Millisecond))) {
			faults = errors.Join(faults, fmt.Errorf("remove image %s: the runtime has not answered yet", r.image.GetId()))
		}
	}
	return freed, wait, faults
}

type removal struct {
	image *rt.Image
	done  chan error
}

// remove may outlast its pass. The runtime's client gives the call a deadline.
func (c *Collector) remove(ctx context.Context, image *rt.Image, reason string) error {
	id, began := image.GetId(), time.Now()
	defer c.removing.Delete(id)
	if _, err := c.Runtime.RemoveImage(ctx, &rt.RemoveImageRequest{Image: &rt.ImageSpec{Image: id}}); err != nil {
		return fmt.Errorf("remove image %s: %w", id, err)
	}
	slog.Info("Removed an unused image", "id", id, "tags", image.GetRepoTags(), "bytes", image.GetSize(), "reason", reason)
	c.uses.forget(func(other string, _ use) bool { return other == id })
	c.records.remove(id, began)
	c.removed.WithLabelValues(reason).Inc()
	c.Changed()
	return nil
}
