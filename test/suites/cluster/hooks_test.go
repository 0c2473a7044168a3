package cluster

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/labtest"
)

func TestLogsAreReadAndRotatedDuringAPostStartHook(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	app := labtest.Shell("app", "echo early; "+onCue("print")+"yes $(printf %01000d 0) | head -c 12000000; "+labtest.Idle)
	app.Lifecycle = &v1.Lifecycle{PostStart: &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"sh", "-c", note("hook") + onCue("end")}}}}
	pod := f.Create(b.pod("hooked", app))
	b.awaitNotes("hook")

	f.Eventually("the log to be read", func() error {
		text, err := f.Pods.GetLogs(pod.Name, &v1.PodLogOptions{}).DoRaw(f.Ctx)
		return labtest.Want(err == nil && strings.HasPrefix(string(text), "early"), "got %q (%v)", text, err)
	})
	b.cue("print")
	f.Eventually("the log to be rotated", func() error {
		files, bytes := f.logFiles(node1, pod)
		return labtest.Want(files > 1, "%d files hold %d bytes", files, bytes)
	})
	if labtest.IsReady(f.Get(pod.Name)) {
		t.Error("the pod is Ready before its hook has ended")
	}
	b.cue("end")
	f.Await(pod.Name, "is Ready", labtest.Restarted("app", 0))
}
