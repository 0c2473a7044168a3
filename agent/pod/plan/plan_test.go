package plan

import (
	"fmt"
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// scene is a pod with a sandbox, volumes, cgroup and images all in place. Names
// that start with "init" and "side" are init containers and sidecars.
func scene(policy v1.RestartPolicy, names ...string) *State {
	pod := &v1.Pod{Spec: v1.PodSpec{RestartPolicy: policy, TerminationGracePeriodSeconds: new(int64(30))}}
	s := &State{Now: epoch, Pod: pod, Admitted: true, MaxBackOff: 5 * time.Minute, Memory: NewMemory()}
	for _, name := range names {
		c := v1.Container{Name: name, Image: "image"}
		s.Images[name] = Image{Name: c.Image}
		switch name[:min(4, len(name))] {
		case "side":
			c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
			fallthrough
		case "init":
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		default:
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		}
	}
	s.Mounted, s.Cgroup = true, pod
	s.Runtime.Sandboxes = []*cri.Sandbox{{ID: "box", Ready: true, IPs: []string{"10.0.0.2"}, CreatedAt: epoch.Add(-time.Hour)}}
	return s
}

func (s *State) run(name string) *cri.Container {
	c, _ := podspec.Container(s.Pod, name)
	attempt := len(s.Instances(name))
	run := &cri.Container{ID: fmt.Sprint(name, attempt), Name: name, SandboxID: "box", State: rt.ContainerState_CONTAINER_RUNNING, StartedAt: epoch.Add(-time.Minute)}
	run.Hash, run.RestartCount = spec.Hash(c), int32(attempt)
	s.Runtime.Containers = slices.Insert(s.Runtime.Containers, 0, run)
	s.Local[run.ID] = LocalState{Started: true, Resources: c.Resources.DeepCopy()}
	return run
}

func (s *State) exit(name string, code int32) *cri.Container {
	run := s.Latest(name)
	if !run.Running() {
		run = s.run(name)
	}
	run.State, run.ExitCode, run.FinishedAt = rt.ContainerState_CONTAINER_EXITED, code, s.Now
	return run
}

func (s *State) edit(id string, edit func(*LocalState)) {
	note := s.Local[id]
	edit(&note)
	s.Local[id] = note
}

// settle plans as a worker does, noting any sentences first.
func (s *State) settle() Plan {
	for id, order := range Compute(s).KillOrders {
		s.edit(id, func(n *LocalState) { n.KillOrder = &order })
	}
	return Compute(s)
}

func expect(t *testing.T, s *State, want ...string) {
	t.Helper()
	var got []string
	for _, action := range s.settle().Actions {
		got = append(got, action.String())
	}
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Fatalf("actions = %q, want %q", got, want)
	}
}

func TestANewPodPreparesEverythingAtOnceAndThenMakesItsSandbox(t *testing.T) {
	s := scene(v1.RestartPolicyAlways, "app")
	s.Runtime, s.Memory, s.Admitted = cri.Pod{}, NewMemory(), false
	s.VolumesDue = true
	expect(t, s)
	s.Admitted = true
	expect(t, s, "set up its cgroup", "mount its volumes", `pull image "image"`)
	s.Mounted, s.VolumesDue, s.Cgroup = true, false, s.Pod
	expect(t, s, "create its sandbox and network", `pull image "image"`)
}

func TestOnlyAPIAccessIsMountedBesideTheSandboxsSetUp(t *testing.T) {
	configMap := func(name string) v1.VolumeProjection {
		return v1.VolumeProjection{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: v1.LocalObjectReference{Name: name}}}
	}
	projected := func(last v1.VolumeProjection) v1.Volume {
		return v1.Volume{VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
			{ServiceAccountToken: &v1.ServiceAccountTokenProjection{}}, {DownwardAPI: &v1.DownwardAPIProjection{}}, last,
		}}}}
	}
	access := projected(configMap("kube-root-ca.crt"))
	s := scene(v1.RestartPolicyAlways, "app")
	s.Pod.Spec.Volumes, s.Mounted, s.VolumesDue = []v1.Volume{access}, false, true
	expect(t, s, "mount its volumes") // the container waits

	s.Runtime = cri.Pod{}
	expect(t, s, "mount its volumes", "create its sandbox and network")
	for _, other := range []v1.Volume{
		projected(configMap("settings")),
		projected(v1.VolumeProjection{Secret: &v1.SecretProjection{}}),
		{VolumeSource: v1.VolumeSource{CSI: &v1.CSIVolumeSource{}}},
	} {
		s.Pod.Spec.Volumes = []v1.Volume{access, other}
		expect(t, s, "mount its volumes")
	}

	s.Pod.Spec.Volumes = []v1.Volume{access}
	s.Failures[Key{Kind: Mount}] = Failure{Action: Action{Kind: Mount}}
	expect(t, s, "mount its volumes")
}

func TestAnAdoptedPodsMountIsDelayedOnlyWhileNothingNeedsIt(t *testing.T) {
	const mount = "mount its volumes"
	adopted := func() *State {
		s := scene(v1.RestartPolicyAlways, "init", "side", "app")
		s.exit("init", 0)
		s.run("side")
		s.run("app")
		s.Mounted, s.VolumesDue, s.MountAfter = false, true, epoch.Add(time.Second)
		return s
	}
	s := adopted()
	expect(t, s)
	if at := s.settle().WakeAt; !at.Equal(s.MountAfter) {
		t.Errorf("wakes at %v, want %v", at, s.MountAfter)
	}
	for name, change := range map[string]func(*State){
		"its turn comes":   func(s *State) { s.Now = s.MountAfter },
		"the app exits":    func(s *State) { s.exit("app", 1) },
		"a sidecar exits":  func(s *State) { s.exit("side", 1) },
		"its sandbox dies": func(s *State) { s.Runtime.Sandboxes[0].Ready = false },
		"a file changes":   func(s *State) { s.Mounted = true },
		"it is debugged": func(s *State) {
			s.Pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug"}}}
		},
	} {
		s := adopted()
		change(s)
		if !slices.ContainsFunc(s.settle().Actions, func(a Action) bool { return a.String() == mount }) {
			t.Errorf("the volumes still wait when %s", name)
		}
	}
}

func TestInitContainersAndSidecarsRunInOrder(t *testing.T) {
	s := scene(v1.RestartPolicyAlways, "init1", "side", "init2", "app")
	expect(t, s, "start container init1")
	s.run("init1")
	expect(t, s)
	s.exit("init1", 0)
	expect(t, s, "start container side")
	side := s.run("side")
	s.edit(side.ID, func(n *LocalState) { n.Started = false })
	expect(t, s)
	s.edit(side.ID, func(n *LocalState) { n.Started = true })
	expect(t, s, "start container init2")
	s.exit("init2", 0)
	s.exit("side", 0)
	expect(t, s, "start container side", "start container app")
}

func TestAppContainersStartOneByOneUnlessOneFails(t *testing.T) {
	s := scene(v1.RestartPolicyAlways, "a", "b")
	expect(t, s, "start container a")
	start := s.settle().Actions[0]
	s.Running[start.Key()] = RunningAction{Action: start}
	s.run("a") // its postStart hook is still at work
	expect(t, s, "start container a")

	s = scene(v1.RestartPolicyAlways, "a", "b")
	s.Failures[start.Key()] = Failure{Action: start, RetryAt: epoch.Add(time.Second)}
	expect(t, s, "start container b")
}

func TestRestartPolicies(t *testing.T) {
	for _, test := range []struct {
		policy v1.RestartPolicy
		name   string
		code   int32
		phase  v1.PodPhase // empty if it runs again
	}{
		{v1.RestartPolicyAlways, "app", 0, ""},
		{v1.RestartPolicyOnFailure, "app", 1, ""},
		{v1.RestartPolicyOnFailure, "app", 0, v1.PodSucceeded},
		{v1.RestartPolicyNever, "app", 0, v1.PodSucceeded},
		{v1.RestartPolicyNever, "app", 1, v1.PodFailed},
		{v1.RestartPolicyAlways, "init", 1, ""},
		{v1.RestartPolicyNever, "init", 1, v1.PodFailed},
	} {
		t.Run(fmt.Sprint(test), func(t *testing.T) {
			s := scene(test.policy, "init", "app")
			if test.name == "app" {
				s.exit("init", 0)
			}
			s.exit(test.name, test.code)
			if test.phase == "" {
				expect(t, s, "start container "+test.name)
				return
			}
			expect(t, s, "stop its sandbox and network")
			if got := s.Termination().Phase; got != test.phase {
				t.Errorf("phase = %s", got)
			}
		})
	}
}

func TestBackOffDoublesToItsCapAndIsForgotten(t *testing.T) {
	var delays []time.Duration
	for delay := time.Duration(0); len(delays) < 7; delays = append(delays, delay/time.Second) {
		delay = nextBackOff(delay, 5*time.Minute)
	}
	if want := []time.Duration{10, 20, 40, 80, 160, 300, 300}; !slices.Equal(delays, want) {
		t.Errorf("delays = %d, want %d", delays, want)
	}

	s := scene(v1.RestartPolicyAlways, "app")
	run := s.exit("app", 1)
	s.BackOffs["app"] = 20 * time.Second
	if p := s.settle(); len(p.Actions) > 0 || !p.WakeAt.Equal(epoch.Add(20*time.Second)) {
		t.Errorf("plan = %+v, want a wait of 20s", p)
	}
	run.StartedAt = epoch.Add(-11 * time.Minute)
	expect(t, s, "start container app")

	run.StartedAt = epoch
	s.Pod.Spec.Containers[0].Image = "fixed"
	expect(t, s, `pull image "fixed"`)
}

func TestAnInterruptedStartCountsAsNoInstance(t *testing.T) {
	s := scene(v1.RestartPolicyNever, "app")
	run := s.exit("app", 128)
	run.Reason, run.Message = "StartError", "failed to create containerd task: context canceled"
	expect(t, s, "remove a dead run of container app")

	s.edit(run.ID, func(n *LocalState) { n.StartRefused, n.Unstartable = true, true })
	if ending := s.Termination(); ending == nil || ending.Phase != v1.PodFailed {
		t.Errorf("ending = %v, want Failed once the runtime has refused", ending)
	}
}

func TestACreatedContainerIsStartedAndNotMadeAgain(t *testing.T) {
	s := scene(v1.RestartPolicyAlways, "app")
	s.run("app").State = rt.ContainerState_CONTAINER_CREATED
	if got := s.settle().Actions; len(got) != 1 || got[0].Kind != Start || got[0].ID != "app0" || got[0].Attempt != 0 {
		t.Errorf("actions = %+v", got)
	}
}

func TestTheLastStatusOutlivesTheRuntimesRecord(t *testing.T) {
	s := scene(v1.RestartPolicyOnFailure, "done", "lost")
	s.Last.ContainerStatuses = []v1.ContainerStatus{
		{Name: "done", ContainerID: "x://1", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}},
		{Name: "lost", ContainerID: "x://2", RestartCount: 4, State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}},
	}
	if got := s.settle().Actions; len(got) != 1 || got[0].Container != "lost" || got[0].Attempt != 5 {
		t.Errorf("actions = %+v, want the sixth run of lost alone", got)
	}
}

func TestADeadSandboxIsReplacedAndInitRunsAgain(t *testing.T) {
	s := scene(v1.RestartPolicyOnFailure, "init", "app")
	s.exit("init", 0)
	s.run("app")
	s.Runtime.Sandboxes[0].Ready = false
	expect(t, s, "stop container app")
	s.exit("app", 0) // which is no success: it was told to stop
	expect(t, s, "stop its sandbox and network")
	s.edit("box", func(n *LocalState) { n.SandboxStopped = true })
	if got := s.settle().Actions; len(got) != 1 || got[0] != (Action{Kind: RunSandbox, Attempt: 1}) {
		t.Fatalf("actions = %+v", got)
	}
	s.Runtime.Sandboxes = slices.Insert(s.Runtime.Sandboxes, 0, &cri.Sandbox{ID: "new", Attempt: 1, Ready: true, IPs: []string{"10.0.0.3"}})
	expect(t, s, "start container init")

	// A later agent tears the old network down again, and need not succeed.
	s.edit("box", func(n *LocalState) { n.SandboxStopped = false })
	expect(t, s, "start container init", "stop its sandbox and network")
}

func TestARefusedResizeKeepsNoContainerDown(t *testing.T) {
	s := scene(v1.RestartPolicyAlways, "app")
	s.exit("app", 1)
	s.Pod = s.Pod.DeepCopy()
	s.Pod.Spec.Containers[0].Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("1Mi")}
	expect(t, s, "set up its cgroup")
	s.Failures[Key{Kind: SetCgroup}] = Failure{Action: Action{Kind: SetCgroup}, RetryAt: epoch.Add(time.Second)}
	expect(t, s, "start container app")
}

func TestAPodThatNeverRestartsFailsWithItsSandbox(t *testing.T) {
	s := scene(v1.RestartPolicyNever, "init", "app")
	s.exit("init", 0)
	s.Runtime.Sandboxes[0].Ready = false
	if ending := s.Termination(); ending == nil || ending.Phase != v1.PodFailed {
		t.Errorf("ending = %v", ending)
	}
}

func TestAFailedProbeRestartsEvenACleanExit(t *testing.T) {
	s := scene(v1.RestartPolicyOnFailure, "app")
	s.Pod.Spec.Containers[0].LivenessProbe = &v1.Probe{TerminationGracePeriodSeconds: new(int64(5))}
	s.edit(s.run("app").ID, func(n *LocalState) { n.FailedProbe = "liveness" })
	if got := s.settle().Actions; len(got) != 1 || got[0].Kind != Stop || !got[0].Deadline.Equal(epoch.Add(5*time.Second)) {
		t.Fatalf("actions = %+v, want a stop within the probe's grace", got)
	}
	s.exit("app", 0)
	expect(t, s, "start container app")
}

func TestSidecarsStopLastAndInReverse(t *testing.T) {
	s := scene(v1.RestartPolicyAlways, "side1", "side2", "app")
	s.Pod.Spec.InitContainers[0].Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{}}
	for _, name := range []string{"side1", "side2", "app"} {
		s.run(name)
	}
	s.Pod.DeletionTimestamp = &metav1.Time{}
	expect(t, s, "finish the preStop hook of container side1", "stop container app")
	s.edit("side10", func(n *LocalState) { n.PreStopDone = true })
	s.exit("app", 0)
	expect(t, s, "stop container side2")
	s.Now = epoch.Add(30 * time.Second)
	expect(t, s, "stop container side1", "stop container side2")
	s.exit("side1", 137)
	s.exit("side2", 137)
	expect(t, s, "stop its sandbox and network")
	s.edit("box", func(n *LocalState) { n.SandboxStopped = true })
	expect(t, s, "release its volumes and cgroup")
	s.Released = true
	expect(t, s)
	s.Gone = true
	expect(t, s, "remove its files")
}

func TestGraceShortensButNeverGrows(t *testing.T) {
	s := scene(v1.RestartPolicyAlways, "app")
	s.run("app")
	s.Gone = true
	for _, step := range []struct{ at, grace, by int64 }{{0, 30, 30}, {10, 30, 30}, {10, 25, 30}, {10, 5, 15}, {11, 0, 12}} {
		s.Now, s.Pod.DeletionGracePeriodSeconds = epoch.Add(seconds(step.at)), &step.grace
		if got := s.settle().Actions[0].Deadline.Sub(epoch); got != seconds(step.by) {
			t.Errorf("%+v: killed at %s", step, got)
		}
	}
}

func TestTheDeadlineFailsOnlyAPodThatMissedIt(t *testing.T) {
	s := scene(v1.RestartPolicyNever, "app")
	s.Pod.Spec.ActiveDeadlineSeconds, s.Last.StartTime = new(int64(10)), &metav1.Time{Time: epoch}
	s.run("app")
	s.Pod.Annotations = map[string]string{"kubernetes.io/config.source": "file"}
	s.Runtime.Sandboxes[0].CreatedAt = time.Unix(0, time.Time{}.UnixNano())
	if got := s.Termination(); got != nil {
		t.Errorf("with a sandbox of no known age: %+v", got)
	}
	s.Runtime.Sandboxes[0].CreatedAt = epoch
	if at := s.settle().WakeAt; !at.Equal(epoch.Add(10 * time.Second)) {
		t.Errorf("wakes at %s", at)
	}
	s.Last.StartTime = &metav1.Time{Time: epoch.Add(5 * time.Second)}
	if at := s.settle().WakeAt; !at.Equal(epoch.Add(10 * time.Second)) {
		t.Errorf("with a start time that was set anew, wakes at %s", at)
	}
	s.Now = epoch.Add(time.Minute)
	run := s.exit("app", 0)
	if got := s.Termination(); got.Reason != "DeadlineExceeded" || got.Phase != v1.PodFailed {
		t.Errorf("late: %+v", got)
	}
	run.FinishedAt = epoch.Add(9 * time.Second)
	if got := s.Termination(); got.Phase != v1.PodSucceeded {
		t.Errorf("in time: %+v", got)
	}
}

func TestTheCgroupGrowsBeforeItsContainersAndShrinksAfter(t *testing.T) {
	size := func(s *State, a, b string) {
		s.Pod = s.Pod.DeepCopy()
		for i, limit := range []string{a, b} {
			s.Pod.Spec.Containers[i].Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse(limit)}
		}
	}
	s := scene(v1.RestartPolicyAlways, "a", "b")
	size(s, "1Gi", "2Gi")
	s.Cgroup = s.Pod
	s.run("a")
	s.run("b")

	size(s, "3Gi", "1Gi")
	expect(t, s, "set up its cgroup")
	s.Cgroup = s.CgroupTarget()
	if a, b := s.Cgroup.Spec.Containers[0].Resources.Limits.Memory(), s.Cgroup.Spec.Containers[1].Resources.Limits.Memory(); a.String() != "3Gi" || b.String() != "2Gi" {
		t.Fatalf("envelope = %s and %s", a, b)
	}
	expect(t, s, "resize container a", "resize container b")
	s.edit("a0", func(n *LocalState) { n.Resources = &s.Pod.Spec.Containers[0].Resources })
	s.edit("b0", func(n *LocalState) { n.Resources = &s.Pod.Spec.Containers[1].Resources })
	expect(t, s, "set up its cgroup")
	s.Cgroup = s.CgroupTarget()
	if expect(t, s); s.Resizing() {
		t.Error("still resizing")
	}

	size(s, "4Gi", "1Gi")
	s.Pod.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer}}
	s.Cgroup = s.CgroupTarget()
	expect(t, s, "stop container a")
}

func TestOnlyTheLastTwoInstancesAreKept(t *testing.T) {
	s := scene(v1.RestartPolicyAlways, "app")
	s.exit("app", 1)
	s.exit("app", 1)
	s.run("app")
	if got := s.settle().Actions; len(got) != 1 || got[0].Kind != RemoveContainer || got[0].ID != "app0" {
		t.Errorf("actions = %+v", got)
	}
}

func TestAPreStopHookThatOutlastsTheGracePeriodEndsWithItsContainer(t *testing.T) {
	s := scene(v1.RestartPolicyAlways, "app")
	s.Pod.Spec.Containers[0].Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{}}
	run := s.run("app")
	s.Gone = true
	expect(t, s, "finish the preStop hook of container app")
	hook := Action{Kind: PreStop, Container: "app", ID: run.ID}
	s.Running[hook.Key()] = RunningAction{Action: hook}
	s.Now = epoch.Add(30 * time.Second)
	expect(t, s, "finish the preStop hook of container app", "stop container app")
	s.Eviction = &Eviction{Grace: new(time.Duration(0))}
	expect(t, s, "stop container app")
}

func TestNoSidecarRestartsWhileTheLastAppContainerIsStoppedForGood(t *testing.T) {
	for policy, want := range map[v1.RestartPolicy][]string{
		v1.RestartPolicyNever:  {"stop container app"},
		v1.RestartPolicyAlways: {"stop container app", "start container side"},
	} {
		s := scene(policy, "side", "app")
		s.run("side")
		s.edit(s.run("app").ID, func(l *LocalState) { l.FailedProbe = "liveness" })
		s.exit("side", 1)
		expect(t, s, want...)
	}
}
