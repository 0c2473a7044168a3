package pod

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
)

func TestAStartIsTimedOnceWithoutItsPullsAndInitContainers(t *testing.T) {
	created := time.Unix(1000, 0)
	pod := &v1.Pod{Spec: v1.PodSpec{InitContainers: []v1.Container{{Name: "sidecar", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}, {Name: "init"}}}}
	pod.CreationTimestamp.Time = created
	running := v1.ContainerState{Running: &v1.ContainerStateRunning{}}
	var timer startTimer
	for _, sync := range []struct {
		second  int
		pulling bool
		init    string
		apps    []v1.ContainerState
		want    time.Duration
	}{
		{second: 1, pulling: true},
		{second: 11, pulling: true, init: "init"},
		{second: 21, init: "init"},
		{second: 31, init: "sidecar"},
		{second: 33, init: "sidecar", apps: []v1.ContainerState{running, {}}},
		{second: 34, init: "sidecar", apps: []v1.ContainerState{running, running}, want: 4 * time.Second},
		{second: 35, init: "sidecar", apps: []v1.ContainerState{running, running}},
	} {
		s := &plan.State{Pod: pod, Now: created.Add(time.Duration(sync.second) * time.Second), Memory: plan.NewMemory()}
		if sync.pulling {
			s.Running[plan.Key{Kind: plan.Pull}] = plan.RunningAction{}
		}
		if sync.init != "" {
			s.Last.InitContainerStatuses = []v1.ContainerStatus{{Name: sync.init, State: running}}
		}
		stored := pod.DeepCopy()
		for _, state := range sync.apps {
			stored.Status.ContainerStatuses = append(stored.Status.ContainerStatuses, v1.ContainerStatus{State: state})
		}
		if took, started := timer.advance(s, stored); took != sync.want || started != (sync.want > 0) {
			t.Errorf("at second %d: got %s, %t; want %s", sync.second, took, started, sync.want)
		}
	}
}

func TestOnlyAPodWhoseVolumesAreMadeOnTheNodeIsStateless(t *testing.T) {
	pod := &v1.Pod{Spec: v1.PodSpec{Volumes: []v1.Volume{{VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{}}}}}}
	if !isStateless(pod) {
		t.Error("a projected volume counts as state")
	}
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{}}})
	if isStateless(pod) {
		t.Error("a hostPath volume does not count as state")
	}
}
