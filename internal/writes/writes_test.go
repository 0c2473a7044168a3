package writes

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

func listening(t *testing.T) (context.Context, *Failures, *bytes.Buffer) {
	var log bytes.Buffer
	before := slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	failures := New()
	return With(t.Context(), failures), failures, &log
}

func series(t *testing.T, failures *Failures) (failing, total float64) {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(failures)
	families, err := registry.Gather()
	if err != nil || len(families) != 2 {
		t.Fatalf("%d families, %v", len(families), err)
	}
	return families[0].GetMetric()[0].GetGauge().GetValue(), families[1].GetMetric()[0].GetCounter().GetValue()
}

func TestAWriteThatKeepsFailingIsLoggedOnceAndListedUntilItWorks(t *testing.T) {
	ctx, failures, log := listening(t)
	rules := Write{Target: Kernel, Kind: "Service rules"}
	Report(ctx, rules, errors.New("busy"))
	if len(failures.List()) != 0 || log.Len() != 0 {
		t.Fatalf("one failure is already %v, and logged as %q", failures.List(), log)
	}
	for try := range 20 {
		Report(ctx, rules, fmt.Errorf("line %d failed", try))
	}
	if list := failures.List(); len(list) != 1 || list[0].Tries != 21 || list[0].Err.Error() != "line 19 failed" || strings.Count(log.String(), "\n") != 1 {
		t.Errorf("listed as %v, and logged as %q", list, log)
	}
	if failing, total := series(t, failures); failing != 1 || total != 21 {
		t.Errorf("%v failing, %v failures", failing, total)
	}
	Report(ctx, rules, nil)
	if failing, total := series(t, failures); failing != 0 || total != 21 || strings.Count(log.String(), "no longer fails") != 1 {
		t.Errorf("%v failing, %v failures, and logged as %q", failing, total, log)
	}
}

func TestWritesThatFailForOneCauseShareALine(t *testing.T) {
	ctx, failures, log := listening(t)
	refused := errors.New("connection refused")
	each := func(outcome func(pod int) error) {
		for pod := range 50 {
			Report(ctx, Write{Target: API, Kind: "pod status", Object: fmt.Sprint(pod)}, outcome(pod))
		}
	}
	for range 3 {
		each(func(pod int) error {
			if pod == 7 {
				return errors.New("denied by a webhook")
			}
			return fmt.Errorf("put pod %d: %w", pod, refused)
		})
	}
	if listed, lines := len(failures.List()), strings.Count(log.String(), "keeps failing"); listed != 50 || lines != 2 {
		t.Errorf("%d listed in %d lines, want 50 in 2", listed, lines)
	}
	each(func(int) error { return nil })
	if lines := strings.Count(log.String(), "no longer fails"); lines != 2 {
		t.Errorf("their end took %d lines, want 2", lines)
	}
}

func TestAWriteThatIsNoLongerTriedLeavesTheList(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, failures, _ := listening(t)
		cancelled, forgotten := Write{Kind: "a"}, Write{Kind: "b"}
		for _, w := range []Write{cancelled, cancelled, forgotten, forgotten} {
			Report(ctx, w, errors.New("refused"))
		}
		Report(ctx, cancelled, fmt.Errorf("put: %w", context.Canceled))
		if list := failures.List(); len(list) != 1 || list[0].Write != forgotten {
			t.Errorf("list = %v", list)
		}
		time.Sleep(expiry + time.Second)
		if list := failures.List(); len(list) != 0 {
			t.Errorf("list = %v", list)
		}
	})
}
