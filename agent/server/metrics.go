package server

import (
	"context"
	"fmt"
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

func (s *Server) healthz(w http.ResponseWriter, _ *http.Request) error {
	err := s.Healthy()
	s.slis.Record("ping", nil)
	s.slis.Record("syncloop", err)
	if err != nil {
		return fmt.Errorf("healthz check failed: %w", err)
	}
	_, _ = io.WriteString(w, "ok")
	return nil
}

func (s *Server) summary(w http.ResponseWriter, r *http.Request) error {
	ctx, cancel := context.WithTimeout(r.Context(), usageTimeout)
	defer cancel()
	summary, err := s.Usage.Summary(ctx, r.URL.Query().Get("only_cpu_and_memory") == "true")
	if err != nil {
		return err
	}
	return writeJSON(w, summary)
}

// serveUsage serves the metrics that a method of Usage writes.
func (s *Server) serveUsage(write func(context.Context, io.Writer) error) http.Handler {
	return s.gzip.wrap(route(func(w http.ResponseWriter, r *http.Request) error {
		ctx, cancel := context.WithTimeout(r.Context(), usageTimeout)
		defer cancel()
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		return write(ctx, w)
	}))
}
