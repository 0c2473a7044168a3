package pod

import (
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"keelson/agent/pod/plan"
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
		if err := r.pool.RemoveTerminatedContainers(t.Context()); err != nil {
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
		if err := r.pool.RemoveTerminatedContainers(t.Context()); err != nil {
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
			r.pool.RejectNewPods(c.reason, "the node is shutting down")
			r.create("web"+c.reason, v1.RestartPolicyAlways, nil, program("app", time.Hour, 0))
			if status := r.after(time.Minute, "web"+c.reason); status.Phase != c.want || status.Reason != c.reason {
				t.Errorf("the pod is %s (%s), want %s (%s)", status.Phase, status.Reason, c.want, c.reason)
			}
		}
	})
}

func TestRemoveEndedChangesNoStatusAndRunsNothingAgain(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("web", v1.RestartPolicyOnFailure, func(spec *v1.PodSpec) { spec.InitContainers = []v1.Container{program("init", time.Second, 0)} },
			program("app", time.Hour, 0), program("task", time.Second, 0), program("crash", time.Second, 1))
		// By then the back-off is longer than the rest of the test.
		before := r.after(6*time.Minute, "web")
		var starts int
		r.do(func() { starts = len(r.starts) })
		if err := r.pool.RemoveExitedContainers(t.Context(), r.pool.Active()[0].UID); err != nil {
			t.Fatal(err)
		}
		after := r.after(5*time.Second, "web")
		for _, name := range []string{"init", "app", "task", "crash"} {
			was, is := plan.ContainerStatus(&before, name), plan.ContainerStatus(&after, name)
			if was.RestartCount != is.RestartCount || !equality.Semantic.DeepEqual(was.State.Terminated, is.State.Terminated) {
				t.Errorf("%s went from %+v to %+v", name, was, is)
			}
		}
		r.do(func() {
			var held []string
			for _, c := range r.containers {
				held = append(held, c.Metadata.Name)
			}
			slices.Sort(held)
			if !slices.Equal(held, []string{"app", "crash"}) || len(r.starts) != starts {
				t.Errorf("the runtime holds %q after the runs %q", held, r.starts)
			}
		})
		r.stop()
		r.start(true)
		after = r.after(time.Minute, "web")
		for _, name := range []string{"init", "task"} {
			if is := plan.ContainerStatus(&after, name); is.RestartCount != 0 || is.State.Terminated == nil || is.State.Terminated.ExitCode != 0 {
				t.Errorf("after the agent's restart, %s is %+v", name, is)
			}
		}
	})
}

func TestRemoveEndedKeepsAnInstanceWhoseExitTheAPILacks(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("job", v1.RestartPolicyNever, nil, program("app", time.Hour, 0), program("task", time.Minute, 3))
		r.after(30*time.Second, "job")
		r.do(func() { r.apiDelay = 24 * time.Hour })
		time.Sleep(time.Minute)
		if err := r.pool.RemoveExitedContainers(t.Context(), r.pool.Active()[0].UID); err != nil {
			t.Fatal(err)
		}
		r.stop()
		r.do(func() { r.apiDelay = 0 })
		r.start(true)
		status := r.after(time.Minute, "job")
		if end := plan.ContainerStatus(&status, "task").State.Terminated; end == nil || end.ExitCode != 3 || len(r.starts) != 2 {
			t.Errorf("the task ended with %+v after the runs %q", end, r.starts)
		}
	})
}
