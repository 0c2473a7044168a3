package probes

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	healthserver "google.golang.org/grpc/health"
	health "google.golang.org/grpc/health/grpc_health_v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/version"
)

func portOf(l net.Listener) int32 { return int32(l.Addr().(*net.TCPAddr).Port) }

// targetAt is a container whose port "web" is the listener's.
func targetAt(l net.Listener) Target {
	c := &v1.Container{Name: "app", Ports: []v1.ContainerPort{{Name: "web", ContainerPort: portOf(l)}}}
	return Target{Pod: &v1.Pod{}, Container: c, PodIP: "127.0.0.1", Release: version.NewCurrent(35)}
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func wantResult(t *testing.T, target Target, handler v1.ProbeHandler, want outcome, detail string) {
	t.Helper()
	got := check(t.Context(), nil, target, &v1.Probe{ProbeHandler: handler, TimeoutSeconds: 60})
	if got.outcome != want || !strings.Contains(got.detail, detail) || len(got.detail) > 2*maxOutput {
		t.Fatalf("outcome %d with %.200q; want %d with %q", got.outcome, got.detail, want, detail)
	}
}

func get(path string) *v1.HTTPGetAction {
	return &v1.HTTPGetAction{Path: path, Port: intstr.FromString("web")}
}

func TestHTTPProbeJudgesTheReply(t *testing.T) {
	app := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/ok", "/100%":
		case "/to":
			http.Redirect(w, r, r.URL.Query().Get("loc"), http.StatusFound)
		case "/loop":
			http.Redirect(w, r, "/loop", http.StatusFound)
		case "/other-name":
			// The same server, so following this would show as a 500.
			http.Redirect(w, r, "//"+strings.Replace(r.Host, "127.0.0.1", "localhost", 1)+"/bad", http.StatusFound)
		case "/endless":
			for err := error(nil); err == nil; {
				_, err = w.Write(make([]byte, 4096))
			}
		default:
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	for scheme, server := range map[v1.URIScheme]*httptest.Server{"HTTP": httptest.NewServer(app), "HTTPS": httptest.NewTLSServer(app)} {
		t.Cleanup(server.Close)
		for _, tc := range []struct {
			path   string
			want   outcome
			detail string
		}{
			{"/ok", succeeded, ""},
			{"ok", succeeded, ""},
			{"/100%", succeeded, ""},
			{"/endless", succeeded, ""},
			{"/to?loc=/ok", succeeded, ""},
			{"/bad", failed, "HTTP probe failed with statuscode: 500"},
			{"/to?loc=/bad", failed, "statuscode: 500"},
			{"/loop", failed, "stopped after 10 redirects"},
			{"/other-name", warned, `Probe terminated redirects, Response body: <a href="//localhost`},
		} {
			t.Run(string(scheme)+tc.path, func(t *testing.T) {
				action := get(tc.path)
				action.Scheme = scheme
				wantResult(t, targetAt(server.Listener), v1.ProbeHandler{HTTPGet: action}, tc.want, tc.detail)
			})
		}
	}
}

func TestHTTPProbeHeaders(t *testing.T) {
	seen := make(chan string, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		seen <- fmt.Sprint(r.Host == "shop", r.Header)
	}))
	defer server.Close()
	for want, headers := range map[string][]v1.HTTPHeader{
		"false map[Accept:[*/*] Connection:[close] User-Agent:[kube-probe/1.35]]": nil,
		"true map[Connection:[close] User-Agent:[me] X-A:[1 2]]": {
			{Name: "host", Value: "shop"}, {Name: "Accept"}, {Name: "user-agent", Value: "me"}, {Name: "X-A", Value: "1"}, {Name: "x-a", Value: "2"},
		},
	} {
		action := get("/")
		action.HTTPHeaders = headers
		wantResult(t, targetAt(server.Listener), v1.ProbeHandler{HTTPGet: action}, succeeded, "")
		if got := <-seen; got != want {
			t.Errorf("server saw %s, want %s", got, want)
		}
	}
}

func TestSilentServerFailsAndItsConnectionIsClosed(t *testing.T) {
	l := listen(t)
	action := get("/")
	action.Scheme = v1.URISchemeHTTPS
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		if conn, err := l.Accept(); err == nil {
			_, _ = conn.Read(make([]byte, 1))
			cancel()
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	}()
	if got := checkHTTP(ctx, targetAt(l), action); got.outcome != failed {
		t.Errorf("got %+v; want a failure", got)
	}
	<-closed
}

func TestTCPProbe(t *testing.T) {
	l := listen(t)
	tcp := func(port string) v1.ProbeHandler {
		return v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromString(port)}}
	}
	wantResult(t, targetAt(l), tcp("web"), succeeded, "")
	conn, err := l.Accept()
	if err != nil {
		t.Fatal(err)
	}
	if _, err := conn.Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("the server read %v, want an orderly end", err)
	}
	_ = conn.Close()
	wantResult(t, targetAt(l), tcp("db"), errored, `no port named "db"`)
	homeless := targetAt(l)
	homeless.PodIP = ""
	wantResult(t, homeless, tcp("web"), errored, "no IP address")
	_ = l.Close()
	wantResult(t, targetAt(l), tcp("web"), failed, "connection refused")
}

func TestNoSocketWaitsWhicheverSideClosesFirst(t *testing.T) {
	l := listen(t)
	for i := range 20 {
		first, err := dial(t.Context(), l.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		second, err := l.Accept()
		if err != nil {
			t.Fatal(err)
		}
		if i%2 == 1 {
			first, second = second, first
		}
		_ = first.Close()
		if _, err := second.Read(make([]byte, 1)); err != io.EOF {
			t.Errorf("read %v, want an orderly end", err)
		}
		_ = second.Close()
	}
	table, err := os.ReadFile("/proc/net/tcp")
	if err != nil {
		t.Fatal(err)
	}
	const timeWait = "06"
	waiting := 0
	for line := range strings.Lines(string(table)) {
		if strings.Contains(line, fmt.Sprintf(":%04X ", portOf(l))) && strings.Fields(line)[3] == timeWait {
			waiting++
		}
	}
	// An earlier user of the port can have left a few. Either fault leaves ten.
	if waiting >= 10 {
		t.Errorf("%d sockets are in TIME_WAIT", waiting)
	}
}

func TestGRPCProbe(t *testing.T) {
	l, states, server := listen(t), healthserver.NewServer(), grpc.NewServer()
	states.SetServingStatus("sick", health.HealthCheckResponse_NOT_SERVING)
	health.RegisterHealthServer(server, states)
	go func() { _ = server.Serve(l) }()
	probe := func(service *string) v1.ProbeHandler {
		return v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: portOf(l), Service: service}}
	}
	wantResult(t, targetAt(l), probe(nil), succeeded, "")
	wantResult(t, targetAt(l), probe(new("sick")), failed, `"NOT_SERVING"`)
	wantResult(t, targetAt(l), probe(new("absent")), failed, "NotFound")
	server.Stop()
	wantResult(t, targetAt(l), probe(nil), failed, "connection refused")
}

func TestACommandSeesTheLastLiteralValueOfAVariable(t *testing.T) {
	c := &v1.Container{Env: []v1.EnvVar{{Name: "A", Value: "old"}, {Name: "A", Value: "$(B)"}, {Name: "B", Value: "b"}}}
	echo := execFunc(func(_ context.Context, in *rt.ExecSyncRequest) (*rt.ExecSyncResponse, error) {
		return &rt.ExecSyncResponse{ExitCode: 1, Stdout: []byte(strings.Join(in.Cmd, " "))}, nil
	})
	probe := &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"$(A)", "$(B)", "$(C)"}}}}
	if got := check(t.Context(), echo, Target{Container: c, large: &largeReplies{}}, probe).detail; got != "$(B) b $(C)" {
		t.Errorf("ran %q", got)
	}
}

func TestOversizedCommandIsRefused(t *testing.T) {
	c := &v1.Container{Env: []v1.EnvVar{{Name: "A", Value: strings.Repeat("a", 1<<19)}}}
	handler := v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{strings.Repeat("$(A)", 100)}}}
	wantResult(t, Target{Container: c}, handler, errored, "expands to more than")
}

func TestHTTPSHookFallsBackToHTTPWithoutCredentials(t *testing.T) {
	seen := make(chan http.Header, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		seen <- r.Header
		w.WriteHeader(http.StatusInternalServerError)
	}))
	defer server.Close()
	target, action := targetAt(server.Listener), get("/")
	action.Scheme, action.HTTPHeaders = v1.URISchemeHTTPS, []v1.HTTPHeader{{Name: "Authorization", Value: "secret"}}
	if err := PostStartHook(t.Context(), nil, target, &v1.LifecycleHandler{HTTPGet: action}); err != nil {
		t.Fatal(err)
	}
	if h := <-seen; h.Get("Authorization") != "" || h.Get("User-Agent") != "kube-lifecycle/1.35" {
		t.Errorf("server saw %v", h)
	}
}

func TestExecHookReportsItsExitCode(t *testing.T) {
	runtime := execFunc(func(_ context.Context, in *rt.ExecSyncRequest) (*rt.ExecSyncResponse, error) {
		return &rt.ExecSyncResponse{ExitCode: 2, Stderr: []byte("no luck in " + in.ContainerId)}, nil
	})
	err := PostStartHook(t.Context(), runtime, Target{Pod: &v1.Pod{}, Container: &v1.Container{}, ContainerID: "c1"}, &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"a", "b"}}})
	if want := `command "a b" exited with 2: no luck in c1`; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestSleepHookEndsWithItsTimeOrItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 8*time.Second)
		defer cancel()
		start, hook := time.Now(), &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 5}}
		if err := PostStartHook(ctx, nil, Target{}, hook); err != nil || time.Since(start) != 5*time.Second {
			t.Errorf("first sleep: %v after %s", err, time.Since(start))
		}
		if err := PostStartHook(ctx, nil, Target{}, hook); err == nil || time.Since(start) != 8*time.Second {
			t.Errorf("second sleep: %v after %s", err, time.Since(start))
		}
	})
}
