// Package podresources serves the kubelet's pod-resources gRPC API, from which programs on the
// node, such as GPU exporters and network plugins, learn which container has which hardware.
package podresources

import (
	"context"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
	alpha "k8s.io/kubelet/pkg/apis/podresources/v1alpha1"

	"keelson/agent/resources/dra"
	"keelson/agent/resources/socket"
	"keelson/agent/resources/topology"
	"keelson/internal/podspec"
)

// Stock's rate limit, shared by all clients.
const (
	callsPerSecond = 100
	burst          = 10
)

// Devices reports the devices of device plugins.
type Devices interface {
	Held(uid types.UID, c *v1.Container) []*api.ContainerDevices
	Allocatable() []*api.ContainerDevices
}

// Pinned reports exclusive CPUs and the memory that is pinned to NUMA nodes.
type Pinned interface {
	Held(uid types.UID, container string) (cpus []int64, memory []*api.ContainerMemory)
	Allocatable() (cpus []int64, memory []*api.ContainerMemory)
}

// Sources supply the responses. Claims is nil on a node with no API server.
type Sources struct {
	Pods    topology.Pods
	Devices Devices
	Claims  *dra.Claims
	Pinned  Pinned
}

// A Server serves the API on one Unix socket.
type Server struct {
	api.UnimplementedPodResourcesListerServer
	sources                                     Sources
	path                                        string
	limiter                                     *rate.Limiter
	calls, lists, gets, getErrors, allocatables *prometheus.CounterVec
}

// New returns a server for the socket at path.
func New(path string, sources Sources, metrics prometheus.Registerer) *Server {
	counter := func(name, help string) *prometheus.CounterVec {
		return promauto.With(metrics).NewCounterVec(
			prometheus.CounterOpts{Name: "kubelet_pod_resources_endpoint_" + name, Help: help}, []string{"server_api_version"})
	}
	return &Server{
		sources: sources, path: path, limiter: rate.NewLimiter(callsPerSecond, burst),
		calls:        counter("requests_total", "Calls to the pod-resources API."),
		lists:        counter("requests_list", "Calls to List."),
		gets:         counter("requests_get", "Calls to Get."),
		getErrors:    counter("errors_get", "Calls to Get that failed."),
		allocatables: counter("requests_get_allocatable", "Calls to GetAllocatableResources."),
	}
}

// Run serves until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	server := grpc.NewServer()
	api.RegisterPodResourcesListerServer(server, s)
	alpha.RegisterPodResourcesListerServer(server, alphaServer{server: s})
	return socket.Serve(ctx, server, s.path)
}

// admit applies the rate limit to a call of either version of the API, and counts it.
func (s *Server) admit(version string) error {
	if !s.limiter.Allow() {
		return status.Error(codes.ResourceExhausted, "rejected by rate limit")
	}
	s.calls.WithLabelValues(version).Inc()
	return nil
}

func (s *Server) beginCall(kind *prometheus.CounterVec) error {
	err := s.admit("v1")
	if err == nil {
		kind.WithLabelValues("v1").Inc()
	}
	return err
}

// List describes every pod that has not ended.
func (s *Server) List(context.Context, *api.ListPodResourcesRequest) (*api.ListPodResourcesResponse, error) {
	if err := s.beginCall(s.lists); err != nil {
		return nil, err
	}
	reply := &api.ListPodResourcesResponse{}
	for _, pod := range s.sources.Pods.Active() {
		reply.PodResources = append(reply.PodResources, s.describe(pod))
	}
	return reply, nil
}

// Get describes one pod.
func (s *Server) Get(_ context.Context, request *api.GetPodResourcesRequest) (*api.GetPodResourcesResponse, error) {
	if err := s.beginCall(s.gets); err != nil {
		return nil, err
	}
	var found *v1.Pod
	for _, pod := range s.sources.Pods.Active() {
		// A pod may still be stopping when another has taken its name.
		if pod.Namespace == request.PodNamespace && pod.Name == request.PodName && (found == nil || pod.CreationTimestamp.After(found.CreationTimestamp.Time)) {
			found = pod
		}
	}
	if found == nil {
		s.getErrors.WithLabelValues("v1").Inc()
		return nil, fmt.Errorf("pod %s in namespace %s not found", request.PodName, request.PodNamespace)
	}
	return &api.GetPodResourcesResponse{PodResources: s.describe(found)}, nil
}

// GetAllocatableResources lists everything that can be allocated to containers, whether or not it is.
func (s *Server) GetAllocatableResources(context.Context, *api.AllocatableResourcesRequest) (*api.AllocatableResourcesResponse, error) {
	if err := s.beginCall(s.allocatables); err != nil {
		return nil, err
	}
	cpus, memory := s.sources.Pinned.Allocatable()
	return &api.AllocatableResourcesResponse{Devices: s.sources.Devices.Allocatable(), CpuIds: cpus, Memory: memory}, nil
}

func (s *Server) describe(pod *v1.Pod) *api.PodResources {
	described := &api.PodResources{Namespace: pod.Namespace, Name: pod.Name}
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Sidecar && role != podspec.App {
			continue
		}
		item := &api.ContainerResources{Name: c.Name, Devices: s.sources.Devices.Held(pod.UID, c)}
		item.CpuIds, item.Memory = s.sources.Pinned.Held(pod.UID, c.Name)
		if s.sources.Claims != nil {
			item.DynamicResources = s.sources.Claims.Held(pod, c)
		}
		described.Containers = append(described.Containers, item)
	}
	return described
}
