package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"k8s.io/client-go/rest"

	"keelson/internal/gates"
	"keelson/internal/kube"
	"keelson/internal/wake"
	"keelson/network/proxy/config"
)

// prepare checks a configuration. It returns a nil client if the connection is shared.
func (p *Proxy) prepare(cfg *config.Config) (*kube.Client, error) {
	if err := checkMode(cfg.Mode); err != nil || p.sharesConnection(cfg) {
		return nil, err
	}
	return p.connect(cfg)
}

// setConfig makes a configuration the current one, if it is usable.
func (p *Proxy) setConfig(cfg *config.Config) (err error) {
	if p.client, err = p.prepare(cfg); err != nil {
		return err
	}
	p.config = cfg
	for _, warning := range slices.Concat(cfg.Warnings, gates.Misplaced(p.options.KubeletGates, p.gates().Given)) {
		slog.Warn(warning)
	}
	return nil
}

// gates returns the feature gates of the current configuration, which are the proxy half's own.
func (p *Proxy) gates() gates.Set { return p.config.Gates(p.options.Release) }

func (p *Proxy) sharesConnection(cfg *config.Config) bool {
	return cfg.Kubeconfig == "" && p.options.Connection != nil
}

// connect returns a client on the kubelet half's connection, or else on the kubeconfig, --master or the pod's service
// account.
func (p *Proxy) connect(cfg *config.Config) (_ *kube.Client, err error) {
	connection := &rest.Config{}
	if p.sharesConnection(cfg) {
		connection = p.options.Connection()
	} else if cfg.Kubeconfig != "" {
		if connection, err = kube.LoadConfig(cfg.Kubeconfig); err != nil {
			return nil, fmt.Errorf("proxy half: %w", err)
		}
	} else if cfg.Master == "" {
		if connection, err = rest.InClusterConfig(); err != nil {
			return nil, fmt.Errorf("the proxy half has no kubeconfig (clientConnection.kubeconfig or --kubeconfig): %w", err)
		}
	}
	connection.Host = cmp.Or(cfg.Master, connection.Host)
	connection.ContentType, connection.QPS, connection.Burst = cfg.ContentType, cfg.QPS, int(cfg.Burst)
	return kube.New(connection)
}

// configPollPeriod is the time between two checks of the configuration file's size and modification time.
const configPollPeriod = 5 * time.Second

// A configChange is the error that ends a run because the configuration file has changed.
type configChange struct{ next *config.Config }

func (configChange) Error() string {
	return "the proxy half's configuration file has changed, and takes effect at the next start"
}

// watchConfig returns a configChange once the file holds a different configuration that this node can run. An unusable
// one must not end the daemon, so it is logged and the current one stays.
func (p *Proxy) watchConfig(ctx context.Context, current *config.Config) error {
	if p.options.ConfigFile == "" {
		return nil
	}
	var seen, read string
	for wake.Sleep(ctx, configPollPeriod, nil) {
		// The file is read only after it has stayed the same for a period, since it may be half written.
		if now := fileVersion(p.options.ConfigFile); now != seen || now == read {
			seen = now
			continue
		}
		read = seen
		next, err := config.LoadInMode(p.options.ConfigFile, p.options.Mode)
		if err == nil && next.SameAs(current) {
			continue
		} else if err == nil {
			next.Master = current.Master
			err = p.canRun(ctx, next)
		}
		if err == nil {
			return configChange{next}
		} else if !errors.Is(err, context.Canceled) {
			slog.Error("The proxy half's configuration file has changed and cannot be used; the last good one stays in effect", "err", err)
		}
	}
	return nil
}

func (p *Proxy) canRun(ctx context.Context, cfg *config.Config) error {
	if _, err := p.prepare(cfg); err != nil {
		return err
	}
	_, err := chooseMode(ctx, cfg.Mode)
	return err
}

// fileVersion returns a text that changes with a file. It follows symbolic links, since a ConfigMap volume is updated
// through one.
func fileVersion(path string) string {
	info, err := os.Stat(path)
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(info.Size(), info.ModTime().UnixNano())
}
