// Keelson is a Kubernetes node agent that does the work of both the kubelet and kube-proxy.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"keelson/agent/config"
	"keelson/cmd/keelson/takeover"
	"keelson/cmd/keelson/why"
	"keelson/internal/version"
	"keelson/network/proxy"
)

const usage = `Usage:
  keelson [flags]            run the kubelet half; --proxy-config or --proxy-mode adds the proxy half
  keelson proxy [flags]      run the proxy half alone, with kube-proxy's flags
  keelson why POD            say what a pod, a service/NAME or the node waits for
  keelson pods               list the pods, each with the step that blocks it
  keelson completion SHELL   print a completion script for bash, zsh or fish
  keelson services [flags]   print the Services as the proxy half sees them
  keelson cleanup [flags]    remove the proxy half's rules
  keelson doctor [flags]     check whether this node can switch to Keelson
  keelson install [flags]    switch it over, with its pods running
  keelson uninstall [flags]  give it back to stock

Through a link named kubelet or kube-proxy, Keelson takes that program's flags.
Through one named kubectl-keelson, why and pods work from anywhere.

Flags:
`

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	// After the first signal, a second one ends the process at once.
	context.AfterFunc(ctx, stop)
	setLogger("text", 0)
	spareMemory()

	err := run(ctx, filepath.Base(os.Args[0]), os.Args[1:])
	switch {
	case err == nil, errors.Is(err, config.ErrHelp):
	case ctx.Err() != nil && errors.Is(err, context.Canceled):
	default:
		fmt.Fprintln(os.Stderr, "keelson:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, program string, args []string) error {
	if program == "kube-proxy" {
		return proxy.Main(ctx, args)
	}
	if program == "kubectl-keelson" {
		return why.Main(ctx, args, true, os.Stdout)
	}
	if program == "kubectl_complete-keelson" {
		return why.Main(ctx, append([]string{why.CompleteCommand}, args...), true, os.Stdout)
	}
	if program != "kubelet" && len(args) > 0 {
		if why.Handles(args[0]) {
			return why.Main(ctx, args, false, os.Stdout)
		}
		switch args[0] {
		case "proxy":
			return proxy.Main(ctx, args[1:])
		case "cleanup":
			return proxy.Cleanup(ctx, args[1:])
		case "doctor", "install", "uninstall":
			return takeover.Main(ctx, args[0], args[1:], os.Stdout)
		case "services":
			return proxy.Services(ctx, args[1:], os.Stdout)
		}
	}
	cfg, warnings, err := config.Load(args)
	switch asked, forVersion := errors.AsType[config.VersionRequest](err); {
	case errors.Is(err, config.ErrHelp):
		_, err = fmt.Print(usage, config.FlagUsage())
		return err
	case forVersion:
		_, err = fmt.Println(asked.Line)
		return err
	case err != nil:
		return err
	}
	setLogger(cfg.Logging.Format, int(cfg.Logging.Verbosity))
	slog.Info("Starting Keelson", "version", version.String(), "node", cfg.NodeName)
	for _, warning := range warnings {
		slog.Warn(warning)
	}
	release, err := takeover.Claim(ctx, cfg.RootDir)
	if err != nil {
		return err
	}
	defer release()
	return runNode(ctx, cfg)
}
