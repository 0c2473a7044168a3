package guards

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// serve answers on one of the lab's hosts until the test ends, and returns a request for /.
func (f *fixture) serve(host *lab.Host, handler http.HandlerFunc) *v1.HTTPGetAction {
	f.Helper()
	var listener net.Listener
	f.Must(host.InNetwork(func() (err error) {
		listener, err = net.Listen("tcp", host.IP+":0")
		return err
	}))
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	f.Cleanup(func() { f.Must(server.Close()) })
	return &v1.HTTPGetAction{Host: host.IP, Port: intstr.FromInt(listener.Addr().(*net.TCPAddr).Port), Path: "/"}
}

// probed describes a pod that makes a request as its postStart hook, if asked to, and as its readiness probe.
func probed(name string, get *v1.HTTPGetAction, hooked bool) *v1.Pod {
	app := v1.Container{Name: "app", Image: lab.Pause, ReadinessProbe: &v1.Probe{ProbeHandler: v1.ProbeHandler{HTTPGet: get}, TimeoutSeconds: 60}}
	if hooked {
		app.Lifecycle = &v1.Lifecycle{PostStart: &v1.LifecycleHandler{HTTPGet: get}}
	}
	return labtest.NewPod(name, node, app)
}

func TestRedirectToAnotherHostIsNotFollowed(t *testing.T) {
	f := parallel(t)
	var strayed, followed atomic.Int32
	other := f.serve(&node.Host, func(http.ResponseWriter, *http.Request) { strayed.Add(1) })
	first := f.serve(cluster.Hub, func(w http.ResponseWriter, r *http.Request) {
		next := "/moved"
		if r.URL.Path == next {
			followed.Add(1)
			next = fmt.Sprintf("http://%s:%d/", other.Host, other.Port.IntVal)
		}
		http.Redirect(w, r, next, http.StatusFound)
	})
	pod := f.Start(probed("redirected", first, true))
	f.AwaitEvent(pod.Name, "ProbeWarning", "redirects")
	if followed.Load() < 2 || strayed.Load() > 0 {
		t.Errorf("the hook and the probe followed %d redirects on their host and %d to another, want two or more and none", followed.Load(), strayed.Load())
	}
}

func TestEndlessProbeRepliesAreCutShort(t *testing.T) {
	f := parallel(t)
	// Far more than the sockets of both ends can hold.
	const tooMuch = 128 << 20
	endless := func(start string) *v1.HTTPGetAction {
		var swallowed atomic.Bool
		f.Cleanup(func() { f.Must(labtest.Want(!swallowed.Load(), "the node read %d bytes after %q", tooMuch, start)) })
		return f.serve(cluster.Hub, func(w http.ResponseWriter, _ *http.Request) {
			conn, _, err := http.NewResponseController(w).Hijack()
			if err != nil {
				return
			}
			defer func() { _ = conn.Close() }()
			lines := strings.Repeat("More: "+strings.Repeat("x", 1000)+"\r\n", 64)
			_, err = io.WriteString(conn, start)
			for sent := 0; err == nil && sent < tooMuch; sent += len(lines) {
				_, err = io.WriteString(conn, lines)
			}
			if err == nil {
				swallowed.Store(true)
			}
		})
	}
	f.Create(probed("body", endless("HTTP/1.1 200 OK\r\n\r\n"), true))
	f.Create(probed("headers", endless("HTTP/1.1 200 OK\r\n"), false))
	loud := labtest.Shell("app", labtest.Idle)
	loud.ReadinessProbe = labtest.ExecProbe("yes loud | head -c 1000000; exit 1")
	loud.ReadinessProbe.PeriodSeconds = 5
	f.Create(labtest.NewPod("output", node, loud))

	f.Await("body", "is Ready", labtest.IsReady)
	f.AwaitEvent("headers", "Unhealthy", "exceeded")
	if size := len(f.AwaitEvent("output", "Unhealthy", "loud").Message); size > 11<<10 {
		t.Errorf("the event has %d bytes, want 10 KiB of output at most", size)
	}
}
