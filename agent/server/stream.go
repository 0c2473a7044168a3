package server

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/server/websocket"
	"keelson/internal/podspec"
)

// streamTimeout bounds each step of connecting to the runtime's streaming server.
const streamTimeout = 30 * time.Second

// portForward is that subresource's name in metrics.
const portForward = "portforward"

func streamTransport() http.RoundTripper {
	return &http.Transport{
		DialContext: (&net.Dialer{Timeout: streamTimeout}).DialContext,
		// The URL comes from the runtime's socket, and a runtime that streams over TLS has a self-signed certificate.
		TLSClientConfig:       &tls.Config{InsecureSkipVerify: true},
		TLSHandshakeTimeout:   streamTimeout,
		ResponseHeaderTimeout: streamTimeout,
		DisableKeepAlives:     true,
		DisableCompression:    true,
	}
}

// A session is an exec, attach or port-forward that the runtime is ready to stream, once, at its URL.
type session struct {
	url string
	// streams is empty for a port-forward.
	streams websocket.Streams
}

// stream connects a client to the session that prepare gets from the runtime. kubectl's WebSocket protocols, which
// few runtimes know, are translated to SPDY. Any other is for the client and the runtime to negotiate.
func (s *Server) stream(subresource string, prepare func(*http.Request, *v1.Pod) (session, error)) route {
	return func(w http.ResponseWriter, r *http.Request) error {
		pod, err := s.podInPath(r)
		if err != nil {
			return err
		}
		if r.Header.Get("Upgrade") == "" {
			return statusErrorf(http.StatusBadRequest, "Upgrade request required")
		}
		connect := func(to func(http.ResponseWriter, *http.Request, session) error) error {
			prepared, err := prepare(r, pod)
			if status.Code(err) == codes.ResourceExhausted {
				w.Header().Set("Retry-After", "60")
				return statusErrorf(http.StatusTooManyRequests, "%v", err)
			} else if err != nil {
				return err
			}
			if err = to(w, r, prepared); err == nil || errors.Is(err, websocket.ErrNoSPDY) {
				return err
			}
			slog.Warn("Cannot stream from the runtime", "path", r.URL.Path, "err", err)
			return statusErrorf(http.StatusBadGateway, "reach the runtime's streaming server: %v", err)
		}
		if forwards := subresource == portForward; forwards && websocket.IsTunnel(r) || !forwards && websocket.IsCommand(r) {
			s.webSockets.WithLabelValues(subresource).Inc()
			// A runtime that refuses SPDY may speak WebSocket itself.
			if err := connect(s.translate); !errors.Is(err, websocket.ErrNoSPDY) {
				return err
			}
		}
		return connect(s.proxy)
	}
}

func (s *Server) translate(w http.ResponseWriter, r *http.Request, to session) error {
	runtime := websocket.Runtime{Transport: s.streams, URL: to.url}
	if to.streams == (websocket.Streams{}) {
		return websocket.Tunnel(w, r, runtime)
	}
	return websocket.Command(w, r, runtime, to.streams)
}

// proxy only copies bytes.
func (s *Server) proxy(w http.ResponseWriter, r *http.Request, to session) error {
	target, err := url.Parse(to.url)
	if err != nil {
		return err
	}
	proxy := httputil.ReverseProxy{
		Rewrite:      func(p *httputil.ProxyRequest) { p.Out.URL, p.Out.Host = target, "" },
		Transport:    s.streams,
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, cause error) { err = cause },
	}
	proxy.ServeHTTP(w, r)
	return err
}

// parseStreams returns the streams that a client of exec or attach requests.
func parseStreams(query url.Values) (websocket.Streams, error) {
	on := func(name string) bool { return query.Get(name) == "1" }
	c := websocket.Streams{Stdin: on(v1.ExecStdinParam), Stdout: on(v1.ExecStdoutParam), TTY: on(v1.ExecTTYParam)}
	// A TTY merges stderr into stdout.
	c.Stderr = on(v1.ExecStderrParam) && !c.TTY
	if !c.Stdin && !c.Stdout && !c.Stderr {
		return c, statusErrorf(http.StatusBadRequest, "you must specify at least 1 of stdin, stdout, stderr")
	}
	return c, nil
}

func (s *Server) exec(r *http.Request, pod *v1.Pod) (session, error) {
	c, err := parseStreams(r.URL.Query())
	if err != nil {
		return session{}, err
	}
	id, err := s.containerInPath(r, pod)
	if err != nil {
		return session{}, err
	}
	reply, err := s.Runtime.Exec(r.Context(), &rt.ExecRequest{
		ContainerId: id, Cmd: r.URL.Query()[v1.ExecCommandParam], Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr, Tty: c.TTY,
	})
	return session{reply.GetUrl(), c}, err
}

func (s *Server) attach(r *http.Request, pod *v1.Pod) (session, error) {
	c, err := parseStreams(r.URL.Query())
	if err != nil {
		return session{}, err
	}
	// The container's spec, not the request, decides whether there is a TTY.
	spec, _ := podspec.Container(pod, r.PathValue("container"))
	id, err := s.containerInPath(r, pod)
	if spec == nil || errors.Is(err, errNoContainer) {
		return session{}, fmt.Errorf("container %s not found in pod %s_%s", r.PathValue("container"), pod.Name, pod.Namespace)
	} else if err != nil {
		return session{}, err
	}
	c.TTY = spec.TTY
	reply, err := s.Runtime.Attach(r.Context(), &rt.AttachRequest{
		ContainerId: id, Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr, Tty: c.TTY,
	})
	return session{reply.GetUrl(), c}, err
}

func (s *Server) portForward(r *http.Request, pod *v1.Pod) (session, error) {
	request := &rt.PortForwardRequest{}
	// With SPDY, tunnelled or not, each stream names its port. With plain WebSocket, the query lists all ports.
	if strings.EqualFold(r.Header.Get("Upgrade"), "websocket") && !websocket.IsTunnel(r) {
		for text := range strings.SplitSeq(strings.Join(r.URL.Query()[v1.PortHeader], ","), ",") {
			number, err := strconv.ParseUint(text, 10, 16)
			if err != nil || number == 0 {
				return session{}, statusErrorf(http.StatusBadRequest, "query parameter %q must list ports from 1 to 65535, not %q", v1.PortHeader, text)
			}
			request.Port = append(request.Port, int32(number))
		}
	}
	var ok bool
	if request.PodSandboxId, ok = s.Pods.SandboxID(pod.UID); !ok {
		return session{}, fmt.Errorf("pod %q has no sandbox", pod.Name)
	}
	reply, err := s.Runtime.PortForward(r.Context(), request)
	return session{url: reply.GetUrl()}, err
}

// run executes a command, split at spaces, in a container and responds with its output.
func (s *Server) run(w http.ResponseWriter, r *http.Request) error {
	pod, err := s.podInPath(r)
	if err != nil {
		return err
	}
	command := r.FormValue("cmd")
	if command == "" {
		return statusErrorf(http.StatusBadRequest, `parameter "cmd" is required`)
	}
	id, err := s.containerInPath(r, pod)
	if err != nil {
		return err
	}
	reply, err := s.Runtime.ExecSync(r.Context(), &rt.ExecSyncRequest{ContainerId: id, Cmd: strings.Split(command, " ")})
	if err != nil {
		return err
	}
	if reply.ExitCode != 0 {
		return fmt.Errorf("command %q exited with %d: %s", command, reply.ExitCode, reply.Stderr)
	}
	w.Header().Set("Content-Type", "text/plain")
	_, _ = w.Write(append(reply.Stdout, reply.Stderr...))
	return nil
}
