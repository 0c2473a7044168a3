// Package shutdown owns graceful node shutdown: it holds a logind inhibitor lock to delay a power-off or
// reboot, and terminates the pods by priority meanwhile. Stock's counterpart is the node shutdown manager.
package shutdown

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"keelson/internal/podspec"
	"keelson/internal/wake"
)

const (
	// killMargin is the time after a grace period for a kill to take effect, and its status to be written.
	killMargin = 2 * time.Second
	// flushTimeout limits the wait for an API server, which may have been one of the pods.
	flushTimeout = 5 * time.Second
)

// errStaticStopped ends the agent. Nothing replaces a static pod that has failed, and it may be the control plane.
var errStaticStopped = errors.New("the shutdown was cancelled after static pods had stopped; exiting, so that the next start runs them again")

// A Node is what a shutdown acts on.
type Node interface {
	// SetShuttingDown makes the node NotReady and has it refuse pods, or undoes that.
	SetShuttingDown(bool)
	Pods() []*v1.Pod
	// Stop returns when the pod has stopped and its volumes are released.
	Stop(ctx context.Context, pod *v1.Pod, grace time.Duration) error
	// Flush returns when the API has the statuses of the node and its pods.
	Flush(ctx context.Context) error
}

// logind is one connection to the login manager.
type logind interface {
	io.Closer
	// RaiseDelay tries to raise InhibitDelayMaxSec to want, and returns the value in effect.
	RaiseDelay(ctx context.Context, want time.Duration) (time.Duration, error)
	// Inhibit takes a delay lock, which lasts until it is closed, even if the connection ends.
	Inhibit(ctx context.Context) (io.Closer, error)
	ShuttingDown(ctx context.Context) (bool, error)
	// WaitForSignal returns when ShuttingDown may have changed, and fails if the connection must be made anew.
	WaitForSignal(ctx context.Context) error
}

// An Inhibitor delays the machine's shutdown until its pods have terminated.
type Inhibitor struct {
	node    Node
	stages  stages
	record  *record
	connect func(context.Context) (logind, error)

	// lock is nil while none is held.
	lock io.Closer
	// cancelShutdown stops terminating pods, and waits for that goroutine. It is nil unless the machine is shutting down.
	cancelShutdown func()
	// staticStopped is owned by the goroutine that terminates pods, until cancelShutdown has returned.
	staticStopped bool
	// lastError is the last logind error that was seen. Taking a lock clears it.
	lastError string
}

// New returns nil if the configuration asks for no graceful shutdown.
func New(cfg *kubeletv1beta1.KubeletConfiguration, rootDir string, node Node, metrics prometheus.Registerer) (*Inhibitor, error) {
	all, err := parseStages(cfg)
	if err != nil || all.total() == 0 {
		return nil, err
	}
	connect := func(ctx context.Context) (logind, error) { return dial(ctx, logindDropIn) }
	return &Inhibitor{node: node, stages: all, record: newRecord(rootDir, metrics), connect: connect}, nil
}

// Run watches logind until ctx ends, and reconnects with a back-off. It fails if a shutdown is cancelled after
// a static pod was terminated, since only a restart of the agent runs that pod again.
func (in *Inhibitor) Run(ctx context.Context) error {
	defer func() {
		if in.cancelShutdown != nil {
			in.cancelShutdown()
		}
		closeIfSet(in.lock)
	}()
	initial := wake.Backoff(time.Second, 30*time.Second)
	for backoff := initial; ; {
		err := in.watchLogind(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if errors.Is(err, errStaticStopped) {
			return err
		}
		if in.lastError == "" {
			backoff = initial
		}
		if err.Error() != in.lastError && in.cancelShutdown == nil {
			slog.Warn("Not in touch with logind, so a shutdown would not stop pods first; will retry", "err", err)
		}
		in.lastError = err.Error()
		if !wake.Sleep(ctx, backoff.Step(), nil) {
			return nil
		}
	}
}

// watchLogind acts on logind's state and never on a signal's contents, which anyone on the bus could send.
func (in *Inhibitor) watchLogind(ctx context.Context) error {
	bus, err := in.connect(ctx)
	if err != nil {
		return err
	}
	defer closeIfSet(bus)
	delay, err := bus.RaiseDelay(ctx, in.stages.total())
	if err != nil {
		return err
	}
	if delay < in.stages.total() {
		slog.Warn("logind will not wait for the whole shutdown grace period, so each part of it is shortened. "+
			"Look for InhibitDelayMaxSec in: systemd-analyze cat-config systemd/logind.conf", "want", in.stages.total(), "allowed", delay)
	}
	// A logind that has restarted may not know the old lock.
	for locked := false; ; {
		down, err := bus.ShuttingDown(ctx)
		if err != nil {
			return err
		}
		switch {
		case down && in.cancelShutdown == nil:
			in.beginShutdown(ctx, delay)
		case !down && in.cancelShutdown != nil:
			slog.Info("The shutdown was cancelled")
			in.cancelShutdown()
			in.cancelShutdown = nil
			in.node.SetShuttingDown(false)
			if in.staticStopped {
				return errStaticStopped
			}
		}
		if !down && (!locked || in.lock == nil) {
			lock, err := bus.Inhibit(ctx)
			if err != nil {
				return fmt.Errorf("take an inhibitor lock: %w", err)
			}
			closeIfSet(in.lock)
			in.lock, locked, in.lastError = lock, true, ""
			slog.Info("A shutdown will wait for pods to stop", "for", min(delay, in.stages.total()))
		}
		if err := bus.WaitForSignal(ctx); err != nil {
			return err
		}
	}
}

// beginShutdown stops the pods in the background, and then lets the shutdown go on.
func (in *Inhibitor) beginShutdown(ctx context.Context, delay time.Duration) {
	slog.Info("The machine is shutting down; stopping pods")
	in.node.SetShuttingDown(true)
	ctx, cancel := context.WithTimeout(ctx, delay)
	lock := in.lock
	var group sync.WaitGroup
	in.lock, in.cancelShutdown = nil, func() { cancel(); group.Wait() }
	group.Go(func() {
		defer closeIfSet(lock)
		start := time.Now()
		in.record.save(times{Start: start})
		in.stopAll(ctx, in.stages.scaledTo(delay))
		in.record.save(times{start, time.Now()})
		slog.Info("Letting the shutdown go on", "after", time.Since(start).Round(time.Millisecond))
	})
}

func (in *Inhibitor) stopAll(ctx context.Context, all stages) {
	deadline, _ := ctx.Deadline()
	groups := all.group(in.node.Pods())
	for i, pods := range groups {
		if len(pods) == 0 || ctx.Err() != nil {
			continue
		}
		period := min(all[i].period, time.Until(deadline)-killMargin)
		stage, cancel := context.WithTimeout(ctx, max(period, time.Second)+killMargin)
		in.stop(stage, pods, period)
		// Flush now, since the next stage may terminate the API server or the network path to it.
		if slices.ContainsFunc(groups[i+1:], func(later []*v1.Pod) bool { return len(later) > 0 }) {
			in.flush(stage)
		}
		cancel()
	}
	in.flush(ctx)
}

func (in *Inhibitor) stop(ctx context.Context, pods []*v1.Pod, period time.Duration) {
	var group sync.WaitGroup
	for _, pod := range pods {
		in.staticStopped = in.staticStopped || podspec.IsStatic(pod)
		group.Go(func() {
			if err := in.node.Stop(ctx, pod, gracePeriod(pod, period)); err != nil {
				slog.Warn("A pod has not stopped in its time", "pod", pod.Namespace+"/"+pod.Name, "err", err)
			}
		})
	}
	group.Wait()
}

func (in *Inhibitor) flush(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	if err := in.node.Flush(ctx); err != nil {
		slog.Warn("Not every final status has reached the API server", "err", err)
	}
}

func closeIfSet(c io.Closer) {
	if c != nil {
		_ = c.Close() // It is gone either way.
	}
}
