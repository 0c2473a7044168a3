package actions

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri/images"
	"keelson/internal/podspec"
	"keelson/internal/steps"
	"keelson/internal/wake"
)

// pullErrorShown is how long ErrImagePull stays in the status before ImagePullBackOff follows.
const pullErrorShown = 2 * time.Second

// Pull makes a container's image, and the images of its volumes, present on the node.
type Pull struct {
	Images interface {
		Ensure(context.Context, *v1.Pod, *v1.Container, *v1.ObjectReference, *rt.PodSandboxConfig, string) (image *rt.Image, pulled bool, err error)
	}
	Sandbox *SandboxConfig
	Node    interface{ ImagesChanged() }
	Events  Events
	// Meter is nil if the runtime cannot tell how far a pull has come.
	Meter PullMeter
}

func (a *Pull) Run(ctx context.Context, r Request) (Update, error) {
	c := r.container()
	pod, sandbox, _, err := a.Sandbox.build(ctx, r, 0)
	if err != nil {
		return nil, err
	}
	pulling, stop := context.WithCancel(ctx)
	defer stop()
	go a.reportProgress(pulling, r.Pod, c)
	var image *rt.Image
	for _, wanted := range imagesOf(r.Pod, c) {
		var pulled bool
		image, pulled, err = a.Images.Ensure(ctx, r.Pod, wanted, podspec.Reference(r.Pod, c.Name), sandbox, pod.Handler)
		if failed, ok := errors.AsType[*images.Error](err); ok {
			a.Events.Warning(r.Pod, c.Name, "Failed", "Error: %s", failed.Reason)
			waiting := &WaitingError{failed.Reason, failed.Message, failed.RetryAt}
			if failed.Reason == "ErrImagePull" {
				waiting.RetryAt = time.Now().Add(pullErrorShown)
			}
			return nil, waiting
		} else if err != nil {
			return nil, err
		}
		if pulled {
			a.Node.ImagesChanged()
		}
	}
	return func(m *plan.Memory) { m.Images[c.Name] = plan.Image{Name: r.Image, Info: image} }, nil
}

// imagesOf returns what to pull for c: the image volumes that it mounts, each in the form of a container, and last c itself.
func imagesOf(pod *v1.Pod, c *v1.Container) (all []*v1.Container) {
	for _, volume := range pod.Spec.Volumes {
		if volume.Image != nil && slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return m.Name == volume.Name }) {
			all = append(all, &v1.Container{Name: c.Name, Image: volume.Image.Reference, ImagePullPolicy: volume.Image.PullPolicy})
		}
	}
	return append(all, c)
}

const (
	measureInterval, measureTimeout = 2 * time.Second, 5 * time.Second
	// The interval between events about one pull doubles, because the event recorder limits the rate of each pod's events.
	firstProgressInterval, maxProgressInterval = 10 * time.Second, 5 * time.Minute
)

// A PullMeter tells how many bytes of an image have arrived. The total is zero if it cannot.
type PullMeter interface {
	Measure(ctx context.Context, image string) (have, total int64, err error)
}

// reportProgress keeps the step's progress up to date, and records PullProgress events, until ctx ends.
func (a *Pull) reportProgress(ctx context.Context, pod *v1.Pod, c *v1.Container) {
	wanted, image := imagesOf(pod, c), c.Image
	began := time.Now()
	moved, pauses := began, wake.Backoff(firstProgressInterval, maxProgressInterval)
	due, progress, before := began.Add(pauses.Step()), "", int64(-1)
	for wake.Sleep(ctx, measureInterval, nil) {
		switch downloading, have, total, err := a.measurePull(ctx, wanted); {
		case ctx.Err() != nil:
			return
		case err != nil:
			slog.Debug("Cannot measure a pull", "image", image, "err", err)
		case total > 0:
			if have != before {
				before, moved = have, time.Now()
			}
			image, progress = downloading, formatProgress(have, total, time.Since(moved))
		case progress != "":
			progress = "unpacking"
		}
		detail := ""
		if progress != "" {
			detail = ": " + progress
		}
		if image != c.Image {
			steps.Report(ctx, "first its volume's image %q%s", image, detail)
		} else {
			steps.Report(ctx, "%s", progress)
		}
		if now := time.Now(); !now.Before(due) {
			a.Events.Normal(pod, c.Name, "PullProgress",
				"Still pulling image %q after %s%s", image, now.Sub(began).Round(time.Second), detail)
			due = now.Add(pauses.Step())
		}
	}
}

// measurePull finds the first image that is being downloaded. The total is zero if none is.
func (a *Pull) measurePull(ctx context.Context, wanted []*v1.Container) (image string, have, total int64, err error) {
	if a.Meter == nil {
		return "", 0, 0, nil
	}
	ctx, cancel := context.WithTimeout(ctx, measureTimeout)
	defer cancel()
	for _, c := range wanted {
		if have, total, err = a.Meter.Measure(ctx, c.Image); err != nil || total > 0 {
			return c.Image, have, total, err
		}
	}
	return "", 0, 0, nil
}

func formatProgress(have, total int64, stalled time.Duration) string {
	progress := fmt.Sprintf("%.1f of %.1f MiB (%d%%)", float64(have)/(1<<20), float64(total)/(1<<20), int(100*float64(have)/float64(total)))
	if stalled >= 2*measureInterval {
		progress += fmt.Sprintf(", and nothing for %s", stalled.Round(time.Second))
	}
	return progress
}
