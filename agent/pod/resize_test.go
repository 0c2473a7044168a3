package pod

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/plan"
	"keelson/agent/pod/status"
	"keelson/agent/resources/sizes"
	"keelson/internal/podspec"
)

func (fakeRuntime) UpdatePodSandboxResources(context.Context, *rt.UpdatePodSandboxResourcesRequest, ...grpc.CallOption) (*rt.UpdatePodSandboxResourcesResponse, error) {
	return nil, grpcstatus.Error(codes.Unimplemented, "an older runtime")
}

// podLevelCPU gives a pod CPUs that its containers share.
func podLevelCPU(amount string) func(*v1.PodSpec) {
	return func(spec *v1.PodSpec) {
		list := v1.ResourceList{v1.ResourceCPU: resource.MustParse(amount)}
		spec.Resources = &v1.ResourceRequirements{Requests: list, Limits: list}
		spec.Containers[0].Resources = v1.ResourceRequirements{}
	}
}

// expectPodLevel checks pod p's CPUs in its status, its cgroup and its newest container.
func (r *rig) expectPodLevel(cpus int64, condition v1.PodConditionType) v1.PodStatus {
	r.t.Helper()
	shown := r.after(20*time.Second, "p")
	for _, kind := range []v1.PodConditionType{v1.PodResizePending, v1.PodResizeInProgress} {
		if (podspec.Condition(shown.Conditions, kind) != nil) != (kind == condition) {
			r.t.Errorf("the conditions are %+v, want %q", shown.Conditions, condition)
		}
	}
	r.do(func() {
		newest := r.containers[len(r.containers)-1]
		if got := shown.Resources.Limits.Cpu().Value(); got != cpus || newest.shares != cpus*1024 {
			r.t.Errorf("the status has %d CPUs and the container %d shares, want %d CPUs", got, newest.shares, cpus)
		}
		for _, cgroup := range r.cgroups {
			if got := podspec.Limit(cgroup, v1.ResourceCPU).Value(); got != cpus {
				r.t.Errorf("the cgroup has %d CPUs, want %d", got, cpus)
			}
		}
	})
	return *shown.DeepCopy()
}

func TestAResizeAtPodLevelReachesTheContainersThatInherit(t *testing.T) {
	for policy, restarts := range map[v1.ResourceResizeRestartPolicy]int32{v1.NotRequired: 0, v1.RestartContainer: 2} {
		simulate(t, 1, func(t *testing.T, r *rig) {
			app := program("app", 0, 0)
			app.ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceCPU, RestartPolicy: policy}}
			r.create("p", v1.RestartPolicyAlways, podLevelCPU("1"), app)
			r.expectPodLevel(1, "")
			r.edit("p", func(p *v1.Pod) { podLevelCPU("2")(&p.Spec) })
			r.expectPodLevel(2, "")
			r.stop()
			r.start(true)
			r.expectPodLevel(2, "")
			r.stop()
			r.edit("p", func(p *v1.Pod) { podLevelCPU("1")(&p.Spec) })
			r.start(true)
			if got := r.expectPodLevel(1, "").ContainerStatuses[0].RestartCount; got != restarts {
				t.Errorf("under %s, %d restarts, want %d", policy, got, restarts)
			}
		})
	}
}

func TestAResizeAtPodLevelThatWaitsOutlivesARestart(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.create("p", v1.RestartPolicyAlways, podLevelCPU("2"), program("app", 0, 0))
		r.expectPodLevel(2, "")
		r.edit("p", func(p *v1.Pod) { podLevelCPU("64")(&p.Spec) })
		for range 2 {
			if got := r.expectPodLevel(2, v1.PodResizePending).AllocatedResources; got.Cpu().Value() != 2 {
				t.Errorf("allocated are %v", got)
			}
			r.stop()
			r.start(true)
		}
		r.expectPodLevel(2, v1.PodResizePending)
		r.edit("p", func(p *v1.Pod) { podLevelCPU("1")(&p.Spec) })
		r.expectPodLevel(1, "")
		r.do(func() { r.cgroupFault = errors.New("read-only file system") })
		r.edit("p", func(p *v1.Pod) { podLevelCPU("2")(&p.Spec) })
		r.expectPodLevel(1, v1.PodResizeInProgress)
		r.do(func() { r.cgroupFault = nil })
		r.expectPodLevel(2, "")
	})
}

func TestInheritedLimitsAreCheckpointedOnlyForAStockThatExpectsThem(t *testing.T) {
	s := &plan.State{Admitted: true, Pod: &v1.Pod{Spec: v1.PodSpec{InitContainers: []v1.Container{{Name: "init"}}, Containers: []v1.Container{{Name: "app"}}}}}
	podLevelCPU("2")(&s.Pod.Spec)
	for withInherited, want := range map[bool]int64{true: 2, false: 0} {
		checkpoints, err := sizes.Open(t.TempDir())
		if err != nil {
			t.Fatal(err)
		}
		checkpointSizes(s, checkpoints, withInherited)
		_, podLevel := checkpoints.Recorded("", "")
		allocated, actuated := checkpoints.Recorded("", "init")
		if podLevel.Limits.Cpu().Value() != 2 || len(allocated.Limits) > 0 || actuated.Limits.Cpu().Value() != want {
			t.Errorf("the pod has %v; the container is allocated %v and has %v, want %d CPUs", podLevel, allocated, actuated, want)
		}
	}
}

func TestEachStageOfAResizeIsReportedOnce(t *testing.T) {
	sized := func(amount string) *v1.Pod {
		pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "app"}}}}
		cpu(amount)(&pod.Spec)
		return pod
	}
	small, large := sized("1"), sized("2")
	recorder, registry := record.NewFakeRecorder(10), prometheus.NewRegistry()
	reporter := resizeReporter{events: actions.Events{EventRecorder: recorder}, metrics: newResizeMetrics(registry)}
	granted := status.Resize{Desired: large, GrantedAfter: "pod_terminated"}
	for _, step := range []struct {
		pod      *v1.Pod
		resize   status.Resize
		progress []v1.PodCondition
		event    string
		// counted is a metric that must now be 1.
		counted string
	}{
		{small, status.Resize{Desired: small}, nil, "", "level_resources_admission_total"},
		{small, status.Resize{Desired: large, Reason: v1.PodReasonDeferred}, nil, "Warning ResizeDeferred", "pending_resizes"},
		{large, granted, []v1.PodCondition{{Type: v1.PodResizeInProgress}}, "Normal ResizeStarted", "in_progress_resizes"},
		{large, granted, []v1.PodCondition{{Type: v1.PodResizeInProgress, Message: "no"}}, "Warning ResizeError", "deferred_accepted_resizes_total"},
		{large, granted, nil, "Normal ResizeCompleted", "deferred_accepted_resizes_total"},
	} {
		for range 2 {
			reporter.report(&plan.State{Admitted: true, Pod: step.pod, Last: v1.PodStatus{Conditions: step.progress}}, step.resize)
		}
		if step.event != "" && (len(recorder.Events) != 1 || !strings.HasPrefix(<-recorder.Events, step.event)) || len(recorder.Events) > 0 {
			t.Fatalf("the events are not just %q", step.event)
		}
		if got := totals(t, registry, "kubelet_pod_"+step.counted); got != 1 {
			t.Errorf("after %q, %s is %v", step.event, step.counted, got)
		}
	}
	if got := totals(t, registry, "kubelet_pod_pending_resizes", "kubelet_pod_in_progress_resizes"); got != 0 {
		t.Errorf("%v resizes are left", got)
	}
	if got := totals(t, registry, "kubelet_container_requested_resizes_total"); got != 1 {
		t.Errorf("%v resizes were requested", got)
	}
}

// totals adds up all series of some counters and gauges.
func totals(t *testing.T, registry *prometheus.Registry, names ...string) (sum float64) {
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	for _, family := range families {
		for _, series := range family.GetMetric() {
			if slices.Contains(names, family.GetName()) {
				sum += series.GetCounter().GetValue() + series.GetGauge().GetValue()
			}
		}
	}
	return sum
}
