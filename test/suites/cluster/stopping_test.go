package cluster

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// stubborn is a pod that notes SIGTERM, and then runs on until the cue "exit".
func (b sharedDir) stubborn(name string) *v1.Pod {
	app := labtest.Shell("app", "trap '"+note(name)+"' TERM; "+onCue("exit"))
	app.LivenessProbe = labtest.ExecProbe("[ ! -e /board/sicken-" + name + " ]")
	pod := b.pod(name, app)
	pod.Spec.TerminationGracePeriodSeconds = new(int64(3600))
	return pod
}

func runsUnready(p *v1.Pod) bool {
	status := labtest.StatusOf(p, "app")
	return !labtest.IsReady(p) && !status.Ready && status.State.Running != nil && status.RestartCount == 0
}

func TestContainerIsNotReadyOnceItIsToBeStopped(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	f.Cleanup(func() { b.cue("exit") })
	names := []string{"sick", "upgraded", "late", "deleted"}
	for _, name := range names {
		f.Create(b.stubborn(name))
	}
	for _, name := range names {
		f.Await(name, "is Ready", labtest.IsReady)
		f.Eventually("the script to run", f.Prints(f.Get(name), "echo up", "up"))
	}
	patch := func(name, spec string) {
		_, err := f.Pods.Patch(f.Ctx, name, types.StrategicMergePatchType, []byte(`{"spec":`+spec+`}`), metav1.PatchOptions{})
		f.Must(err)
	}

	b.cue("sicken-sick")
	patch("upgraded", fmt.Sprintf(`{"containers":[{"name":"app","image":%q}]}`, lab.Pause))
	patch("late", `{"activeDeadlineSeconds":1}`)
	f.Delete("deleted", 3600)
	b.awaitNotes(names...)
	for _, name := range names[:3] {
		f.Await(name, "runs, and is not ready", runsUnready)
	}
	if !labtest.IsReady(f.Get("deleted")) {
		t.Error("the deleted pod is not Ready, so its Services cannot drain through it")
	}
}

func TestStopAndBackOffOutliveTheAgent(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	f.Cleanup(func() { b.cue("exit") })
	f.Create(labtest.NewPod("crashing", node2, labtest.Shell("app", "exit 1")))
	sick := b.stubborn("sick")
	f.Start(sick)
	b.cue("sicken-sick")
	b.awaitNotes("sick")
	f.Await(sick.Name, "runs, and is not ready", runsUnready)
	f.On(node2, "rm "+b.dir+"/sicken-sick") // so that a new agent's probe finds no fault
	f.Await("crashing", "backs off for 20 s", func(p *v1.Pod) bool {
		waiting := labtest.StatusOf(p, "app").State.Waiting
		return waiting != nil && strings.HasPrefix(waiting.Message, "back-off 20s")
	})

	f.StopAgent(node2, syscall.SIGKILL)
	f.StartAgent(node2)
	f.Settle(node2)
	if pod := f.Get(sick.Name); !runsUnready(pod) {
		t.Errorf("the container that was being stopped is now %+v", labtest.StatusOf(pod, "app"))
	}
	// A slow machine may have let the back-off run out.
	if status := labtest.StatusOf(f.Get("crashing"), "app"); status.RestartCount > 2 {
		_, runs := f.InRuntime(node2, f.Get("crashing"))
		if len(runs) == 2 && time.Duration(runs[0].GetCreatedAt()-runs[1].GetCreatedAt()).Abs() < 20*time.Second {
			t.Error("the container was restarted before its back-off was over")
		}
	}
}
