package devices

import (
	"context"
	"errors"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	quantity "k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"keelson/agent/resources/socket"
	"keelson/agent/resources/topology"
	"keelson/cri/spec"
	"keelson/internal/gates"
	"keelson/internal/podspec"
)

const gpu = "example.com/gpu"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, met func() bool) {
	t.Helper()
	for end := time.Now().Add(time.Minute); !met(); time.Sleep(time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

// A node fakes the dependencies of Devices, and keeps their state across restarts.
type node struct {
	*testing.T
	*Devices
	dir  string
	stop func()
	// stored is the API's Node, less what the agent publishes.
	stored v1.Node
	gates  gates.Set
	// woken has the pods whose status may have changed.
	woken sync.Map

	mu                    sync.Mutex
	active                []*v1.Pod
	containers            []*rt.Container
	refreshed             map[types.UID]bool
	capacity, allocatable v1.ResourceList
}

func newNode(t *testing.T) *node {
	// The path of a socket must be shorter than t.TempDir's can be.
	dir, err := os.MkdirTemp("", "devices")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	return &node{T: t, dir: dir, refreshed: map[types.UID]bool{}}
}

func (n *node) load() {
	d, err := New(Options{
		Dir: n.dir, Nodes: topology.MaskOf(0, 1), Pods: n, Metrics: prometheus.NewRegistry(),
		Containers: func(context.Context) ([]*rt.Container, error) { return n.containers, nil },
		Node:       n, Gates: n.gates,
		StatusChanged: func(uid types.UID) { n.woken.Store(uid, true) },
		PatchNodeResources: func(_ context.Context, amounts v1.ResourceList) error {
			maps.Copy(n.stored.Status.Capacity, amounts)
			return nil
		},
	})
	must(n.T, err)
	n.Devices = d
}

func (n *node) start() *node {
	n.load()
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- n.Devices.Run(ctx) }()
	n.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; !errors.Is(err, context.Canceled) {
			n.Errorf("Run: %v", err)
		}
	})
	n.Cleanup(n.stop)
	n.Pods()
	return n
}

func (n *node) Current() *v1.Node { return &n.stored }

func (n *node) Synced() <-chan struct{} {
	synced := make(chan struct{})
	close(synced)
	return synced
}

func (n *node) SetDevices(capacity, allocatable v1.ResourceList) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.capacity, n.allocatable = capacity, allocatable
}

func (n *node) Active() []*v1.Pod {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.active
}

func (n *node) Refresh(uid types.UID) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.refreshed[uid] = true
}

func (n *node) offers(name v1.ResourceName, capacity, allocatable int64) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	has, listed := n.capacity[name]
	free := n.allocatable[name]
	return listed && has.Value() == capacity && free.Value() == allocatable
}

func container(name string, gpus int64) v1.Container {
	return v1.Container{Name: name, Resources: v1.ResourceRequirements{Limits: v1.ResourceList{gpu: *quantity.NewQuantity(gpus, quantity.DecimalSI)}}}
}

// admit adds a pod with one container, main.
func (n *node) admit(name string, gpus int64) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}, Spec: v1.PodSpec{Containers: []v1.Container{container("main", gpus)}}}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.active = append(n.active, pod)
	return pod
}

func (n *node) assign(pod *v1.Pod) error {
	err := n.Ready(pod)
	for c := range podspec.Containers(pod) {
		if err == nil {
			err = n.Allocate(n.Context(), pod, c, topology.Hint{})
		}
	}
	return err
}

// create makes a container in the runtime, and returns the devices that its environment names.
func (n *node) create(pod *v1.Pod, name string) string {
	n.Helper()
	c, _ := podspec.Container(pod, name)
	config := &rt.ContainerConfig{}
	must(n.T, n.Apply(n.Context(), pod, c, config))
	n.containers = append(n.containers, &rt.Container{Annotations: config.Annotations})
	return spec.EnvMap(config.Envs)["GPUS"]
}

func (n *node) run(pod *v1.Pod) string {
	n.Helper()
	must(n.T, n.assign(pod))
	return n.create(pod, "main")
}

type fakePlugin struct {
	api.UnimplementedDevicePluginServer
	server *grpc.Server
	lists  chan []*api.Device
	// silent keeps the first list back.
	silent   bool
	prefer   []string
	preStart chan []string
	// allocate, if set, comes before each allocation.
	allocate func(context.Context) error
}

func healthy(ids ...string) (list []*api.Device) {
	for _, id := range ids {
		list = append(list, &api.Device{ID: id, Health: api.Healthy})
	}
	return list
}

// plug starts a plugin, which registers as real ones do, and waits until the node offers its devices.
func (n *node) plug(p *fakePlugin, name v1.ResourceName, ids ...string) *fakePlugin {
	n.Helper()
	connection, err := socket.Dial(filepath.Join(n.dir, "kubelet.sock"))
	must(n.T, err)
	defer func() { _ = connection.Close() }()
	// Any answer shows that the old sockets have been removed.
	register := func(request *api.RegisterRequest) error {
		_, err := api.NewRegistrationClient(connection).Register(n.Context(), request, grpc.WaitForReady(true))
		return err
	}
	if err := register(&api.RegisterRequest{Version: api.Version, ResourceName: "gpu"}); err == nil {
		n.Fatal("a resource with no domain was accepted")
	}
	dir, err := os.MkdirTemp(n.dir, "")
	must(n.T, err)
	listener, err := net.Listen("unix", dir+".sock")
	must(n.T, err)
	p.server, p.lists = grpc.NewServer(), make(chan []*api.Device, 1)
	if !p.silent {
		p.lists <- healthy(ids...)
	}
	api.RegisterDevicePluginServer(p.server, p)
	go func() { _ = p.server.Serve(listener) }()
	n.Cleanup(p.server.Stop)
	must(n.T, register(&api.RegisterRequest{Version: api.Version, ResourceName: string(name), Endpoint: filepath.Base(dir) + ".sock"}))
	eventually(n.T, "the plugin's devices", func() bool { return n.offers(name, int64(len(ids)), int64(len(ids))) })
	return p
}

func (p *fakePlugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return &api.DevicePluginOptions{PreStartRequired: p.preStart != nil, GetPreferredAllocationAvailable: p.prefer != nil}, nil
}

func (p *fakePlugin) ListAndWatch(_ *api.Empty, stream api.DevicePlugin_ListAndWatchServer) error {
	for {
		select {
		case <-stream.Context().Done():
			return nil
		case list := <-p.lists:
			if err := stream.Send(&api.ListAndWatchResponse{Devices: list}); err != nil {
				return err
			}
		}
	}
}

func (p *fakePlugin) GetPreferredAllocation(context.Context, *api.PreferredAllocationRequest) (*api.PreferredAllocationResponse, error) {
	return &api.PreferredAllocationResponse{ContainerResponses: []*api.ContainerPreferredAllocationResponse{{DeviceIDs: p.prefer}}}, nil
}

func (p *fakePlugin) Allocate(ctx context.Context, request *api.AllocateRequest) (*api.AllocateResponse, error) {
	if p.allocate != nil {
		if err := p.allocate(ctx); err != nil {
			return nil, err
		}
	}
	return &api.AllocateResponse{ContainerResponses: []*api.ContainerAllocateResponse{{
		Envs: map[string]string{"GPUS": strings.Join(request.ContainerRequests[0].DevicesIds, ",")},
	}}}, nil
}

func (p *fakePlugin) PreStartContainer(_ context.Context, request *api.PreStartContainerRequest) (*api.PreStartContainerResponse, error) {
	p.preStart <- request.DevicesIds
	return &api.PreStartContainerResponse{}, nil
}
