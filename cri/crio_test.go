package cri

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// namedRuntime has a sandbox whose handler is only in its verbose status.
type namedRuntime struct {
	rt.RuntimeServiceClient
	name string
}

func (r namedRuntime) Version(context.Context, *rt.VersionRequest, ...grpc.CallOption) (*rt.VersionResponse, error) {
	return &rt.VersionResponse{RuntimeName: r.name}, nil
}

func (namedRuntime) PodSandboxStatus(_ context.Context, in *rt.PodSandboxStatusRequest, _ ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error) {
	reply := &rt.PodSandboxStatusResponse{Status: &rt.PodSandboxStatus{Id: in.GetPodSandboxId()}}
	if in.GetVerbose() {
		reply.Info = map[string]string{"info": `{"runtimeSpec": {"annotations": {"io.kubernetes.cri-o.RuntimeHandler": "crun"}}}`}
	}
	return reply, nil
}

func TestOnlyCRIOIsAskedForMoreThanCRI(t *testing.T) {
	for name, want := range map[string]string{"cri-o": "crun", "containerd": ""} {
		c := &Client{RuntimeServiceClient: namedRuntime{name: name}, endpoint: t.TempDir() + "/absent"}
		reply, err := c.PodSandboxStatus(t.Context(), &rt.PodSandboxStatusRequest{PodSandboxId: "s"})
		if got := sandboxOf(reply.GetStatus()); err != nil || got.ID != "s" || got.Handler != want {
			t.Errorf("%s: got %+v and %v, want the handler %q", name, got, err, want)
		}
		if config := c.CRIO(t.Context()); (config != nil) != (name == "cri-o") {
			t.Errorf("%s has the settings %+v", name, config)
		}
	}
}

// A crioServer answers CRI's Version call and GET /config on one socket, as CRI-O does.
type crioServer struct {
	rt.UnimplementedRuntimeServiceServer
	http  http.Server
	reads atomic.Int32
}

func (*crioServer) Version(context.Context, *rt.VersionRequest) (*rt.VersionResponse, error) {
	return &rt.VersionResponse{RuntimeName: "cri-o"}, nil
}

func startCRIO(t *testing.T, socket, networkDir string) *crioServer {
	s, calls, routes := &crioServer{}, grpc.NewServer(), http.NewServeMux()
	rt.RegisterRuntimeServiceServer(calls, s)
	routes.Handle("POST /", calls)
	routes.HandleFunc("GET /config", func(w http.ResponseWriter, _ *http.Request) {
		s.reads.Add(1)
		_, _ = fmt.Fprintf(w, "[crio.network]\nnetwork_dir = %q\n", networkDir)
	})
	s.http.Handler, s.http.Protocols = routes, new(http.Protocols)
	s.http.Protocols.SetHTTP1(true)
	s.http.Protocols.SetUnencryptedHTTP2(true)
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = s.http.Serve(listener) }()
	t.Cleanup(func() { _ = s.http.Close() })
	return s
}

func TestCRIOsSettingsAreReadOnceUntilItRestarts(t *testing.T) {
	socket := t.TempDir() + "/s"
	c, err := Dial(socket, "", time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = c.Close() }()
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for _, dir := range []string{"/first", "/second"} {
		server := startCRIO(t, socket, dir)
		if _, err := c.WaitForRuntime(t.Context()); err != nil {
			t.Fatal(err)
		}
		c.CRIO(cancelled)
		for range 3 {
			if got := c.CRIO(t.Context()); got.NetworkDir != dir || server.reads.Load() != 1 {
				t.Fatalf("got %+v after %d reads, want %s after one", got, server.reads.Load(), dir)
			}
		}
		if err := server.http.Close(); err != nil {
			t.Fatal(err)
		}
	}
}

func TestOnlyAFailedReadingExpires(t *testing.T) {
	now := time.Now()
	good, failed := &crioReading{}, &crioReading{failed: now}
	if !good.holds(0, now.Add(time.Hour)) || !failed.holds(0, now.Add(time.Second)) || failed.holds(0, now.Add(crioConfigRetry)) || failed.holds(1, now) {
		t.Error("want a failure to last for crioConfigRetry, and neither outcome to outlast its connection")
	}
}
