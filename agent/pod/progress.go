package pod

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
	"keelson/internal/steps"
)

const (
	measureEvery, measureTimeout = 2 * time.Second, 5 * time.Second
	// Events about one pull are ever further apart, since a pod may have only so many.
	firstProgressEvent, rarestProgressEvent = 10 * time.Second, 5 * time.Minute
)

// A PullMeter tells how many bytes of an image have arrived. The total is zero if it cannot.
type PullMeter interface {
	Measure(ctx context.Context, image string) (have, total int64, err error)
}

func (w *worker) followPull(ctx context.Context, j job) {
	c, _ := podspec.Container(j.pod, j.Container)
	w.followImages(ctx, j.pod, c)
}

// followImages reports on a long pull for a container, until ctx ends. That takes in the images of its volumes.
func (m *Dependencies) followImages(ctx context.Context, pod *v1.Pod, c *v1.Container) {
	wanted, image := append(volumeImages(pod, c), c), c.Image
	began := time.Now()
	moved, pause := began, firstProgressEvent
	due, figures, before := began.Add(pause), "", int64(-1)
	for ticks := time.Tick(measureEvery); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		switch arriving, have, total, err := m.measurePull(ctx, wanted); {
		case ctx.Err() != nil:
			return
		case err != nil:
			slog.Debug("Cannot measure a pull", "image", image, "err", err)
		case total > 0:
			if have != before {
				before, moved = have, time.Now()
			}
			image, figures = arriving, pullFigures(have, total, time.Since(moved))
		case figures != "":
			figures = "unpacking"
		}
		detail := ""
		if figures != "" {
			detail = ": " + figures
		}
		if image != c.Image {
			steps.Report(ctx, "first its volume's image %q%s", image, detail)
		} else {
			steps.Report(ctx, "%s", figures)
		}
		if now := time.Now(); !now.Before(due) {
			m.Events.Eventf(podspec.Reference(pod, c.Name), v1.EventTypeNormal, "PullProgress",
				"Still pulling image %q after %s%s", image, now.Sub(began).Round(time.Second), detail)
			pause = min(2*pause, rarestProgressEvent)
			due = now.Add(pause)
		}
	}
}

// measurePull finds the first image that is being downloaded. The total is zero if none is.
func (m *Dependencies) measurePull(ctx context.Context, wanted []*v1.Container) (image string, have, total int64, err error) {
	if m.PullMeter == nil {
		return "", 0, 0, nil
	}
	ctx, cancel := context.WithTimeout(ctx, measureTimeout)
	defer cancel()
	for _, c := range wanted {
		if have, total, err = m.PullMeter.Measure(ctx, c.Image); err != nil || total > 0 {
			return c.Image, have, total, err
		}
	}
	return "", 0, 0, nil
}

func pullFigures(have, total int64, still time.Duration) string {
	figures := fmt.Sprintf("%.1f of %.1f MiB (%d%%)", float64(have)/(1<<20), float64(total)/(1<<20), int(100*float64(have)/float64(total)))
	if still >= 2*measureEvery {
		figures += fmt.Sprintf(", and nothing for %s", still.Round(time.Second))
	}
	return figures
}
