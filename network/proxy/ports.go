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
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/kube-proxy/config/v1alpha1"

	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/network/proxy/health"
)

// claimHealthPort waits while the health port is held: another proxy holds it,
// and the two would overwrite each other's rules. It returns no listener if the
// port is off or cannot be opened for another reason, which serve reports.
func claimHealthPort(ctx context.Context, address netip.AddrPort) (net.Listener, error) {
	for logged := false; address.IsValid(); logged = true {
		listener, err := net.Listen("tcp", address.String())
		if !errors.Is(err, syscall.EADDRINUSE) {
			return listener, nil
		}
		if !logged {
			slog.Warn("The proxy half waits for its health port; is kube-proxy still running on this node?", "address", address.String())
		}
		if !wake.Sleep(ctx, 250*time.Millisecond, nil) {
			return nil, ctx.Err()
		}
	}
	return nil, nil
}

// serve answers on an address until ctx ends. It opens the listener if it gets none.
func (p *Proxy) serve(ctx context.Context, address netip.AddrPort, listener net.Listener, routes http.Handler) error {
	if !address.IsValid() {
		return nil
	}
	defer writes.Report(ctx, toKernel(portKind, address.String()), nil)
	for listener == nil {
		var err error
		listener, err = net.Listen("tcp", address.String())
		if writes.Report(ctx, toKernel(portKind, address.String()), err); err == nil {
			break
		} else if p.config.BindHardFail {
			return fmt.Errorf("proxy half: %w", err)
		}
		if !wake.Sleep(ctx, 5*time.Second, nil) {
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
	// With legacy iptables a scrape runs programs, so their number has a limit.
	routes.Handle("/metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 8}))
	routes.HandleFunc("/configz", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(map[string]v1alpha1.KubeProxyConfiguration{v1alpha1.GroupName: inEffect})
	})
	routes.Handle("/proxyMode", text(active.name))
	routes.Handle("/healthz", text("ok"))
	if p.config.Profiling {
		routes.HandleFunc("/debug/pprof/", pprof.Index)
		routes.HandleFunc("/debug/pprof/profile", pprof.Profile)
		routes.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	return routes
}
