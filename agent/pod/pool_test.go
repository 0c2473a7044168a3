package pod

import (
	"errors"
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

// A rig runs agents, one after another, in one world.
type rig struct {
	*world
	t *testing.T
}

// scratch returns a folder for the files that workers write, in memory if it can.
func scratch(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "keelson-pods")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func simulate(t *testing.T, seed uint64, test func(t *testing.T, r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, world: newWorld(scratch(t), seed)}
		r.start(true)
		defer func() {
			if r.stop(); r.violation != "" || t.Failed() {
				t.Errorf("%s\n%s", r.violation, r.story())
			}
		}()
		test(t, r)
	})
}

// start runs an agent, which hears from the API server only if apiUp.
func (r *rig) start(apiUp bool) {
	if p := r.launch(r.t.Context()); apiUp {
		p.watchAPI(0)
	}
}

func (r *rig) stop() {
	if r.agent != nil {
		r.agent.end()
	}
}

func program(name string, lasts time.Duration, code int32) v1.Container {
	return v1.Container{Name: name, Image: "image", Command: conduct{lasts: lasts, code: code, termCode: 143}.command()}
}

func (r *rig) create(name string, policy v1.RestartPolicy, edit func(*v1.PodSpec), apps ...v1.Container) {
	r.do(func() {
		pod := &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID("uid-" + r.nextID()), Generation: 1},
			Spec:       v1.PodSpec{RestartPolicy: policy, DNSPolicy: v1.DNSNone, Containers: apps},
		}
		if edit != nil {
			edit(&pod.Spec)
		}
		r.store(name, pod)
	})
}

func (r *rig) edit(name string, edit func(*v1.Pod)) {
	r.do(func() {
		if pod := r.pods[name].DeepCopy(); pod != nil {
			pod.Generation++
			edit(pod)
			r.store(name, pod)
		}
	})
}

func deleted(pod *v1.Pod) {
	pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.Now()), new(int64(30))
}

func cpu(amount string) func(*v1.PodSpec) {
	return func(s *v1.PodSpec) {
		s.Containers[0].Resources.Requests = v1.ResourceList{v1.ResourceCPU: resource.MustParse(amount)}
	}
}

// after returns a pod's status once some time has passed.
func (r *rig) after(pause time.Duration, name string) (status v1.PodStatus) {
	time.Sleep(pause)
	r.do(func() {
		if pod := r.pods[name]; pod != nil {
			status = pod.Status
		}
	})
	return status
}

func (r *rig) expectEmpty() {
	r.t.Helper()
	r.do(func() {
		if left := r.leftovers(); left != "" {
			r.t.Errorf("left behind: %s", left)
		}
	})
}

func TestACrashLoopKeepsStocksPace(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("p", v1.RestartPolicyAlways, nil, program("app", time.Second, 1))
		// Runs start at about 0, 1, 12, 33 and 74 seconds.
		c := r.after(time.Minute, "p").ContainerStatuses[0]
		if c.RestartCount != 3 || c.State.Waiting == nil || !strings.HasPrefix(c.State.Waiting.Message, "back-off 40s") {
			t.Errorf("status = %+v", c)
		}
	})
}

func TestAReplacementWaitsForTheResourcesOfATerminatingPod(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("old", v1.RestartPolicyAlways, cpu("2"), program("app", 0, 0))
		time.Sleep(time.Second)
		r.create("extra", v1.RestartPolicyAlways, cpu("2"), program("app", 0, 0))
		if status := r.after(time.Second, "extra"); status.Phase != v1.PodFailed || status.Reason != "OutOfcpu" {
			t.Errorf("with no room: %+v", status)
		}
		r.do(func() { r.store("old", nil) })
		r.create("new", v1.RestartPolicyAlways, cpu("2"), program("app", 0, 0))
		if status := r.after(time.Second, "new"); status.Phase != v1.PodRunning {
			t.Errorf("the replacement: %+v", status)
		}
	})
}

func TestACriticalPodPreempts(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("victim", v1.RestartPolicyAlways, cpu("2"), program("app", 0, 0))
		time.Sleep(time.Second)
		r.create("critical", v1.RestartPolicyAlways, func(s *v1.PodSpec) { cpu("1")(s); s.Priority = new(int32(2_000_000_000)) }, program("app", 0, 0))
		if critical, victim := r.after(time.Second, "critical"), r.after(0, "victim"); critical.Phase != v1.PodRunning || victim.Reason != "Preempting" {
			t.Errorf("critical: %s; victim: %s %s", critical.Phase, victim.Phase, victim.Reason)
		}
	})
}

func TestADeferredResizeOutlivesARestartAndIsAllocatedWhenItFits(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("a", v1.RestartPolicyAlways, cpu("1"), program("app", 0, 0))
		r.create("b", v1.RestartPolicyAlways, cpu("1"), program("app", 0, 0))
		time.Sleep(time.Second)
		r.edit("a", func(p *v1.Pod) { cpu("2")(&p.Spec) })
		expect := func(size string, deferred bool) {
			t.Helper()
			status := r.after(2*time.Second, "a")
			got := status.ContainerStatuses[0].Resources.Requests.Cpu().String()
			if got != size || deferred != slices.ContainsFunc(status.Conditions, func(c v1.PodCondition) bool { return c.Reason == v1.PodReasonDeferred }) {
				t.Fatalf("%s CPUs, conditions %+v", got, status.Conditions)
			}
		}
		expect("1", true)
		for range 10 {
			r.stop()
			r.start(true)
			expect("1", true)
		}
		r.edit("b", deleted)
		expect("2", false)
	})
}

func TestAResizeWhileTheAgentIsDownReachesTheRuntime(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("p", v1.RestartPolicyAlways, cpu("1"), program("app", 0, 0))
		time.Sleep(time.Second)
		r.stop()
		r.edit("p", func(p *v1.Pod) { cpu("2")(&p.Spec) })
		r.start(true)
		time.Sleep(time.Second)
		r.do(func() {
			if r.resizes != 1 {
				t.Errorf("%d resizes, want 1", r.resizes)
			}
		})
	})
}

func TestAPodWithAnInfeasibleResizeReturnsAfterAReboot(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("p", v1.RestartPolicyAlways, cpu("1"), program("app", 0, 0))
		time.Sleep(time.Second)
		r.edit("p", func(p *v1.Pod) { cpu("64")(&p.Spec) })
		time.Sleep(time.Second)
		r.stop()
		r.do(func() {
			r.exit(r.containers[0], 255)
			r.sandboxes[0].State = rt.PodSandboxState_SANDBOX_NOTREADY
		})
		r.start(true)
		if c := r.after(5*time.Second, "p").ContainerStatuses[0]; !c.Ready || c.RestartCount != 1 || c.Resources.Requests.Cpu().String() != "1" {
			t.Errorf("status = %+v", c)
		}
	})
}

func TestNothingIsStoppedUntilTheAPIHasSynced(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("p", v1.RestartPolicyAlways, nil, program("app", 0, 0))
		time.Sleep(time.Second)
		r.stop()
		r.do(func() { r.store("p", nil) })
		r.start(false)
		time.Sleep(time.Hour)
		r.do(func() {
			if r.containers[0].State != rt.ContainerState_CONTAINER_RUNNING {
				t.Error("the container was stopped")
			}
			r.pool.APISynced()
		})
		time.Sleep(5 * time.Second)
		r.expectEmpty()
	})
}

func TestAnAPIPodCannotPoseAsAStaticOne(t *testing.T) {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{podspec.SourceAnnotation: podspec.SourceFile}}}
	if podspec.IsCritical((&worker{deps: &Dependencies{}}).withSource(pod)) {
		t.Error("the pod's own annotation made it critical")
	}
}

func TestTheRuntimeMayBeListedTwiceBeforeThePoolRuns(t *testing.T) {
	pool := NewPool()
	pool.SetStatic(nil)
	for range 2 {
		pool.Listed(map[types.UID]cri.ListedPod{"1": {Static: true}})
	}
	if workers := pool.allWorkers(); len(workers) > 0 {
		t.Errorf("a pool that does not run has %d workers", len(workers))
	}
}

// mirrored records the static pods that may have a mirror pod.
type mirrored struct {
	idle
	static []*v1.Pod
}

func (m *mirrored) Mirror(static, _ []*v1.Pod) { m.static = static }

func TestAStaticPodKeepsItsMirrorUntilItHasStopped(t *testing.T) {
	pool, manifests, w := NewPool(), &mirrored{}, &worker{static: true}
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "1", Annotations: map[string]string{podspec.HashAnnotation: "a"}}}
	w.snapshot.Store(&snapshot{pod: pod})
	pool.deps, pool.apiSynced, pool.static, pool.workers["1"] = &Dependencies{Manifests: manifests}, true, map[types.UID]*v1.Pod{}, w
	pool.syncMirrorPods()
	if got := manifests.static; len(got) != 1 || got[0].Annotations[podspec.HashAnnotation] != "a" || got[0].DeletionTimestamp == nil || pod.DeletionTimestamp != nil {
		t.Errorf("while it stops, got %v; want a copy that is marked as deleted", got)
	}
	delete(pool.workers, "1")
	if pool.syncMirrorPods(); len(manifests.static) > 0 {
		t.Errorf("after it has stopped, got %v", manifests.static)
	}
}

func (r *rig) staticPod() *v1.Pod {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web", UID: "1", Annotations: map[string]string{podspec.SourceAnnotation: podspec.SourceFile}},
		Spec:       v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, DNSPolicy: v1.DNSNone, Containers: []v1.Container{program("app", time.Hour, 0)}},
	}
	r.do(func() {
		// The world knows only of pods that were in the API, and wants a cause for each stop.
		r.store(pod.Name, pod.DeepCopy())
		r.store(pod.Name, nil)
		r.lives[pod.UID].edited["app"] = true
	})
	return pod
}

func TestAStaticPodCountsOnFromItsLogsIfTheRuntimeHasLostIt(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		pod := r.staticPod()
		dir := spec.PodLogDir(r.root+"/logs", pod.Namespace, pod.Name, pod.UID) + "/app"
		if err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(dir+"/4.log", nil, 0o644)); err != nil {
			t.Fatal(err)
		}
		r.agent.workers.SetStatic([]*v1.Pod{pod})
		time.Sleep(time.Minute)
		if app := r.agent.workers.Pods()[0].Status.ContainerStatuses[0]; app.State.Running == nil || app.RestartCount != 5 {
			t.Errorf("got %+v, want it running after 5 restarts", app)
		}
	})
}

func TestAStaticPodThatIsPutBackWhileItStopsCountsARestart(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		pod := r.staticPod()
		pool := r.agent.workers
		for want := range int32(3) {
			pool.SetStatic(nil)
			pool.SetStatic([]*v1.Pod{pod})
			time.Sleep(time.Minute)
			status := pool.Pods()[0].Status
			if app := status.ContainerStatuses[0]; status.Phase != v1.PodRunning || app.State.Running == nil || app.RestartCount != want {
				t.Fatalf("the pod is %s with %+v, want it running after %d restarts", status.Phase, app, want)
			}
		}
	})
}
