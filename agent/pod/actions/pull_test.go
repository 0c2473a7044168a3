package actions

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"

	"keelson/internal/steps"
)

// halfway measures a pull once, and then fails to.
type halfway struct{ asked bool }

func (h *halfway) Measure(context.Context, string) (have, total int64, _ error) {
	if h.asked {
		return 0, 0, errors.New("busy")
	}
	h.asked = true
	return 1 << 20, 2 << 20, nil
}

func TestALongPullIsReportedAtGrowingIntervals(t *testing.T) {
	pod := &v1.Pod{Spec: v1.PodSpec{
		Containers: []v1.Container{{Name: "app", Image: "small", VolumeMounts: []v1.VolumeMount{{Name: "model"}}}},
		Volumes:    []v1.Volume{{Name: "model", VolumeSource: v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: "big"}}}},
	}}
	for _, c := range []struct {
		meter                 PullMeter
		image, figures, doing string
	}{{nil, "small", "", ""}, {&halfway{}, "big", ": 1.0 of 2.0 MiB (50%)", `first its volume's image "big": 1.0 of 2.0 MiB (50%)`}} {
		synctest.Test(t, func(t *testing.T) {
			events := record.NewFakeRecorder(100)
			ctx, cancel := context.WithTimeout(t.Context(), 16*time.Minute)
			defer cancel()
			ctx, step := steps.Record(ctx, "pull", "app")
			(&Pull{Events: Events{events}, Meter: c.meter}).reportProgress(ctx, pod, &pod.Spec.Containers[0])
			close(events.Events)
			var got []string
			for event := range events.Events {
				after, found := strings.CutSuffix(strings.TrimPrefix(event, `Normal PullProgress Still pulling image "`+c.image+`" after `), c.figures)
				if found {
					got = append(got, after)
				}
			}
			if want := []string{"10s", "30s", "1m10s", "2m30s", "5m10s", "10m10s", "15m10s"}; !slices.Equal(got, want) {
				t.Errorf("events with %q came after %q, want %q", c.figures, got, want)
			}
			if doing := step.Step().Doing(); doing != c.doing {
				t.Errorf("the step is at %q", doing)
			}
		})
	}
}
