package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/pprof"
	"runtime"
	"time"

	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/ptr"

	"keelson/agent/server/nodelog"
	"keelson/internal/zpages"
)

func (s *Server) healthRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", route(s.healthz))
	mux.Handle("GET /healthz/syncloop", route(s.healthz))
	mux.HandleFunc("GET /healthz/ping", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok") })
	return mux
}

func (s *Server) readOnlyRoutes() *http.ServeMux {
	mux := s.healthRoutes()
	mux.Handle("GET /pods", route(s.listPods))
	mux.Handle("GET /pods/{$}", route(s.listPods))
	mux.Handle("GET /metrics", s.serveRegistry(s.Metrics))
	mux.Handle("GET /metrics/slis", s.serveRegistry(s.slis))
	mux.Handle("GET /metrics/probes", s.serveRegistry(s.probes))
	mux.Handle("GET /metrics/resource", s.serveUsage(s.Usage.WriteResource))
	mux.Handle("GET /metrics/cadvisor", s.serveUsage(s.Usage.WriteCAdvisor))
	mux.Handle("GET /stats/summary", route(s.summary))
	return mux
}

func (s *Server) allRoutes() *http.ServeMux {
	mux := s.readOnlyRoutes()
	debugging := *s.Config.EnableDebuggingHandlers
	debug := func(handler http.Handler, patterns ...string) {
		if !debugging {
			handler = disabled("Debug endpoints are disabled.")
		}
		for _, pattern := range patterns {
			mux.Handle(pattern, handler)
		}
	}
	debug(s.Why, "GET /why/")
	debug(route(s.configz), "GET /configz")
	pages := zpages.Pages{
		Component: "kubelet", Gates: s.Config.Gates, Flags: s.Config.Flags, Started: time.Now(),
		Paths: []string{"/configz", "/healthz", "/metrics"},
	}
	if *s.Config.EnableProfilingHandler {
		pages.Paths = append(pages.Paths, "/debug/pprof/")
	}
	debug(http.HandlerFunc(pages.Flagz), "GET /flagz")
	debug(http.HandlerFunc(pages.Statusz), "GET /statusz")
	debug(route(s.runningPods), "GET /runningpods", "GET /runningpods/{$}")
	debug(route(s.containerLogs), "GET /containerLogs/{namespace}/{pod}/{container}")
	if !s.Config.Gates.TurnedOff("ContainerCheckpoint") {
		debug(route(s.checkpoint), "POST /checkpoint/{namespace}/{pod}/{container}")
	}
	for _, pod := range []string{"/{namespace}/{pod}", "/{namespace}/{pod}/{uid}"} {
		debug(route(s.run), "POST /run"+pod+"/{container}")
		for _, method := range []string{"GET", "POST"} {
			debug(s.stream("exec", s.exec), method+" /exec"+pod+"/{container}")
			debug(s.stream("attach", s.attach), method+" /attach"+pod+"/{container}")
			debug(s.stream(portForward, s.portForward), method+" /portForward"+pod)
		}
	}

	nodeLogs := disabled("logs endpoint is disabled.")
	if *s.Config.EnableSystemLogHandler {
		nodeLogs = http.StripPrefix("/logs", nodelog.New(s.nodeLogs, ptr.Deref(s.Config.EnableSystemLogQuery, false), s.Config.Gates))
	}
	debug(nodeLogs, "GET /logs/")

	profiles := disabled("profiling endpoint is disabled.")
	if debugging && *s.Config.EnableProfilingHandler {
		profiles = profileRoutes()
		if s.Config.EnableContentionProfiling {
			runtime.SetBlockProfileRate(1)
		}
	}
	debug(profiles, "GET /debug/pprof/")
	return mux
}

func profileRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/cmdline", pprof.Cmdline)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	return mux
}

func (s *Server) configz(w http.ResponseWriter, r *http.Request) error {
	// These carry credentials, which are kept from all but those who could read any pod's secrets anyway.
	masked := (s.Config.StaticPodURL != "" || len(s.Config.StaticPodURLHeader) > 0) && !s.auth.mayExec(r.Context())
	shown := s.Config.Shown(masked)
	return writeJSON(w, map[string]*kubeletv1beta1.KubeletConfiguration{"kubeletconfig": shown})
}

func disabled(message string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, message, http.StatusMethodNotAllowed)
	})
}

// A route is a handler that may return an error, but only before it has written anything. The error becomes the
// response, with the code of a statusError or else 500.
type route func(http.ResponseWriter, *http.Request) error

func (handle route) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := handle(w, r)
	if err == nil {
		return
	}
	code := http.StatusInternalServerError
	if known, ok := errors.AsType[*statusError](err); ok {
		code = known.code
	}
	// The API server quotes the body in its own errors, so unlike http.Error this adds no newline.
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(code)
	_, _ = io.WriteString(w, err.Error())
}

// A statusError is an error with an HTTP status code.
type statusError struct {
	code    int
	message string
}

func (r *statusError) Error() string { return r.message }

func statusErrorf(code int, format string, args ...any) error {
	return &statusError{code, fmt.Sprintf(format, args...)}
}

func writeJSON[T any](w http.ResponseWriter, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(data) // It fails only if the client has disconnected.
	return nil
}
