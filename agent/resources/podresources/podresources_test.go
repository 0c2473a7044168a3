package podresources

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
	alpha "k8s.io/kubelet/pkg/apis/podresources/v1alpha1"

	"keelson/agent/resources/socket"
)

// machine runs one pod, each of whose containers has a device of its own name and CPU 3.
type machine struct{}

func (machine) Active() []*v1.Pod {
	return []*v1.Pod{{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"}, Spec: v1.PodSpec{
		InitContainers: []v1.Container{{Name: "init"}, {Name: "sidecar", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}},
		Containers:     []v1.Container{{Name: "app"}},
	}}}
}

func (machine) Refresh(types.UID) {}

func device(id string) []*api.ContainerDevices {
	return []*api.ContainerDevices{{DeviceIds: []string{id}}}
}

func (machine) Held(_ types.UID, c *v1.Container) []*api.ContainerDevices { return device(c.Name) }
func (machine) Allocatable() []*api.ContainerDevices                      { return device("spare") }

type pinned struct{}

func (pinned) Held(types.UID, string) ([]int64, []*api.ContainerMemory) { return []int64{3}, nil }
func (pinned) Allocatable() ([]int64, []*api.ContainerMemory)           { return []int64{2, 3}, nil }

func newServer(path string) *Server {
	return New(path, Sources{Pods: machine{}, Devices: machine{}, Pinned: pinned{}}, prometheus.NewRegistry())
}

func TestAClientSeesTheContainersThatKeepRunning(t *testing.T) {
	// The path of a socket must be shorter than t.TempDir's can be.
	dir, err := os.MkdirTemp("", "pods")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	path := filepath.Join(dir, "pod-resources", "kubelet.sock")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() { defer cancel(); _ = newServer(path).Run(ctx) }()
	connection, err := socket.Dial(path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = connection.Close() }()
	client := api.NewPodResourcesListerClient(connection)

	pod := &api.PodResources{Namespace: "shop", Name: "web", Containers: []*api.ContainerResources{
		{Name: "sidecar", Devices: device("sidecar"), CpuIds: []int64{3}}, {Name: "app", Devices: device("app"), CpuIds: []int64{3}},
	}}
	list, err := client.List(ctx, &api.ListPodResourcesRequest{}, grpc.WaitForReady(true))
	if !proto.Equal(list, &api.ListPodResourcesResponse{PodResources: []*api.PodResources{pod}}) {
		t.Errorf("List: %v, %v", list, err)
	}
	if got, err := client.Get(ctx, &api.GetPodResourcesRequest{PodNamespace: "shop", PodName: "web"}); !proto.Equal(got.GetPodResources(), pod) {
		t.Errorf("Get: %v, %v", got, err)
	}
	if got, err := client.Get(ctx, &api.GetPodResourcesRequest{PodNamespace: "other", PodName: "web"}); err == nil {
		t.Errorf("Get found %v in the wrong namespace", got)
	}
	all, err := client.GetAllocatableResources(ctx, &api.AllocatableResourcesRequest{})
	if !proto.Equal(all, &api.AllocatableResourcesResponse{Devices: device("spare"), CpuIds: []int64{2, 3}}) {
		t.Errorf("GetAllocatableResources: %v, %v", all, err)
	}
	old, err := alpha.NewPodResourcesListerClient(connection).List(ctx, &alpha.ListPodResourcesRequest{})
	if !proto.Equal(old, &alpha.ListPodResourcesResponse{PodResources: []*alpha.PodResources{{Namespace: "shop", Name: "web", Containers: []*alpha.ContainerResources{
		{Name: "app", Devices: []*alpha.ContainerDevices{{DeviceIds: []string{"app"}}}},
	}}}}) {
		t.Errorf("List of v1alpha1: %v, %v", old, err)
	}
}

func TestAFloodOfCallsIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer("")
		for call := range burst + 1 {
			if _, err := s.List(t.Context(), nil); (status.Code(err) == codes.ResourceExhausted) != (call == burst) {
				t.Errorf("call %d: %v", call, err)
			}
		}
	})
}
