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

	"keelson/internal/podspec"
)

// streamTimeout bounds each step of connecting to the runtime's streaming server.
const streamTimeout = 30 * time.Second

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

// stream proxies a client to the streaming URL that prepare gets from the runtime. The client and the runtime negotiate
// SPDY or WebSocket between themselves, and the proxy only copies bytes.
func (s *Server) stream(prepare func(*http.Request, *v1.Pod) (string, error)) route {
	return func(w http.ResponseWriter, r *http.Request) error {
		pod, err := s.podInPath(r)
		if err != nil {
			return err
		}
		if r.Header.Get("Upgrade") == "" {
			return statusErrorf(http.StatusBadRequest, "Upgrade request required")
		}
		location, err := prepare(r, pod)
		if status.Code(err) == codes.ResourceExhausted {
			w.Header().Set("Retry-After", "60")
			return statusErrorf(http.StatusTooManyRequests, "%v", err)
		} else if err != nil {
			return err
		}
		target, err := url.Parse(location)
		if err != nil {
			return fmt.Errorf("the runtime's streaming URL: %w", err)
		}
		proxy := httputil.ReverseProxy{
			Rewrite:   func(p *httputil.ProxyRequest) { p.Out.URL, p.Out.Host = target, "" },
			Transport: s.streams,
			ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
				slog.Warn("Cannot stream from the runtime", "path", r.URL.Path, "err", err)
				http.Error(w, "reach the runtime's streaming server: "+err.Error(), http.StatusBadGateway)
			},
		}
		proxy.ServeHTTP(w, r)
		return nil
	}
}

// streamOptions are the streams that a client of exec or attach requests.
type streamOptions struct{ stdin, stdout, stderr, tty bool }

func parseStreamOptions(query url.Values) (streamOptions, error) {
	on := func(name string) bool { return query.Get(name) == "1" }
	c := streamOptions{stdin: on(v1.ExecStdinParam), stdout: on(v1.ExecStdoutParam), tty: on(v1.ExecTTYParam)}
	// A TTY merges stderr into stdout.
	c.stderr = on(v1.ExecStderrParam) && !c.tty
	if !c.stdin && !c.stdout && !c.stderr {
		return c, statusErrorf(http.StatusBadRequest, "you must specify at least 1 of stdin, stdout, stderr")
	}
	return c, nil
}

func (s *Server) exec(r *http.Request, pod *v1.Pod) (string, error) {
	c, err := parseStreamOptions(r.URL.Query())
	if err != nil {
		return "", err
	}
	id, err := s.containerInPath(r, pod)
	if err != nil {
		return "", err
	}
	reply, err := s.Runtime.Exec(r.Context(), &rt.ExecRequest{
		ContainerId: id, Cmd: r.URL.Query()[v1.ExecCommandParam], Stdin: c.stdin, Stdout: c.stdout, Stderr: c.stderr, Tty: c.tty,
	})
	return reply.GetUrl(), err
}

func (s *Server) attach(r *http.Request, pod *v1.Pod) (string, error) {
	c, err := parseStreamOptions(r.URL.Query())
	if err != nil {
		return "", err
	}
	// The container's spec, not the request, decides whether there is a TTY.
	spec, _ := podspec.Container(pod, r.PathValue("container"))
	id, err := s.containerInPath(r, pod)
	if spec == nil || errors.Is(err, errNoContainer) {
		return "", fmt.Errorf("container %s not found in pod %s_%s", r.PathValue("container"), pod.Name, pod.Namespace)
	} else if err != nil {
		return "", err
	}
	reply, err := s.Runtime.Attach(r.Context(), &rt.AttachRequest{
		ContainerId: id, Stdin: c.stdin, Stdout: c.stdout, Stderr: c.stderr, Tty: spec.TTY,
	})
	return reply.GetUrl(), err
}

func (s *Server) portForward(r *http.Request, pod *v1.Pod) (string, error) {
	request := &rt.PortForwardRequest{}
	// With SPDY, each stream names its port. With WebSocket, the query lists all ports.
	if strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
		for text := range strings.SplitSeq(strings.Join(r.URL.Query()[v1.PortHeader], ","), ",") {
			number, err := strconv.ParseUint(text, 10, 16)
			if err != nil || number == 0 {
				return "", statusErrorf(http.StatusBadRequest, "query parameter %q must list ports from 1 to 65535, not %q", v1.PortHeader, text)
			}
			request.Port = append(request.Port, int32(number))
		}
	}
	var ok bool
	if request.PodSandboxId, ok = s.Pods.SandboxID(pod.UID); !ok {
		return "", fmt.Errorf("pod %q has no sandbox", pod.Name)
	}
	reply, err := s.Runtime.PortForward(r.Context(), request)
	return reply.GetUrl(), err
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
