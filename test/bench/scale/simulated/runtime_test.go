package simulated

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func runPod(t *testing.T, r *Runtime, uid string) (sandboxID, containerID string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Join(r.root, "sys/fs/cgroup/memory", uid), 0o755); err != nil {
		t.Fatal(err)
	}
	labels := map[string]string{podLabel: uid}
	sandboxID = must(r.RunPodSandbox(t.Context(), &rt.RunPodSandboxRequest{Config: &rt.PodSandboxConfig{
		Metadata: &rt.PodSandboxMetadata{Uid: uid}, Labels: labels, Linux: &rt.LinuxPodSandboxConfig{CgroupParent: uid},
	}})).PodSandboxId
	containerID = must(r.CreateContainer(t.Context(), &rt.CreateContainerRequest{
		PodSandboxId: sandboxID, Config: &rt.ContainerConfig{Labels: labels, LogPath: uid + ".log"},
	})).ContainerId
	must(r.StartContainer(t.Context(), &rt.StartContainerRequest{ContainerId: containerID}))
	return sandboxID, containerID
}

func TestFiltersSelect(t *testing.T) {
	r := New(t.TempDir())
	sandboxA, a := runPod(t, r, "a")
	sandboxB, b := runPod(t, r, "b")
	must(r.StopPodSandbox(t.Context(), &rt.StopPodSandboxRequest{PodSandboxId: sandboxB}))
	for _, c := range []struct {
		filter *rt.ContainerFilter
		want   []string
	}{
		{nil, []string{a, b}},
		{&rt.ContainerFilter{Id: b}, []string{b}},
		{&rt.ContainerFilter{PodSandboxId: sandboxA}, []string{a}},
		{&rt.ContainerFilter{PodSandboxId: "other"}, nil},
		{&rt.ContainerFilter{LabelSelector: map[string]string{podLabel: "b"}}, []string{b}},
		{&rt.ContainerFilter{LabelSelector: map[string]string{podLabel: "b", "tier": "web"}}, nil},
		{&rt.ContainerFilter{State: &rt.ContainerStateValue{State: rt.ContainerState_CONTAINER_RUNNING}}, []string{a}},
	} {
		var got []string
		for _, listed := range must(r.ListContainers(t.Context(), &rt.ListContainersRequest{Filter: c.filter})).Containers {
			got = append(got, listed.Id)
		}
		if slices.Sort(got); !slices.Equal(got, c.want) {
			t.Errorf("filter %v: got %v, want %v", c.filter, got, c.want)
		}
	}
	ready := &rt.PodSandboxFilter{State: &rt.PodSandboxStateValue{State: rt.PodSandboxState_SANDBOX_READY}}
	if got := must(r.ListPodSandbox(t.Context(), &rt.ListPodSandboxRequest{Filter: ready})).Items; len(got) != 1 || got[0].Id != sandboxA {
		t.Errorf("the ready sandboxes are %v, want %s", got, sandboxA)
	}
}

type eventLog struct {
	grpc.ServerStream
	ctx   context.Context
	kinds []rt.ContainerEventType
}

func (l *eventLog) Context() context.Context { return l.ctx }

func (l *eventLog) Send(event *rt.ContainerEventResponse) error {
	l.kinds = append(l.kinds, event.ContainerEventType)
	return nil
}

func TestAPodsLifeIsAnnouncedAndLeavesOnlyItsLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, log := New(t.TempDir()), &eventLog{ctx: t.Context()}
		go func() { _ = r.GetContainerEvents(nil, log) }()
		synctest.Wait()
		sandboxID, id := runPod(t, r, "a")
		cgroup := filepath.Join(r.root, "sys/fs/cgroup/memory/a", id)
		must(os.Stat(cgroup))
		must(r.RemovePodSandbox(t.Context(), &rt.RemovePodSandboxRequest{PodSandboxId: sandboxID}))
		synctest.Wait()

		const created, started = rt.ContainerEventType_CONTAINER_CREATED_EVENT, rt.ContainerEventType_CONTAINER_STARTED_EVENT
		const stopped, deleted = rt.ContainerEventType_CONTAINER_STOPPED_EVENT, rt.ContainerEventType_CONTAINER_DELETED_EVENT
		if want := []rt.ContainerEventType{created, started, created, started, stopped, deleted, deleted}; !slices.Equal(log.kinds, want) {
			t.Errorf("got events %v, want %v", log.kinds, want)
		}
		must(os.Stat(filepath.Join(r.root, "a.log")))
		_, cgroupErr := os.Stat(cgroup)
		_, err := r.ContainerStatus(t.Context(), &rt.ContainerStatusRequest{ContainerId: id})
		if r.Pods() != 0 || cgroupErr == nil || status.Code(err) != codes.NotFound {
			t.Errorf("left: %d pods; of the cgroup: %v; of the container: %v", r.Pods(), cgroupErr, err)
		}
	})
}
