// Package server serves the kubelet's ports: the authenticated kubelet API (10250), the local health check (10248) and
// the optional read-only port.
package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/config"
	"keelson/cri"
	"keelson/cri/logs"
	"keelson/internal/kube"
	"keelson/internal/zpages"
)

// Pods are the pods of this node, each with its current, local status.
type Pods interface {
	Pods() []*v1.Pod
	Pod(namespace, name string) (*v1.Pod, bool)
	SandboxID(uid types.UID) (string, bool)
	// Containers returns the pod's container instances in the runtime, newest first.
	Containers(uid types.UID) []*cri.Container
}

// Runtime is the part of CRI that the routes use.
type Runtime interface {
	logs.Containers
	ListPodSandbox(ctx context.Context, in *rt.ListPodSandboxRequest, opts ...grpc.CallOption) (*rt.ListPodSandboxResponse, error)
	ListContainers(ctx context.Context, in *rt.ListContainersRequest, opts ...grpc.CallOption) (*rt.ListContainersResponse, error)
	ExecSync(ctx context.Context, in *rt.ExecSyncRequest, opts ...grpc.CallOption) (*rt.ExecSyncResponse, error)
	Exec(ctx context.Context, in *rt.ExecRequest, opts ...grpc.CallOption) (*rt.ExecResponse, error)
	Attach(ctx context.Context, in *rt.AttachRequest, opts ...grpc.CallOption) (*rt.AttachResponse, error)
	CheckpointContainer(ctx context.Context, in *rt.CheckpointContainerRequest, opts ...grpc.CallOption) (*rt.CheckpointContainerResponse, error)
	PortForward(ctx context.Context, in *rt.PortForwardRequest, opts ...grpc.CallOption) (*rt.PortForwardResponse, error)
}

// A Server serves the kubelet's ports.
type Server struct {
	Options
	auth     *authFilter
	tls      *tls.Config
	logs     *logs.Reader
	streams  http.RoundTripper
	gzip     gzipFilter
	slis     *zpages.SLIs
	probes   *prometheus.Registry
	requests requestMetrics
	// webSockets counts the sessions that are translated.
	webSockets *prometheus.CounterVec
	// nodeLogs is the folder that /logs serves.
	nodeLogs string
}

type Options struct {
	Config *config.Config
	// Client is nil on a node without an API server.
	Client       *kube.Client
	Runtime      Runtime
	Pods         Pods
	Healthy      func() error
	Metrics      *prometheus.Registry
	Usage        Usage
	ProbeMetrics prometheus.Collector
	// Why serves `kubectl keelson`. Its responses quote logs, so it needs the same authorization as they do.
	Why http.Handler
}

// New validates the settings, and loads or generates the serving certificate. It opens no port.
func New(o Options) (s *Server, err error) {
	o.Metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	s = &Server{Options: o, logs: logs.NewReader(o.Runtime), streams: streamTransport(), slis: zpages.NewSLIs(), nodeLogs: "/var/log"}
	s.probes, s.requests = zpages.NewRegistry(o.ProbeMetrics), newRequestMetrics(o.Metrics)
	s.webSockets = promauto.With(o.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "kubelet_websocket_streaming_requests_total", Help: "Requests for exec, attach and port-forward in kubectl's WebSocket protocols.",
	}, []string{"subresource"})
	if !*o.Config.EnableServer {
		return s, nil
	}
	if s.auth, err = newAuthFilter(o.Config, o.Client); err != nil {
		return nil, err
	}
	s.tls, err = servingTLS(o.Config, s.auth.clientCAs)
	return s, err
}

// A port is a listen address and its handler.
type port struct {
	name, host string
	number     int32
	handler    http.Handler
	// tls is nil for plain HTTP.
	tls *tls.Config
}

func (s *Server) ports() []port {
	var ports []port
	if *s.Config.EnableServer {
		ports = append(ports, port{"kubelet API", s.Config.Address, s.Config.Port, s.requests.wrap("readwrite", s.auth.wrap(s.allRoutes())), s.tls})
	}
	if s.Config.ReadOnlyPort > 0 {
		ports = append(ports, port{"read-only API", s.Config.Address, s.Config.ReadOnlyPort, s.requests.wrap("readonly", s.readOnlyRoutes()), nil})
	}
	if *s.Config.HealthzPort > 0 {
		ports = append(ports, port{"health check", s.Config.HealthzBindAddress, *s.Config.HealthzPort, s.healthRoutes(), nil})
	}
	return ports
}

// Run serves until ctx ends or a port fails.
func (s *Server) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.logs.Run(ctx) })
	for _, p := range s.ports() {
		group.Go(func() error {
			listener, err := net.Listen("tcp", net.JoinHostPort(p.host, strconv.Itoa(int(p.number))))
			if err == nil {
				slog.Info("Serving the "+p.name, "address", listener.Addr().String())
				err = p.serve(ctx, listener)
			}
			if err != nil {
				return fmt.Errorf("serve the %s: %w", p.name, err)
			}
			return nil
		})
	}
	return group.Wait()
}

func (p port) serve(ctx context.Context, listener net.Listener) error {
	// There is no write timeout, because followed logs and exec sessions may stay open indefinitely.
	server := &http.Server{
		Handler:           p.handler,
		TLSConfig:         p.tls,
		ReadHeaderTimeout: 30 * time.Second,
		IdleTimeout:       90 * time.Second,
		BaseContext:       func(net.Listener) context.Context { return ctx },
		// Log at debug level, because each TCP health check and port scan causes a TLS handshake error.
		ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	var err error
	if p.tls != nil {
		err = server.ServeTLS(listener, "", "")
	} else {
		err = server.Serve(listener)
	}
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}
