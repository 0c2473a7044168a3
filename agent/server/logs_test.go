package server

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
)

func TestTheLogOfAnInstanceThatTheStatusDoesNotShowCanBeRead(t *testing.T) {
	run := func(id string, count int32) *cri.Container {
		c := &cri.Container{ID: id, Name: "app", StartedAt: time.Unix(1, 0)}
		c.RestartCount = count
		return c
	}
	waiting := v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "ContainerCreating"}}
	ended := v1.ContainerStatus{ContainerID: "x://first", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ContainerID: "x://first"}}}
	for name, c := range map[string]struct {
		status   v1.ContainerStatus
		held     []*cri.Container
		previous bool
		want     string
	}{
		"in its first hook":        {v1.ContainerStatus{State: waiting}, []*cri.Container{run("first", 0)}, false, "first"},
		"after a failed hook":      {v1.ContainerStatus{ContainerID: "x://first", State: waiting}, []*cri.Container{run("first", 0)}, false, "first"},
		"in a restart's hook":      {ended, []*cri.Container{run("second", 1), run("first", 0)}, false, "second"},
		"the run before that":      {ended, []*cri.Container{run("second", 1), run("first", 0)}, true, "first"},
		"none before the first":    {v1.ContainerStatus{State: waiting}, []*cri.Container{run("first", 0)}, true, ""},
		"created, and not started": {v1.ContainerStatus{State: waiting}, []*cri.Container{{ID: "first", Name: "app"}}, false, ""},
	} {
		c.status.Name = "app"
		pod := &v1.Pod{Status: v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{c.status}}}
		if id, err := logContainerID(pod, c.held, "app", c.previous); bareID(id) != c.want || (err == nil) != (c.want != "") {
			t.Errorf("%s: got %q (%v), want %q", name, id, err, c.want)
		}
	}
}
