package server

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/config"
)

func TestPlainPortsServeOnlyTheirRoutes(t *testing.T) {
	f := start(t, nil)
	caller{}.want(t, f.health, "GET /healthz", 200, "ok")
	caller{}.want(t, f.health, "GET /pods", 404, "")
	caller{}.want(t, f.readOnly, "GET /pods", 200, `"name":"web"`)
	for _, line := range []string{"GET /configz", "GET /logs/", "GET /containerLogs/shop/web/app", "POST /run/shop/web/app?cmd=ls", "GET /debug/pprof/"} {
		caller{}.want(t, f.health, line, 404, "")
		caller{}.want(t, f.readOnly, line, 404, "")
	}
	f.node.sick.Store(true)
	caller{}.want(t, f.health, "GET /healthz", 500, "the pod loop is stuck")
}

func TestPortInUseEndsRun(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer func() { _ = taken.Close() }()
	cfg := &config.Config{}
	cfg.EnableServer = new(false)
	cfg.HealthzBindAddress, cfg.HealthzPort = "127.0.0.1", new(int32(taken.Addr().(*net.TCPAddr).Port))
	s, err := New(testOptions(cfg, &fakeNode{}))
	must(t, err)
	if err := s.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "already in use") {
		t.Errorf("got %v", err)
	}
}

func TestSwitchedOffRoutesSaySo(t *testing.T) {
	f := start(t, func(cfg *config.Config) { openToAll(cfg); cfg.EnableDebuggingHandlers = new(false) })
	for _, line := range []string{"POST /exec/shop/web/app", "GET /containerLogs/shop/web/app", "GET /logs/", "GET /debug/pprof/", "GET /configz"} {
		caller{}.want(t, f.secure, line, 405, "Debug endpoints are disabled.")
	}
	f = start(t, func(cfg *config.Config) {
		openToAll(cfg)
		cfg.EnableSystemLogHandler, cfg.EnableProfilingHandler = new(false), new(false)
	})
	caller{}.want(t, f.secure, "GET /logs/", 405, "disabled")
	caller{}.want(t, f.secure, "GET /debug/pprof/", 405, "disabled")
}

func TestConfigzShowsHeadersOnlyToThoseWhoMayExec(t *testing.T) {
	withHeader := func(cfg *config.Config) {
		cfg.StaticPodURL, cfg.StaticPodURLHeader = "http://user:secret@host/", map[string][]string{"Authorization": {"secret"}}
	}
	const masked, shown = `"Authorization":["\u003cmasked\u003e"]`, `"Authorization":["secret"]`
	f := start(t, withHeader)
	caller{token: "get:configz"}.want(t, f.secure, "GET /configz", 200, masked)
	caller{token: "get:proxy"}.want(t, f.secure, "GET /configz", 200, masked)
	caller{token: "get:configz"}.want(t, f.secure, "GET /configz", 200, `"staticPodURL":"\u003cmasked\u003e"`)
	caller{cert: issue(t, f.ca, "get:configz", "create:proxy")}.want(t, f.secure, "GET /configz", 200, shown)

	f = start(t, func(cfg *config.Config) { openToAll(cfg); withHeader(cfg) })
	caller{}.want(t, f.secure, "GET /configz", 200, shown)
}

func TestNodeLogsFollowOnlyLinksThatStayInside(t *testing.T) {
	f := start(t, openToAll)
	must(t, os.Symlink(f.node.logPath, filepath.Join(f.dir, "log/inside")))
	must(t, os.Symlink(f.dir, filepath.Join(f.dir, "log/outside")))
	must(t, syscall.Mkfifo(filepath.Join(f.dir, "log/pipe"), 0o600))
	caller{}.want(t, f.secure, "GET /logs/inside", 200, "stdout F one")
	caller{}.want(t, f.secure, "GET /logs/outside/ca.crt", 403, "")
	caller{}.want(t, f.secure, "GET /logs/%2e%2e/ca.crt", 404, "")
	caller{}.want(t, f.secure, "GET /logs/pipe", 403, "")
	caller{}.want(t, f.secure, "PUT /logs/inside", 405, "")
}

func TestLogQueries(t *testing.T) {
	f := start(t, openToAll)
	for query, want := range map[string]string{
		"web/app?tailLines=1":                                   "200 two\n",
		"web/app?tail=all&follow=false":                         "200 one\ntwo\n",
		"web/app?limitBytes=2&follow=true":                      "200 on",
		"web/app?sinceTime=2026-01-02T03:04:06Z&timestamps=1":   "200 2026-01-02T03:04:06.000000000Z two\n",
		"web/app?tailLines=x":                                   `400 tailLines: "x" is not a whole number`,
		"web/app?limitBytes=0":                                  "422 limitBytes: must be at least 1",
		"web/app?sinceSeconds=1&sinceTime=2026-01-02T03:04:06Z": "422 at most one of sinceTime and sinceSeconds may be given",
		"web/app?previous=true":                                 `400 previous terminated container "app" in pod "web" not found`,
		"web/idle":                                              `400 container "idle" in pod "web" is not available`,
		"web/db":                                                `404 container "db" not found in pod "web"`,
		"gone/app":                                              `404 pod "gone" does not exist`,
	} {
		reply := caller{}.do(t, f.secure, "GET /containerLogs/shop/"+query)
		body, err := io.ReadAll(reply.Body)
		if got := fmt.Sprintf("%d %s", reply.StatusCode, body); got != want || err != nil {
			t.Errorf("%s: %q, %v; want %q", query, got, err, want)
		}
	}
}

func TestFollowerGetsHeadersBeforeAnyOutput(t *testing.T) {
	f := start(t, openToAll)
	reply := caller{}.do(t, f.secure, "GET /containerLogs/shop/web/app?follow=true&tailLines=0")
	file, err := os.OpenFile(f.node.logPath, os.O_WRONLY|os.O_APPEND, 0)
	must(t, err)
	_, err = file.WriteString("2026-01-02T03:04:07Z stdout F three\n")
	must(t, err)
	must(t, file.Close())
	if line, err := bufio.NewReader(reply.Body).ReadString('\n'); line != "three\n" {
		t.Errorf("got %q, %v", line, err)
	}
}

func TestWhichInstanceIsLogged(t *testing.T) {
	ended := func(id string) v1.ContainerState {
		return v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ContainerID: id}}
	}
	waiting := func(reason string) v1.ContainerState {
		return v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: reason}}
	}
	running, none := v1.ContainerState{Running: &v1.ContainerStateRunning{}}, v1.ContainerState{}
	for _, tc := range []struct {
		state, last v1.ContainerState
		previous    bool
		want        string
	}{
		{running, ended("old"), false, "now"},
		{running, ended("old"), true, "old"},
		{ended("done"), ended("old"), false, "done"},
		{ended(""), ended("old"), false, "old"},
		{waiting("CrashLoopBackOff"), ended("old"), false, "old"},
		{ended(""), none, false, "is terminated"},
		{waiting("ContainerCreating"), none, false, "is waiting to start: ContainerCreating"},
		{waiting("ImagePullBackOff"), none, false, "trying and failing to pull image"},
		{none, none, false, "no logs yet"},
	} {
		pod := &v1.Pod{Status: v1.PodStatus{EphemeralContainerStatuses: []v1.ContainerStatus{
			{Name: "app", ContainerID: "now", State: tc.state, LastTerminationState: tc.last},
		}}}
		if got, err := logContainerID(pod, nil, "app", tc.previous); got != tc.want && !strings.HasSuffix(fmt.Sprint(err), tc.want) {
			t.Errorf("got %q, %v; want %q", got, err, tc.want)
		}
	}
}

// echo upgrades a connection, tells what it was asked, and sends back what it is sent.
func echo(w http.ResponseWriter, r *http.Request) {
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	_, _ = fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n%s%s: ",
		r.Header.Get("Upgrade"), r.URL.Path, r.Header.Get("Authorization"))
	_, _ = io.CopyN(conn, conn, int64(len("ping")))
}

func TestStreamsAreProxiedToTheRuntime(t *testing.T) {
	f := start(t, openToAll)
	runtime := httptest.NewServer(http.HandlerFunc(echo))
	defer runtime.Close()
	f.node.streamURL = runtime.URL
	spdy, websocket := caller{token: "someone", upgrade: "SPDY/3.1"}, caller{token: "someone", upgrade: "websocket"}
	for _, tc := range []struct {
		caller     caller
		line, want string
	}{
		{spdy, "POST /exec/shop/web/app?command=ls&command=-l&output=1&error=1", "/exec c1 [ls -l] {false true true false}"},
		{websocket, "GET /exec/shop/web/u1/app?command=sh&input=1&output=1&error=1&tty=1", "/exec c1 [sh] {true true false true}"},
		{spdy, "POST /attach/shop/web/app?output=1", "/attach c1 {false true false true}"},
		{spdy, "POST /portForward/shop/web/u1", "/forward s1 []"},
		{websocket, "GET /portForward/shop/web?port=80,81&port=82", "/forward s1 [80 81 82]"},
	} {
		reply := tc.caller.do(t, f.secure, tc.line)
		conn, ok := reply.Body.(io.ReadWriter)
		if !ok {
			t.Fatalf("%s: %s", tc.line, reply.Status)
		}
		_, err := io.WriteString(conn, "ping")
		must(t, err)
		if got, err := io.ReadAll(conn); string(got) != tc.want+": ping" || err != nil {
			t.Errorf("%s: %q, %v; want %q", tc.line, got, err, tc.want)
		}
	}
	spdy.want(t, f.secure, "POST /exec/shop/web/idle?output=1", 500, `container not found ("idle")`)
	spdy.want(t, f.secure, "POST /attach/shop/web/idle?output=1", 500, "container idle not found in pod web_shop")
	spdy.want(t, f.secure, "POST /exec/shop/web/u2/app?output=1", 404, "does not exist")
	spdy.want(t, f.secure, "POST /exec/shop/web/app", 400, "at least 1 of stdin")
	websocket.want(t, f.secure, "GET /portForward/shop/web", 400, `"port"`)
}
