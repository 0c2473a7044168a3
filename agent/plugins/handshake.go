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
	// A socket appears just before its owner listens, so the first retry is quick.
	firstRetry = 10 * time.Millisecond
	lastRetry  = time.Minute
	// Until retries are this far apart, a failure is not worth a line in the log.
	quietRetry = 500 * time.Millisecond
)

// register repeats the handshake until it succeeds, and returns its undo, or nil if ctx ends first.
func (r *Registry) register(ctx context.Context, path string) (deregister func()) {
	var logged string
	for pause := firstRetry; ctx.Err() == nil; pause = min(2*pause, lastRetry) {
		deregister, err := r.handshake(ctx, path)
		if err == nil {
			return deregister
		}
		if pause > quietRetry && ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			slog.Warn("Cannot register a plugin yet", "socket", path, "err", err)
		}
		wake.Sleep(ctx, pause, nil)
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

	asking, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	info, err := plugin.GetInfo(asking, &registration.InfoRequest{})
	if err != nil {
		return nil, fmt.Errorf("GetInfo: %w", err)
	}
	handler, endpoint := r.handlers[info.Type], cmp.Or(info.Endpoint, path)
	refusal := fmt.Errorf("this node takes no plugins of the type %q", info.Type)
	if handler != nil {
		registering, cancel := context.WithTimeout(ctx, registerTimeout)
		defer cancel()
		refusal = handler.Register(registering, info.Name, endpoint, info.SupportedVersions)
	}

	telling, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if refusal != nil {
		// The refusal matters more than whether the plugin heard it.
		_, _ = plugin.NotifyRegistrationStatus(telling, &registration.RegistrationStatus{Error: refusal.Error()})
		return nil, fmt.Errorf("%s %q: %w", info.Type, info.Name, refusal)
	}
	deregister = func() {
		slog.Info("A plugin has gone", "type", info.Type, "name", info.Name, "endpoint", endpoint)
		handler.Deregister(info.Name, endpoint)
	}
	// If ctx has ended, the caller knows whether the plugin has gone or the agent is stopping.
	if _, err := plugin.NotifyRegistrationStatus(telling, &registration.RegistrationStatus{PluginRegistered: true}); err != nil && ctx.Err() == nil {
		deregister()
		return nil, fmt.Errorf("tell %s %q that it is registered: %w", info.Type, info.Name, err)
	}
	slog.Info("Registered a plugin", "type", info.Type, "name", info.Name, "endpoint", endpoint)
	return deregister, nil
}
