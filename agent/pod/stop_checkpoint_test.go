package pod

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
)

func TestARestartForAVolumeOutlivesAnAgentThatEndsDuringThePreStopHook(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		app := program("app", 0, 0)
		app.Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 10}}}
		r.create("p", v1.RestartPolicyOnFailure, nil, app)
		time.Sleep(time.Second)
		uid := r.pool.allWorkers()[0].uid
		r.do(func() { r.lives[uid].edited["app"] = true })
		r.pool.RestartContainers(uid, []string{"app"}, "its volume was removed")
		time.Sleep(5 * time.Second)
		r.do(r.agent.crash)
		r.stop()
		r.start(true)
		if c := r.after(time.Minute, "p").ContainerStatuses[0]; c.RestartCount != 1 || c.State.Running == nil {
			t.Errorf("status = %+v", c)
		}
	})
}
