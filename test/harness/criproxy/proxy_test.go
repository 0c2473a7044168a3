package criproxy

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthapi "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

type create = runtimeapi.CreateContainerRequest

type fakeRuntime struct {
	runtimeapi.UnimplementedRuntimeServiceServer
	created atomic.Int64
}

func (f *fakeRuntime) CreateContainer(_ context.Context, r *create) (*runtimeapi.CreateContainerResponse, error) {
	if r.PodSandboxId == "gone" {
		return nil, status.Error(codes.NotFound, "no such sandbox")
	}
	f.created.Add(1)
	return &runtimeapi.CreateContainerResponse{ContainerId: "in-" + r.PodSandboxId}, nil
}

func (*fakeRuntime) GetContainerEvents(_ *runtimeapi.GetEventsRequest, stream runtimeapi.RuntimeService_GetContainerEventsServer) error {
	if err := stream.Send(&runtimeapi.ContainerEventResponse{ContainerId: "c"}); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

type rig struct {
	runtimeapi.RuntimeServiceClient
	conn    *grpc.ClientConn
	proxy   *Proxy
	runtime *fakeRuntime
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newRig puts both sockets at paths that are too long for a socket address.
func newRig(t *testing.T) rig {
	dir := filepath.Join(t.TempDir(), strings.Repeat("x", 120))
	must(t, os.Mkdir(dir, 0o700))
	r := rig{runtime: &fakeRuntime{}}
	listener, err := throughFolder(dir+"/runtime.sock", func(short string) (*net.UnixListener, error) {
		return net.ListenUnix("unix", &net.UnixAddr{Name: short, Net: "unix"})
	})
	must(t, err)
	listener.SetUnlinkOnClose(false)
	server := grpc.NewServer()
	runtimeapi.RegisterRuntimeServiceServer(server, r.runtime)
	healthapi.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	r.proxy, err = Start(dir+"/proxy.sock", dir+"/runtime.sock")
	must(t, err)
	t.Cleanup(func() { must(t, r.proxy.Close()) })
	r.conn, err = grpc.NewClient("passthrough:///localhost", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			return throughFolder(dir+"/proxy.sock", func(short string) (net.Conn, error) { return net.Dial("unix", short) })
		}))
	must(t, err)
	t.Cleanup(func() { must(t, r.conn.Close()) })
	r.RuntimeServiceClient = runtimeapi.NewRuntimeServiceClient(r.conn)
	return r
}

func (r rig) create(ctx context.Context, sandbox string) <-chan codes.Code {
	done := make(chan codes.Code, 1)
	go func() {
		_, err := r.CreateContainer(ctx, &create{PodSandboxId: sandbox})
		done <- status.Code(err)
	}()
	return done
}

func (r rig) expect(t *testing.T, done <-chan codes.Code, code codes.Code, created int64) {
	t.Helper()
	if got := <-done; got != code || r.runtime.created.Load() != created {
		t.Fatalf("got %v with %d created, want %v with %d", got, r.runtime.created.Load(), code, created)
	}
}

func TestRepliesAndErrorsPassAndRequestsAreRecorded(t *testing.T) {
	r := newRig(t)
	reply, err := r.CreateContainer(t.Context(), &create{PodSandboxId: "a"})
	if err != nil || reply.ContainerId != "in-a" {
		t.Fatalf("got %v, %v", reply, err)
	}
	r.expect(t, r.create(t.Context(), "gone"), codes.NotFound, 1)
	if got := Requests[*create](r.proxy); len(got) != 2 || got[0].PodSandboxId != "a" || got[1].PodSandboxId != "gone" {
		t.Errorf("recorded %v", got)
	}
}

func TestOtherServicesPass(t *testing.T) {
	reply, err := healthapi.NewHealthClient(newRig(t).conn).Check(t.Context(), &healthapi.HealthCheckRequest{})
	if err != nil || reply.Status != healthapi.HealthCheckResponse_SERVING {
		t.Errorf("got %v, %v", reply, err)
	}
}

func TestEventsFlowUntilDisabled(t *testing.T) {
	r := newRig(t)
	open, err := r.GetContainerEvents(t.Context(), &runtimeapi.GetEventsRequest{})
	must(t, err)
	if event, err := open.Recv(); err != nil || event.ContainerId != "c" {
		t.Fatalf("got %v, %v", event, err)
	}
	r.proxy.DisableEvents()
	later, err := r.GetContainerEvents(t.Context(), &runtimeapi.GetEventsRequest{})
	must(t, err)
	for _, stream := range []runtimeapi.RuntimeService_GetContainerEventsClient{open, later} {
		if _, err := stream.Recv(); status.Code(err) != codes.Unimplemented {
			t.Errorf("got %v, want Unimplemented", err)
		}
	}
}

func TestHeldCallWaitsAloneUntilReleased(t *testing.T) {
	r := newRig(t)
	fault := Hold(r.proxy, func(c *create) bool { return c.PodSandboxId == "slow" })
	held := r.create(t.Context(), "slow")
	<-fault.Reached()
	r.expect(t, r.create(t.Context(), "other"), codes.OK, 1)
	fault.Release()
	r.expect(t, held, codes.OK, 2)
}

func TestHeldCallReportsCancellation(t *testing.T) {
	r := newRig(t)
	fault := Hold[*create](r.proxy, nil)
	ctx, cancel := context.WithCancel(t.Context())
	held := r.create(ctx, "a")
	<-fault.Reached()
	cancel()
	<-fault.Cancelled()
	r.expect(t, held, codes.Canceled, 0)
}

func TestLostReplyStillCompletes(t *testing.T) {
	r := newRig(t)
	LoseReply(r.proxy, First[*create](nil))
	r.expect(t, r.create(t.Context(), "a"), codes.DeadlineExceeded, 1)
	r.expect(t, r.create(t.Context(), "a"), codes.OK, 2)
}

func TestDelayedReplyArrivesOnRelease(t *testing.T) {
	r := newRig(t)
	fault := DelayReply[*create](r.proxy, nil)
	delayed := r.create(t.Context(), "a")
	<-fault.Reached()
	if r.runtime.created.Load() != 1 || len(delayed) != 0 {
		t.Fatal("the runtime should be done, and the caller still waiting")
	}
	fault.Release()
	r.expect(t, delayed, codes.OK, 1)
}
