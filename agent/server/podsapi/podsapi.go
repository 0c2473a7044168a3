// Package podsapi serves the node's pods, with their local status, to programs on the node: the gRPC service Pods, on a
// Unix socket. It answers without the API server.
package podsapi

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"keelson/agent/resources/socket"
	"keelson/internal/gates"
	"keelson/internal/wake"
)

// All callers share this limit on calls.
const (
	callsPerSecond = 100
	callBurst      = 10
)

// A Server serves the pods that Update gives it.
type Server struct {
	api.UnimplementedPodsServer
	store
	path    string
	gates   gates.Set
	synced  <-chan struct{}
	limiter *rate.Limiter
	metrics metrics
}

// New returns a server that refuses calls until synced is closed, since its list may lack pods before that.
func New(rootDir string, set gates.Set, synced <-chan struct{}, registry prometheus.Registerer) *Server {
	return &Server{
		store: newStore(), path: filepath.Join(rootDir, "pods-api", "pods-api.sock"), gates: set, synced: synced,
		limiter: rate.NewLimiter(callsPerSecond, callBurst), metrics: newMetrics(registry),
	}
}

// Run serves whenever the gate is on, until ctx ends. A socket that cannot be opened does not stop the node.
func (s *Server) Run(ctx context.Context) error {
	for retry := wake.Backoff(time.Second, 5*time.Minute); ctx.Err() == nil; {
		if !s.await(ctx, true) {
			break
		}
		serving, stop := context.WithCancel(ctx)
		go func() { s.await(serving, false); stop() }()
		server := grpc.NewServer()
		api.RegisterPodsServer(server, s)
		if err := socket.Serve(serving, server, s.path); serving.Err() == nil {
			slog.Warn("Cannot serve the Pods API; retrying", "err", err)
			wake.Sleep(serving, retry.Step(), nil)
		}
		stop()
	}
	return nil
}

// await waits until the gate has a value, and returns false if ctx ends first. While the gate is off there is no socket.
func (s *Server) await(ctx context.Context, want bool) bool {
	for {
		changed := s.gates.Changed()
		if s.gates.On("PodsAPI") == want {
			return true
		}
		if want {
			if err := os.Remove(s.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				slog.Warn("Cannot remove the socket of the Pods API", "err", err)
			}
		}
		if !wake.Await(ctx, changed) {
			return false
		}
	}
}

func (s *Server) admit() error {
	if !s.limiter.Allow() {
		return status.Error(codes.ResourceExhausted, "rejected by rate limit")
	}
	select {
	case <-s.synced:
		return nil
	default:
		// Clients match this message, which is stock's.
		return status.Error(codes.FailedPrecondition, "Kubelet is initializing")
	}
}

// ListPods returns every pod, in the order of their UIDs.
func (s *Server) ListPods(context.Context, *api.ListPodsRequest) (_ *api.ListPodsResponse, err error) {
	defer func() { s.metrics.count(s.metrics.lists, err) }()
	if err := s.admit(); err != nil {
		return nil, err
	}
	reply := &api.ListPodsResponse{}
	for _, pod := range s.list() {
		data, err := pod.Marshal()
		if err != nil {
			return nil, err
		}
		reply.Pods = append(reply.Pods, data)
	}
	return reply, nil
}

// GetPod returns one pod.
func (s *Server) GetPod(_ context.Context, request *api.GetPodRequest) (_ *api.GetPodResponse, err error) {
	defer func() { s.metrics.count(s.metrics.gets, err) }()
	if err := s.admit(); err != nil {
		return nil, err
	}
	pod := s.get(types.UID(request.PodUID))
	if pod == nil {
		return nil, status.Errorf(codes.NotFound, "pod with UID %.64s not found", request.PodUID)
	}
	data, err := pod.Marshal()
	return &api.GetPodResponse{Pod: data}, err
}
