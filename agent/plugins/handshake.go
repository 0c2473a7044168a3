package plugins

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"keelson/agent/resources/socket"
	"keelson/internal/wake"
)

const (
	callTimeout     = 10 * time.Second
	registerTimeout = 3 * time.Minute
	// A plugin's socket file appears just before the plugin listens, so the first retry is quick.
	firstRetry = 10 * time.Millisecond
	maxRetry   = time.Minute
	// Failures are logged only once the back-off exceeds quietRetry.
	quietRetry = 500 * time.Millisecond
)

// register retries the handshake until it succeeds. It returns nil if ctx ends first.
func (r *Registry) register(ctx context.Context, path string) (deregister func()) {
	var logged string
	for backoff := wake.Backoff(firstRetry, maxRetry); ctx.Err() == nil; {
		deregister, err := r.handshake(ctx, path)
		if err == nil {
			return deregister
		}
		if backoff.Duration > quietRetry && ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			slog.Warn("Cannot register a plugin yet", "socket", path, "err", err)
		}
		wake.Sleep(ctx, backoff.Step(), nil)
	}
	return nil
}

func (r *Registry) handshake(ctx context.Context, path string) (deregister func(), err error) {
	conn, err := socket.Dial(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	plugin := registration.NewRegistrationClient(conn)

	infoCtx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	info, err := plugin.GetInfo(infoCtx, &registration.InfoRequest{})
	if err != nil {
		return nil, fmt.Errorf("GetInfo: %w", err)
	}
	handler, endpoint := r.handlers[info.Type], cmp.Or(info.Endpoint, path)
	refusal := fmt.Errorf("this node takes no plugins of the type %q", info.Type)
	if handler != nil {
		registerCtx, cancel := context.WithTimeout(ctx, registerTimeout)
		defer cancel()
		refusal = handler.Register(registerCtx, info.Name, endpoint, info.SupportedVersions)
	}

	notifyCtx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if refusal != nil {
		// Report the refusal even if the plugin could not be told of it.
		_, _ = plugin.NotifyRegistrationStatus(notifyCtx, &registration.RegistrationStatus{Error: refusal.Error()})
		return nil, fmt.Errorf("%s %q: %w", info.Type, info.Name, refusal)
	}
	deregister = func() {
		slog.Info("A plugin has gone", "type", info.Type, "name", info.Name, "endpoint", endpoint)
		handler.Deregister(info.Name, endpoint)
	}
	// If ctx has ended, the caller decides whether to deregister: it does not when the agent is stopping.
	if _, err := plugin.NotifyRegistrationStatus(notifyCtx, &registration.RegistrationStatus{PluginRegistered: true}); err != nil && ctx.Err() == nil {
		deregister()
		return nil, fmt.Errorf("tell %s %q that it is registered: %w", info.Type, info.Name, err)
	}
	slog.Info("Registered a plugin", "type", info.Type, "name", info.Name, "endpoint", endpoint)
	return deregister, nil
}
