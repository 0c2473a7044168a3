package actions

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/steps"
	"keelson/internal/wake"
)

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
	wanted, image := append(volumeImages(pod, c), c), c.Image
	began := time.Now()
	moved, pauses := began, wake.Backoff(firstProgressInterval, maxProgressInterval)
	due, progress, before := began.Add(pauses.Step()), "", int64(-1)
	for ticks := time.Tick(measureInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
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
