package probes

import (
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
)

func TestFailuresStayCountedThroughARestartUntilThePodEnds(t *testing.T) {
	inBubble(t, v1.Container{LivenessProbe: execProbe("live")}, func(t *testing.T, f *fixture) {
		registry := prometheus.NewPedanticRegistry()
		registry.MustRegister(f.scheduler.Collector())
		f.target.Pod.UID = "pod"
		f.sync(false)
		f.after(t, time.Minute, Result{Started: true, Ready: true, Failed: Liveness})
		f.scheduler.Sync(f.target.Pod.UID, nil, false, nil)
		families, err := registry.Gather()
		if err != nil || len(families) != 2 || families[1].GetMetric()[0].GetCounter().GetValue() != 3 {
			t.Errorf("between two runs: %v, %v; want three failures", families, err)
		}
		f.scheduler.Sync(f.target.Pod.UID, nil, true, nil)
		if families, err := registry.Gather(); err != nil || len(families) != 0 {
			t.Errorf("after the end: %v, %v", families, err)
		}
	})
}
