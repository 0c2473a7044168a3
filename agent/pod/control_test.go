package pod

import (
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
)

func TestAnEvictedPodFailsAndLeavesNothingOnDisk(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("web", v1.RestartPolicyAlways, nil, program("app", time.Hour, 0))
		r.after(time.Minute, "web")
		active := r.pool.Active()
		if len(active) != 1 {
			t.Fatalf("%d pods are active, want 1", len(active))
		}
		if err := r.pool.Evict(t.Context(), active[0].UID, Eviction{Reason: "Evicted", Message: "low", Disruption: "low"}); err != nil {
			t.Fatal(err)
		}
		if left := r.pool.Active(); len(left) > 0 {
			t.Errorf("Evict returned while %s was active", left[0].Name)
		}
		status := r.after(time.Minute, "web")
		disrupted := slices.ContainsFunc(status.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.DisruptionTarget })
		if status.Phase != v1.PodFailed || status.Reason != "Evicted" || !disrupted || status.ContainerStatuses[0].State.Terminated == nil {
			t.Errorf("status = %+v, want an eviction with the container's end", status)
		}
		r.do(func() {
			if len(r.containers) > 0 {
				t.Errorf("%d containers are left", len(r.containers))
			}
		})
	})
}

func TestRemoveDeadSparesLivePodsAndRunsNothingAgain(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("web", v1.RestartPolicyAlways, nil, program("app", time.Hour, 0))
		r.create("job", v1.RestartPolicyOnFailure, nil, program("task", time.Second, 0))
		r.after(time.Minute, "job")
		if err := r.pool.RemoveDead(t.Context()); err != nil {
			t.Fatal(err)
		}
		r.stop()
		r.start(true)
		if status := r.after(time.Minute, "job"); status.Phase != v1.PodSucceeded || status.ContainerStatuses[0].State.Terminated == nil {
			t.Errorf("the job's status = %+v, want it as it ended", status)
		}
		r.do(func() {
			if len(r.containers) != 1 || r.containers[0].Metadata.Name != "app" {
				t.Errorf("the runtime holds %v, want only app", r.containers)
			}
		})
	})
}

func TestRemoveDeadKeepsTheOnlyRecordThatAJobHasRun(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("job", v1.RestartPolicyNever, nil, program("task", time.Second, 0))
		time.Sleep(time.Nanosecond)
		r.do(func() { r.apiDelay = 24 * time.Hour })
		time.Sleep(10 * time.Second)
		if err := r.pool.RemoveDead(t.Context()); err != nil {
			t.Fatal(err)
		}
		r.stop()
		r.do(func() { r.apiDelay = 0 })
		r.start(true)
		if status := r.after(time.Minute, "job"); status.Phase != v1.PodSucceeded || len(r.starts) != 1 {
			t.Errorf("the job is %s after the runs %q", status.Phase, r.starts)
		}
	})
}

func TestNoPodIsAdmittedWhileTheNodeRefuses(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		for _, c := range []struct {
			reason string
			want   v1.PodPhase
		}{{"NodeShutdown", v1.PodFailed}, {"", v1.PodRunning}} {
			r.pool.Refuse(c.reason, "the node is shutting down")
			r.create("web"+c.reason, v1.RestartPolicyAlways, nil, program("app", time.Hour, 0))
			if status := r.after(time.Minute, "web"+c.reason); status.Phase != c.want || status.Reason != c.reason {
				t.Errorf("the pod is %s (%s), want %s (%s)", status.Phase, status.Reason, c.want, c.reason)
			}
		}
	})
}
