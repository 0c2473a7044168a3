package proxy

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/kube-proxy/config/v1alpha1"

	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/internal/zpages"
	"keelson/network/proxy/health"
)

// claimHealthPort waits while the health port is in use: another proxy then runs, and the two would overwrite each
// other's rules. It returns a nil listener if the port is turned off, or fails for another reason, which serve reports.
func claimHealthPort(ctx context.Context, address netip.AddrPort) (listener net.Listener, _ error) {
	if !address.IsValid() {
		return nil, nil
	}
	warn := sync.OnceFunc(func() {
		slog.Warn("The proxy half waits for its health port; is kube-proxy still running on this node?", "address", address.String())
	})
	err := wait.PollUntilContextCancel(ctx, 250*time.Millisecond, true, func(context.Context) (done bool, err error) {
		if listener, err = net.Listen("tcp", address.String()); errors.Is(err, syscall.EADDRINUSE) {
			warn()
			return false, nil
		}
		return true, nil
	})
	return listener, err
}

// serve runs an HTTP server until ctx ends. If listener is nil, it opens one, and retries unless bindAddressHardFail is
// set.
func (p *Proxy) serve(ctx context.Context, address netip.AddrPort, listener net.Listener, routes http.Handler) error {
	if !address.IsValid() {
		return nil
	}
	write := kernelWrite(portKind, address.String())
	defer writes.Report(ctx, write, nil)
	for listener == nil {
		var err error
		listener, err = net.Listen("tcp", address.String())
		if writes.Report(ctx, write, err); err != nil && p.config.BindHardFail {
			return fmt.Errorf("proxy half: %w", err)
		} else if err != nil && !wake.Sleep(ctx, 5*time.Second, nil) {
			return ctx.Err()
		}
	}
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve on %s: %w", address, err)
	}
	return nil
}

func healthRoutes(status *health.Status, m *metrics) http.Handler {
	routes := http.NewServeMux()
	routes.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) {
		m.healthz.WithLabelValues(strconv.Itoa(status.Healthz(w))).Inc()
	})
	routes.HandleFunc("/livez", func(w http.ResponseWriter, _ *http.Request) {
		m.livez.WithLabelValues(strconv.Itoa(status.Livez(w))).Inc()
	})
	return routes
}

func (p *Proxy) metricsRoutes(active mode, m *metrics) http.Handler {
	text := func(body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/plain; charset=utf-8")
			_, _ = io.WriteString(w, body)
		}
	}
	routes, inEffect := http.NewServeMux(), p.config.InEffect(active.name)
	inEffect.APIVersion, inEffect.Kind = v1alpha1.SchemeGroupVersion.String(), "KubeProxyConfiguration"
	// With legacy iptables a scrape starts programs, so concurrent scrapes are limited.
	// The pages are a few kilobytes, and a compressor would stay resident with a megabyte.
	routes.Handle("/metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 8, DisableCompression: true}))
	routes.HandleFunc("/configz", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(map[string]v1alpha1.KubeProxyConfiguration{v1alpha1.GroupName: inEffect})
	})
	routes.Handle("/proxyMode", text(active.name))
	slis := zpages.NewSLIs()
	routes.HandleFunc("/healthz", func(w http.ResponseWriter, r *http.Request) {
		slis.Record("ping", nil)
		text("ok")(w, r)
	})
	routes.Handle("/metrics/slis", promhttp.HandlerFor(slis, promhttp.HandlerOpts{DisableCompression: true}))
	pages := zpages.Pages{
		Component: "kube-proxy", Gates: p.gates(), Flags: p.options.flags, Started: p.started,
		Paths: []string{"/configz", "/healthz", "/metrics", "/proxyMode"},
	}
	if p.config.Profiling {
		pages.Paths = append(pages.Paths, "/debug/pprof/")
		routes.HandleFunc("/debug/pprof/", pprof.Index)
		routes.HandleFunc("/debug/pprof/profile", pprof.Profile)
		routes.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	routes.HandleFunc("GET /flagz", pages.Flagz)
	routes.HandleFunc("GET /statusz", pages.Statusz)
	return routes
}
