package proxy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync/atomic"
	"time"

	"keelson/internal/wake"
	"keelson/internal/writes"
)

// A yielder stops the proxy half while kube-proxy runs on the node, as it does again after
// "kubeadm upgrade". Side by side they would overwrite, or hide, each other's rules.
type yielder struct {
	yielding atomic.Bool
	changed  wake.Signal
}

func newYielder() *yielder { return &yielder{changed: wake.New()} }

func (y *yielder) set(kubeProxyRuns bool) {
	if y.yielding.Swap(kubeProxyRuns) != kubeProxyRuns {
		y.changed.Send()
	}
}

// run calls standBy while kube-proxy runs and serve otherwise. It waits for one to return before it starts the other.
func (y *yielder) run(ctx context.Context, serve, standBy func(context.Context) error) error {
	for ctx.Err() == nil {
		yielding, work := y.yielding.Load(), serve
		if yielding {
			work = standBy
		}
		workCtx, cancel := context.WithCancel(ctx)
		done := make(chan error, 1)
		go func() { done <- work(workCtx) }()
		for y.yielding.Load() == yielding {
			select {
			case <-y.changed:
			case err := <-done:
				cancel()
				return err
			}
		}
		cancel()
		<-done
	}
	return nil
}

// standBy leaves Services to kube-proxy until ctx ends. Keelson's rules keep serving until kube-proxy has written its
// own. They are then removed, since nothing updates them any more.
func standBy(ctx context.Context, metrics netip.AddrPort) error {
	slog.Warn(`kube-proxy runs on this node, so the proxy half leaves Services to it; "keelson install" moves it off`)
	stopped, write := time.Now(), kernelWrite("handover of Services to kube-proxy", "")
	defer writes.Report(ctx, write, nil)
	retryWrite(ctx, write, wake.Backoff(minRetryDelay, maxRetryDelay), func() error {
		err := KubeProxySynced(ctx, metrics, stopped)
		if errors.Is(err, errNoRules) {
			return err
		} else if err != nil {
			// kube-proxy's metrics address may have changed since its configuration was copied, so ask the kernel.
			if missing := kubeProxyHasRules(ctx); missing != nil {
				return fmt.Errorf("%w; %w", missing, err)
			}
		}
		return RemoveRules(ctx)
	})
	<-ctx.Done()
	return nil
}
