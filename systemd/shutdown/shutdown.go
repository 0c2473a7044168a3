// Package shutdown owns graceful node shutdown: it has logind delay a power-off
// or reboot, and stops the pods by priority meanwhile.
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
	// margin is the time after a grace period for a kill to take effect, and its status to be written.
	margin = 2 * time.Second
	// flushPatience limits the wait for an API server, which may have been one of the pods.
	flushPatience         = 5 * time.Second
	firstRetry, lastRetry = time.Second, 30 * time.Second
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
	// RaiseDelay asks for inhibitors to be waited for that long, and returns how long they are.
	RaiseDelay(ctx context.Context, want time.Duration) (time.Duration, error)
	// Inhibit delays a shutdown until its result is closed, which outlives the connection.
	Inhibit(ctx context.Context) (io.Closer, error)
	ShuttingDown(ctx context.Context) (bool, error)
	// Await returns when ShuttingDown may have changed, and fails if the connection must be made anew.
	Await(ctx context.Context) error
}

// An Inhibitor holds up the machine's shutdown until its pods have stopped.
type Inhibitor struct {
	node    Node
	stages  stages
	record  *record
	connect func(context.Context) (logind, error)

	// lock is nil while none is held.
	lock io.Closer
	// abandon is nil unless the machine is shutting down.
	abandon func()
	// staticStopped belongs to the shutdown under way, until abandon has returned.
	staticStopped bool
	logged        string
}

// New returns nil if the configuration asks for no graceful shutdown.
func New(cfg *kubeletv1beta1.KubeletConfiguration, rootDir string, node Node, metrics prometheus.Registerer) (*Inhibitor, error) {
	all, err := stagesOf(cfg)
	if err != nil || all.total() == 0 {
		return nil, err
	}
	connect := func(ctx context.Context) (logind, error) { return dial(ctx, logindDropIn) }
	return &Inhibitor{node: node, stages: all, record: newRecord(rootDir, metrics), connect: connect}, nil
}

// Run follows logind until ctx ends, and waits out a bus that is away. It fails
// if a shutdown is cancelled too late for a static pod, which only a new start brings back.
func (in *Inhibitor) Run(ctx context.Context) error {
	defer func() {
		if in.abandon != nil {
			in.abandon()
		}
		release(in.lock)
	}()
	for pause := firstRetry; ; pause = min(2*pause, lastRetry) {
		err := in.follow(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if errors.Is(err, errStaticStopped) {
			return err
		}
		if in.logged == "" {
			pause = firstRetry
		}
		if err.Error() != in.logged && in.abandon == nil {
			slog.Warn("Not in touch with logind, so a shutdown would not stop pods first; will retry", "err", err)
		}
		in.logged = err.Error()
		if !wake.Sleep(ctx, pause, nil) {
			return nil
		}
	}
}

// follow acts on logind's state and never on a signal's contents, which anyone on the bus could send.
func (in *Inhibitor) follow(ctx context.Context) error {
	bus, err := in.connect(ctx)
	if err != nil {
		return err
	}
	defer release(bus)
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
		case down && in.abandon == nil:
			in.begin(ctx, delay)
		case !down && in.abandon != nil:
			slog.Info("The shutdown was cancelled")
			in.abandon()
			in.abandon = nil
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
			release(in.lock)
			in.lock, locked, in.logged = lock, true, ""
			slog.Info("A shutdown will wait for pods to stop", "for", min(delay, in.stages.total()))
		}
		if err := bus.Await(ctx); err != nil {
			return err
		}
	}
}

// begin stops the pods in the background, and then lets the shutdown go on.
func (in *Inhibitor) begin(ctx context.Context, delay time.Duration) {
	slog.Info("The machine is shutting down; stopping pods")
	in.node.SetShuttingDown(true)
	ctx, cancel := context.WithTimeout(ctx, delay)
	lock := in.lock
	var group sync.WaitGroup
	in.lock, in.abandon = nil, func() { cancel(); group.Wait() }
	group.Go(func() {
		defer release(lock)
		start := time.Now()
		in.record.save(times{Start: start})
		in.stopAll(ctx, in.stages.within(delay))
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
		period := min(all[i].period, time.Until(deadline)-margin)
		stage, cancel := context.WithTimeout(ctx, max(period, time.Second)+margin)
		in.stop(stage, pods, period)
		// Now, since the API server or the way to it may be in the next stage.
		if anyPods(groups[i+1:]) {
			in.flush(stage)
		}
		cancel()
	}
	in.flush(ctx)
}

func anyPods(groups [][]*v1.Pod) bool {
	return slices.ContainsFunc(groups, func(pods []*v1.Pod) bool { return len(pods) > 0 })
}

func (in *Inhibitor) stop(ctx context.Context, pods []*v1.Pod, period time.Duration) {
	var group sync.WaitGroup
	for _, pod := range pods {
		in.staticStopped = in.staticStopped || podspec.IsStatic(pod)
		group.Go(func() {
			if err := in.node.Stop(ctx, pod, grace(pod, period)); err != nil {
				slog.Warn("A pod has not stopped in its time", "pod", pod.Namespace+"/"+pod.Name, "err", err)
			}
		})
	}
	group.Wait()
}

func (in *Inhibitor) flush(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, flushPatience)
	defer cancel()
	if err := in.node.Flush(ctx); err != nil {
		slog.Warn("Not every final status has reached the API server", "err", err)
	}
}

func release(held io.Closer) {
	if held != nil {
		_ = held.Close() // It is gone either way.
	}
}
