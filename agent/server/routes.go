package server

import (
	"net/http"
	"net/http/pprof"
	"runtime"

	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
)

func (s *Server) readOnlyRoutes() *http.ServeMux {
	mux := s.healthRoutes()
	mux.Handle("GET /pods", route(s.listPods))
	mux.Handle("GET /pods/{$}", route(s.listPods))
	mux.Handle("GET /metrics", s.serveRegistry(s.metrics))
	mux.Handle("GET /metrics/slis", s.serveRegistry(s.slis.registry))
	mux.Handle("GET /metrics/probes", s.serveRegistry(s.probeMetrics))
	mux.Handle("GET /metrics/resource", s.gzip.wrap(scrape(s.usage.WriteResource)))
	mux.Handle("GET /metrics/cadvisor", s.gzip.wrap(scrape(s.usage.WriteCAdvisor)))
	mux.Handle("GET /stats/summary", route(s.summary))
	return mux
}

func (s *Server) allRoutes() *http.ServeMux {
	mux := s.readOnlyRoutes()
	debugging := *s.cfg.EnableDebuggingHandlers
	debug := func(handler http.Handler, patterns ...string) {
		if !debugging {
			handler = disabled("Debug endpoints are disabled.")
		}
		for _, pattern := range patterns {
			mux.Handle(pattern, handler)
		}
	}
	debug(s.why, "GET /why/")
	debug(route(s.configz), "GET /configz")
	debug(route(s.runningPods), "GET /runningpods", "GET /runningpods/{$}")
	debug(route(s.containerLogs), "GET /containerLogs/{namespace}/{pod}/{container}")
	if !s.cfg.NoCheckpoints {
		debug(route(s.checkpoint), "POST /checkpoint/{namespace}/{pod}/{container}")
	}
	for _, pod := range []string{"/{namespace}/{pod}", "/{namespace}/{pod}/{uid}"} {
		debug(route(s.run), "POST /run"+pod+"/{container}")
		for _, method := range []string{"GET", "POST"} {
			debug(s.stream(s.exec), method+" /exec"+pod+"/{container}")
			debug(s.stream(s.attach), method+" /attach"+pod+"/{container}")
			debug(s.stream(s.portForward), method+" /portForward"+pod)
		}
	}

	nodeLogs := disabled("logs endpoint is disabled.")
	if *s.cfg.EnableSystemLogHandler {
		nodeLogs = http.StripPrefix("/logs", http.FileServerFS(confinedFS(s.nodeLogs)))
	}
	debug(nodeLogs, "GET /logs/")

	profiles := disabled("profiling endpoint is disabled.")
	if debugging && *s.cfg.EnableProfilingHandler {
		profiles = profileRoutes()
		if s.cfg.EnableContentionProfiling {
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

func (s *Server) configz(w http.ResponseWriter, _ *http.Request) error {
	shown := s.cfg.DeepCopy()
	shown.APIVersion, shown.Kind = kubeletv1beta1.SchemeGroupVersion.String(), "KubeletConfiguration"
	for name := range shown.StaticPodURLHeader {
		shown.StaticPodURLHeader[name] = []string{"<masked>"} // These carry credentials.
	}
	return writeJSON(w, map[string]*kubeletv1beta1.KubeletConfiguration{"kubeletconfig": shown})
}

func disabled(message string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, message, http.StatusMethodNotAllowed)
	})
}
