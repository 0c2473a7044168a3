package pod

import (
	"context"
	"fmt"
	"time"

	"keelson/internal/steps"
)

const (
	measureEvery = 2 * time.Second
	// Events about one pull are ever further apart, since a pod may have only so many.
	firstProgressEvent, rarestProgressEvent = 10 * time.Second, 5 * time.Minute
)

// A PullMeter tells how many bytes of an image have arrived. The total is zero if it cannot.
type PullMeter interface {
	Measure(ctx context.Context, image string) (have, total int64, err error)
}

// followPull reports on a pull that takes long, until ctx ends.
func (w *worker) followPull(ctx context.Context, j job) {
	began := time.Now()
	moved, pause := began, firstProgressEvent
	due, figures, before := began.Add(pause), "", int64(-1)
	for ticks := time.Tick(measureEvery); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		if have, total := w.measurePull(ctx, j.Image); total > 0 {
			if have != before {
				before, moved = have, time.Now()
			}
			figures = pullFigures(have, total, time.Since(moved))
		} else if figures != "" {
			figures = "unpacking"
		}
		steps.Report(ctx, "%s", figures)
		if now := time.Now(); !now.Before(due) && ctx.Err() == nil {
			text := fmt.Sprintf("Still pulling image %q after %s", j.Image, now.Sub(began).Round(time.Second))
			if figures != "" {
				text += ": " + figures
			}
			w.tell(j.pod, j.Container, "PullProgress", "%s", text)
			pause = min(2*pause, rarestProgressEvent)
			due = now.Add(pause)
		}
	}
}

func (w *worker) measurePull(ctx context.Context, image string) (have, total int64) {
	if w.PullMeter == nil {
		return 0, 0
	}
	have, total, err := w.PullMeter.Measure(ctx, image)
	if err != nil && ctx.Err() == nil {
		w.log.Debug("Cannot measure a pull", "image", image, "err", err)
	}
	return have, total
}

func pullFigures(have, total int64, still time.Duration) string {
	figures := fmt.Sprintf("%.1f of %.1f MiB (%d%%)", float64(have)/(1<<20), float64(total)/(1<<20), int(100*float64(have)/float64(total)))
	if still >= 2*measureEvery {
		figures += fmt.Sprintf(", and nothing for %s", still.Round(time.Second))
	}
	return figures
}
