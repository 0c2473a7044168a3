// Keelson is a Kubernetes node agent that does the work of both the kubelet and kube-proxy.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"keelson/cmd/keelson/internal/process"
	"keelson/cmd/keelson/proxy"
	"keelson/cmd/keelson/run"
	"keelson/cmd/keelson/services"
	"keelson/cmd/keelson/takeover"
	"keelson/cmd/keelson/why"
)

const usage = `Usage:
  keelson [flags]            run the kubelet half; --proxy-config or --proxy-mode adds the proxy half
  keelson proxy [flags]      run the proxy half alone, with kube-proxy's flags
  keelson why POD            say what a pod, a service/NAME or the node waits for
  keelson pods               list the pods, each with the step that blocks it
  keelson completion SHELL   print a completion script for bash, zsh or fish
  keelson services [flags]   print the Services as the proxy half sees them
  keelson cleanup [flags]    remove the rules of Services and network policies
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
	process.SetLogger("text", 0)
	process.TuneMemory()

	err := dispatch(ctx, filepath.Base(os.Args[0]), os.Args[1:])
	if interrupted := ctx.Err() != nil && errors.Is(err, context.Canceled); err != nil && !interrupted {
		fmt.Fprintln(os.Stderr, "keelson:", err)
		os.Exit(1)
	}
}

// dispatch picks the command by the name under which the program was started, and then by its first argument.
func dispatch(ctx context.Context, program string, args []string) error {
	switch {
	case program == "kube-proxy":
		return proxy.Main(ctx, args, os.Stdout)
	case program == "kubectl-keelson":
		return why.Main(ctx, args, true, os.Stdout)
	case program == "kubectl_complete-keelson":
		return why.Main(ctx, append([]string{why.CompleteCommand}, args...), true, os.Stdout)
	case program == "kubelet" || len(args) == 0:
		return run.Main(ctx, args, usage, os.Stdout)
	}
	switch args[0] {
	case "why", "pods", "completion", why.CompleteCommand:
		return why.Main(ctx, args, false, os.Stdout)
	case "proxy":
		return proxy.Main(ctx, args[1:], os.Stdout)
	case "cleanup":
		return proxy.Cleanup(ctx, args[1:], os.Stdout)
	case "services":
		return services.Main(ctx, args[1:], os.Stdout)
	case "doctor", "install", "uninstall":
		return takeover.Main(ctx, args[0], args[1:], os.Stdout)
	}
	return run.Main(ctx, args, usage, os.Stdout)
}
