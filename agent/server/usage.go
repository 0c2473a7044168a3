package server

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// usageTimeout fails a request that is waiting for the runtime's first response before the scraper itself times out.
const usageTimeout = 8 * time.Second

// Usage reports the resource usage of the node and its pods. A method that fails has written nothing.
type Usage interface {
	Summary(ctx context.Context, brief bool) (*statsapi.Summary, error)
	WriteResource(ctx context.Context, w io.Writer) error
	WriteCAdvisor(ctx context.Context, w io.Writer) error
}

func (s *Server) serveRegistry(registry prometheus.Gatherer) http.Handler {
	return s.gzip.wrap(promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError, DisableCompression: true}))
}

func startTime() prometheus.Collector {
	gauge := prometheus.NewGauge(prometheus.GaugeOpts{Name: "process_start_time_seconds", Help: "When the agent started, in seconds since 1970."})
	gauge.SetToCurrentTime()
	return gauge
}

func (s *Server) summary(w http.ResponseWriter, r *http.Request) error {
	ctx, cancel := context.WithTimeout(r.Context(), usageTimeout)
	defer cancel()
	summary, err := s.usage.Summary(ctx, r.URL.Query().Get("only_cpu_and_memory") == "true")
	if err != nil {
		return err
	}
	return writeJSON(w, summary)
}

func scrape(write func(context.Context, io.Writer) error) route {
	return func(w http.ResponseWriter, r *http.Request) error {
		ctx, cancel := context.WithTimeout(r.Context(), usageTimeout)
		defer cancel()
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		return write(ctx, w)
	}
}
