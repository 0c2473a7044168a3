package pod

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/poddir"
)

func TestABackOffOutlivesTheAgent(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("p", v1.RestartPolicyAlways, nil, program("app", time.Second, 1))
		// Runs start at about 0, 1, 12, 33 and 74 seconds.
		for range 12 {
			time.Sleep(5 * time.Second)
			r.stop()
			r.start(true)
		}
		c := r.after(time.Second, "p").ContainerStatuses[0]
		if c.RestartCount != 3 || c.State.Waiting == nil || !strings.HasPrefix(c.State.Waiting.Message, "back-off 40s") {
			t.Errorf("status = %+v", c)
		}
	})
}

func TestAGracePeriodRunsFromTheSignalWhateverBecomesOfTheAgent(t *testing.T) {
	for name, c := range map[string]struct{ downFrom, downFor, killedAt time.Duration }{
		"down after the signal":  {10 * time.Second, 5 * time.Second, 30 * time.Second},
		"down before the signal": {0, 20 * time.Second, 50 * time.Second},
	} {
		simulate(t, 1, func(t *testing.T, r *rig) {
			r.create("p", v1.RestartPolicyAlways, nil, v1.Container{Name: "app", Image: "image", Command: conduct{lingers: time.Hour}.command()})
			time.Sleep(time.Second)
			var run *fakeContainer
			r.do(func() { run = r.containers[0] })
			began := time.Now()
			r.edit("p", deleted)
			time.Sleep(c.downFrom)
			r.do(r.agent.crash)
			r.stop()
			time.Sleep(c.downFor)
			r.start(true)
			<-run.exited
			if took := time.Since(began); took < c.killedAt || took > c.killedAt+2*time.Second {
				t.Errorf("%s: killed after %s, want %s", name, took, c.killedAt)
			}
		})
	}
}

func TestAPostStartHookThatTheAgentsEndCutsShortRunsAgain(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		app := program("app", 0, 0)
		app.Lifecycle = &v1.Lifecycle{PostStart: &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 60}}}
		r.create("p", v1.RestartPolicyNever, nil, app)
		for _, ready := range []bool{false, false, true} {
			time.Sleep(45 * time.Second)
			r.stop()
			r.start(true)
			if c := r.after(5*time.Second, "p").ContainerStatuses[0]; c.Ready != ready || len(r.starts) != 1 {
				t.Fatalf("after the runs %q, want ready to be %t: %+v", r.starts, ready, c)
			}
			if !ready && time.Since(r.began) > time.Minute {
				time.Sleep(time.Minute) // this time the hook ends
			}
		}
	})
}

func TestEveryRunningProcessHasItsLogRotated(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		expect := func(when string, rotated bool) {
			r.do(func() {
				if id := r.containers[0].Id; r.agent.tracked[id] != rotated {
					t.Errorf("%s, the rotation of %s is not %t", when, id, rotated)
				}
			})
		}
		app := program("app", 0, 0)
		app.Lifecycle = &v1.Lifecycle{PostStart: &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 600}}}
		r.create("p", v1.RestartPolicyAlways, nil, app)
		time.Sleep(time.Second)
		expect("in its postStart hook", true)
		r.stop()
		r.start(false)
		time.Sleep(housekeepingDelay + time.Second)
		expect("with no API server", true)
		r.do(func() { r.exit(r.containers[0], 0) })
		time.Sleep(time.Minute)
		expect("after its end", false)
	})
}

func TestARunningPodGetsItsHostsFileBack(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("p", v1.RestartPolicyAlways, nil, program("app", 0, 0))
		time.Sleep(time.Second)
		r.do(func() { r.removeFiles("p", false) })
		time.Sleep(time.Minute)
		if dir := r.pool.allWorkers()[0].dir; dir.Lacks(poddir.HostsFile) {
			t.Errorf("the hosts file in %s is still missing", dir)
		}
	})
}

func TestRestartsAndEditsLeaveNothingToPileUp(t *testing.T) {
	const restarts = 300
	simulate(t, 1, func(t *testing.T, r *rig) {
		app := program("app", 0, 0)
		app.TerminationMessagePath = v1.TerminationMessagePathDefault
		r.create("p", v1.RestartPolicyAlways, nil, app)
		for i := range restarts {
			time.Sleep(time.Second)
			r.edit("p", func(pod *v1.Pod) {
				pod.Spec.Containers[0].Image, r.lives[pod.UID].edited["app"] = fmt.Sprint("image", i), true
			})
		}
		if count := r.after(2*time.Second, "p").ContainerStatuses[0].RestartCount; count != restarts {
			t.Fatalf("%d restarts, want %d", count, restarts)
		}
		w := r.pool.allWorkers()[0]
		files, err := os.ReadDir(w.dir.Path("containers", "app"))
		if err != nil {
			t.Fatal(err)
		}
		r.stop()
		for what, count := range map[string]int{
			"containers": len(r.containers), "termination logs": len(files), "notes": len(w.state.Local), "failures": len(w.state.Failures),
			"tries": len(w.dispatcher.history), "watches": len(w.monitor.watched), "stops": len(w.stops.saved), "images": len(w.state.Images),
		} {
			if count > 10 {
				t.Errorf("%d %s are kept", count, what)
			}
		}
	})
}
