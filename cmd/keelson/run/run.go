// Package run owns the daemon: `keelson` without a subcommand, or through a link named kubelet. It loads the
// configuration, sets up the process, and runs the kubelet half and the proxy half.
package run

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"keelson/agent"
	"keelson/agent/config"
	"keelson/agent/node"
	"keelson/agent/rootdir"
	"keelson/cmd/keelson/internal/lock"
	"keelson/cmd/keelson/internal/process"
	"keelson/internal/follower"
	"keelson/internal/safepath"
	"keelson/internal/selinux"
	"keelson/internal/writes"
	"keelson/network/proxy"
	"keelson/systemd"
)

// Main runs the daemon with the kubelet's flags. For --help, it prints usage and then the flags.
func Main(ctx context.Context, args []string, usage string, out io.Writer) error {
	cfg, warnings, err := config.Load(args)
	switch request, wantsVersion := errors.AsType[config.VersionRequest](err); {
	case errors.Is(err, config.ErrHelp):
		_, err = fmt.Fprint(out, usage, config.FlagUsage())
		return err
	case wantsVersion:
		_, err = fmt.Fprintln(out, request.Line)
		return err
	case err != nil:
		return err
	}
	process.SetLogger(cfg.Logging.Format, int(cfg.Logging.Verbosity))
	slog.Info("Starting Keelson", "version", cfg.Release, "node", cfg.NodeName)
	effective, err := cfg.ForLog()
	if err != nil {
		return err
	}
	slog.Info("Effective KubeletConfiguration", "config", effective)
	for _, warning := range warnings {
		slog.Warn(warning)
	}
	if err := safepath.Supported(); err != nil {
		return err
	}
	if cfg.LockFile != "" {
		release, err := lock.Wait(ctx, cfg.LockFile)
		if err != nil {
			return fmt.Errorf("--lock-file: %w", err)
		}
		defer release()
	}
	if cfg.ExitOnLockContention {
		if ctx, err = lock.UntilWanted(ctx, cfg.LockFile); err != nil {
			return fmt.Errorf("--exit-on-lock-contention: watch %s: %w", cfg.LockFile, err)
		}
	}
	release, err := lock.RootDir(ctx, cfg.RootDir)
	if err != nil {
		return err
	}
	defer release()
	return runNode(ctx, cfg)
}

// runNode runs the kubelet half, and the proxy half if it is asked for, until
// ctx ends or one of them fails.
func runNode(ctx context.Context, cfg *config.Config) error {
	failures := writes.New()
	ctx = writes.With(ctx, failures)
	var halves []func(context.Context) error
	var agentProxy agent.Proxy
	var kubelet *agent.Agent
	var supervised []systemd.Half
	if cfg.ProxyConfig != "" || cfg.ProxyMode != "" {
		options := proxy.Options{
			ConfigFile: cfg.ProxyConfig, Mode: cfg.ProxyMode, NodeName: cfg.NodeName, NodeIPs: cfg.NodeIPs, Release: cfg.Release, KubeletGates: cfg.FeatureGates,
		}
		if cfg.Kubeconfig != "" {
			options.Connection = func() *rest.Config { return kubelet.Connection() }
			options.Follower = func() *follower.Follower { return kubelet.Follower() }
		}
		half, err := proxy.New(options)
		if err != nil {
			return err
		}
		halves, agentProxy, supervised = append(halves, half.Run), half, append(supervised, half)
	}
	kubelet, err := agent.New(cfg, agentProxy, failures)
	if err != nil {
		return err
	}
	halves = append(halves, kubelet.Run)
	// The kernel is changed last, so that a start that fails on bad input leaves it as it was.
	if err := node.TuneKernel("/proc/sys", cfg.ProtectKernelDefaults); err != nil {
		return err
	}
	if err := rootdir.Prepare(cfg.RootDir, selinux.Enabled()); err != nil {
		return err
	}
	process.SetOOMScoreAdj(int(*cfg.OOMScoreAdj))
	process.SetMaxOpenFiles(cfg.MaxOpenFiles)

	group, ctx := errgroup.WithContext(ctx)
	for _, half := range halves {
		group.Go(func() error { return half(ctx) })
	}
	// systemd is notified without waiting for the API server, which may be one of this node's static pods.
	go systemd.Supervise(ctx, append([]systemd.Half{kubelet}, supervised...)...)
	<-ctx.Done()
	slog.Info("Stopping Keelson; pods keep running")
	return group.Wait()
}
