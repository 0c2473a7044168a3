package dra

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"
	api "k8s.io/kubelet/pkg/apis/dra/v1"
	beta "k8s.io/kubelet/pkg/apis/dra/v1beta1"

	"keelson/internal/gates"
)

const driverName = "gpu.example.com"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("-want +got:\n%s", diff)
	}
}

func fails(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error that says %q", err, text)
	}
}

// A node fakes the dependencies of Claims, with one claim in the API, and keeps their state across restarts.
type node struct {
	*testing.T
	*Claims
	dir        string
	object     *resourcev1.ResourceClaim
	containers []*rt.Container
	refreshed  chan types.UID
	registry   *prometheus.Registry
	gates      gates.Set
	// woken has the pods whose status may have changed.
	woken sync.Map
}

func newNode(t *testing.T) *node {
	// The path of a socket must be shorter than t.TempDir's can be.
	dir, err := os.MkdirTemp("", "dra")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	n := &node{T: t, dir: dir, refreshed: make(chan types.UID, 16), object: &resourcev1.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "gpu", UID: "claim-uid"},
		Status: resourcev1.ResourceClaimStatus{Allocation: &resourcev1.AllocationResult{Devices: resourcev1.DeviceAllocationResult{
			Results: []resourcev1.DeviceRequestAllocationResult{{Driver: driverName}},
		}}},
	}}
	return n.start()
}

func (n *node) start() *node {
	n.registry = prometheus.NewRegistry()
	refreshed := n.refreshed
	c, err := New(Options{
		Dir: n.dir, Metrics: n.registry, Refresh: func(uid types.UID) { refreshed <- uid },
		Gates: n.gates, StatusChanged: func(uid types.UID) { n.woken.Store(uid, true) },
		Containers: func(context.Context) ([]*rt.Container, error) { return n.containers, nil },
		Claim: func(context.Context, string, string) (*resourcev1.ResourceClaim, error) {
			if n.object == nil {
				return nil, errors.New("the API is away")
			}
			return n.object, nil
		},
	})
	must(n.T, err)
	must(n.T, c.rebuild(n.Context()))
	n.Cleanup(c.Drivers.closeAll)
	n.Claims = c
	return n
}

// pod returns a pod for which the claim is reserved.
func (n *node) pod(name string) *v1.Pod {
	n.object.Status.ReservedFor = append(n.object.Status.ReservedFor, resourcev1.ResourceClaimConsumerReference{UID: types.UID(name)})
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(name)},
		Spec:       v1.PodSpec{ResourceClaims: []v1.PodResourceClaim{{Name: "entry", ResourceClaimName: new("gpu")}}},
	}
}

// create makes a container in the runtime, and returns its CDI devices.
func (n *node) create(pod *v1.Pod, uses ...v1.ResourceClaim) (names []string) {
	n.Helper()
	config := &rt.ContainerConfig{Annotations: map[string]string{}}
	must(n.T, n.Apply(n.Context(), pod, &v1.Container{Resources: v1.ResourceRequirements{Claims: uses}}, config))
	n.containers = append(n.containers, &rt.Container{Annotations: config.Annotations})
	for _, d := range config.CDIDevices {
		names = append(names, d.Name)
	}
	return names
}

type fakeDriver struct {
	api.UnimplementedDRAPluginServer
	healthapi.UnimplementedDRAResourceHealthServer
	endpoint string
	server   *grpc.Server
	// health takes the messages of the health stream.
	health chan []*healthapi.DeviceHealth

	mu       sync.Mutex
	prepared sets.Set[string]
	calls    int
	problem  string
}

// plug starts a driver that offers a version of the DRA service, and any versions of the health service.
func (n *node) plug(service string, health ...string) *fakeDriver {
	dir, err := os.MkdirTemp(n.dir, "")
	must(n.T, err)
	d := &fakeDriver{endpoint: filepath.Join(dir, "dra.sock"), prepared: sets.New[string](), health: make(chan []*healthapi.DeviceHealth)}
	listener, err := net.Listen("unix", d.endpoint)
	must(n.T, err)
	server := grpc.NewServer()
	if service == api.DRAPluginService {
		api.RegisterDRAPluginServer(server, d)
	} else {
		beta.RegisterDRAPluginServer(server, beta.V1ServerWrapper{DRAPluginServer: d})
	}
	for _, version := range health {
		description := healthapi.DRAResourceHealth_ServiceDesc
		description.ServiceName = version
		server.RegisterService(&description, d)
	}
	d.server = server
	go func() { _ = server.Serve(listener) }()
	n.Cleanup(server.Stop)
	must(n.T, n.Drivers.Register(n.Context(), driverName, d.endpoint, append(health, service)))
	return d
}

func (d *fakeDriver) NodeWatchResources(_ *healthapi.NodeWatchResourcesRequest, stream healthapi.DRAResourceHealth_NodeWatchResourcesServer) error {
	for {
		select {
		case <-stream.Context().Done():
			return nil
		case devices := <-d.health:
			if err := stream.Send(&healthapi.NodeWatchResourcesResponse{Devices: devices}); err != nil {
				return err
			}
		}
	}
}

// state returns how many claims are prepared, and how many calls were made.
func (d *fakeDriver) state() [2]int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return [2]int{len(d.prepared), d.calls}
}

func (d *fakeDriver) complain(problem string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.problem = problem
}

func (d *fakeDriver) NodePrepareResources(_ context.Context, request *api.NodePrepareResourcesRequest) (*api.NodePrepareResourcesResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	uid := request.Claims[0].Uid
	d.calls++
	d.prepared.Insert(uid)
	return &api.NodePrepareResourcesResponse{Claims: map[string]*api.NodePrepareResourceResponse{uid: {Error: d.problem, Devices: []*api.Device{
		{DeviceName: "a", RequestNames: []string{"first"}, CdiDeviceIds: []string{"a"}},
		{DeviceName: "b", ShareId: new("share"), RequestNames: []string{"second/large"}, CdiDeviceIds: []string{"b"}},
		{DeviceName: "common", CdiDeviceIds: []string{"common"}},
	}}}}, nil
}

func (d *fakeDriver) NodeUnprepareResources(_ context.Context, request *api.NodeUnprepareResourcesRequest) (*api.NodeUnprepareResourcesResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	uid := request.Claims[0].Uid
	d.calls++
	if d.problem == "" {
		d.prepared.Delete(uid)
	}
	return &api.NodeUnprepareResourcesResponse{Claims: map[string]*api.NodeUnprepareResourceResponse{uid: {Error: d.problem}}}, nil
}
