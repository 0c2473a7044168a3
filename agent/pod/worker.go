// Package pod runs the pods on the node. A Pool keeps one worker for each pod, as stock's pod workers do.
//
// A worker sleeps until something wakes it, and then syncs its pod once:
//
//  1. It reads the pod from the runtime and the probes, into a plan.State.
//  2. Package plan computes the actions that should be running.
//  3. Package status computes the PodStatus, and package publisher writes it.
//  4. The dispatcher starts and cancels the actions, which are in package actions.
//
// Every call that changes a container, a sandbox, a volume or a cgroup is such an action. Beside them a
// worker only asks package allocation for admission, has running containers probed and monitored, records
// events, and keeps its checkpoints and the files of package poddir. Package plan defines the word "instance".
package pod

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/allocation"
	"keelson/agent/pod/plan"
	"keelson/agent/pod/poddir"
	"keelson/agent/pod/publisher"
	"keelson/agent/pod/status"
	"keelson/cri/spec"
	"keelson/internal/kube"
	"keelson/internal/podspec"
	"keelson/internal/steps"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

// observeRetry is the pause after the runtime could not be read.
const observeRetry = time.Second

// A worker syncs one pod. Its loop never waits for an action, so the status stays
// current and a deletion is noticed even while an action hangs.
type worker struct {
	deps      *Dependencies
	allocator *allocation.Allocator
	publisher *publisher.Publisher
	uid       types.UID
	static    bool
	// orphan is true of a pod that is known only from what it left on the node.
	orphan    bool
	dir       poddir.Dir
	firstSeen time.Time
	log       *slog.Logger
	wake      wake.Signal

	// Other goroutines read these. runtimeRead is the latest read of the pod from the runtime.
	snapshot    atomic.Pointer[snapshot]
	runtimeRead atomic.Pointer[steps.Recorder]

	mu      sync.Mutex
	updates updates

	// The rest belongs to the loop.
	state      plan.State
	dispatcher dispatcher
	monitor    containerMonitor
	events     stateEvents
	resizes    resizeReporter
	stops      stopCheckpoint
	startTimer startTimer
	admittedAt time.Time
	// stale is true while state.Runtime must be read again.
	stale bool
	// checkFiles is true while the files in dir must be checked.
	checkFiles bool
	// recovered is true once what an earlier agent left in the runtime and in dir has been read.
	recovered bool
	// adopted is true of a pod that was found running, until its status has been read from the API server.
	adopted bool
	// hasRun is true once the pod has been Running. It is Pending again while its init containers run in a new sandbox.
	hasRun bool
	// traced is true once the pod's start has been traced, or if it began under an earlier agent.
	traced bool
}

// addWorker creates a worker, which does nothing until startWorker.
func (p *Pool) addWorker(pod *v1.Pod, static, running bool) *worker {
	deps := p.deps
	log, events := slog.With("pod", podspec.Name(pod).String()), actions.Events{EventRecorder: deps.Events}
	dir := poddir.New(deps.Spec.RootDir, pod.UID)
	w := &worker{
		deps: deps, allocator: p.allocator, publisher: publisher.New(deps.Cluster.Pods(pod.Namespace)),
		uid: pod.UID, static: static, orphan: len(pod.Spec.Containers) == 0, dir: dir, firstSeen: time.Now(), log: log, wake: wake.New(),
		state:   plan.State{Last: pod.Status, MaxBackOff: deps.MaxRestartBackOff, Memory: plan.NewMemory()},
		monitor: containerMonitor{deps: deps, log: log, watched: map[string]context.CancelFunc{}},
		events:  stateEvents{recorder: events, log: log, reportedBackOff: map[string]string{}},
		resizes: resizeReporter{events: events, metrics: deps.Metrics.resizes},
		stops:   stopCheckpoint{dir: dir, log: log},
		updates: updates{restarts: map[string]plan.RestartRequest{}},
		stale:   true, adopted: running, traced: running || pod.Status.StartTime != nil,
	}
	w.startTimer.off = static || running || pod.Status.StartTime != nil || !isStateless(pod)
	w.dispatcher = dispatcher{actions: p.actions, metrics: deps.Metrics, log: log, deliver: w.deliver, running: map[plan.Key]*attempt{}}
	pod = w.withSource(pod)
	w.setSnapshot(snapshot{pod: pod, admitted: running})
	p.allocator.Add(pod, running, w.wake.Send)
	p.workers[pod.UID] = w
	if static {
		p.syncMirrorPodsOnStop(w)
	}
	return w
}

// run syncs the pod until nothing of it is left on the node, which it reports, or until ctx ends.
func (w *worker) run(ctx context.Context) (purged bool) {
	ctx, cancel := context.WithCancel(kube.ForPod(ctx, w.uid))
	defer w.dispatcher.goroutines.Wait()
	defer w.monitor.goroutines.Wait()
	defer cancel()
	for {
		var due <-chan time.Time
		releaseChanged := w.deps.Gates.Changed()
		if at := w.sync(ctx); w.state.Purged {
			return true
		} else if !at.IsZero() {
			due = time.After(time.Until(at))
		}
		select {
		case <-ctx.Done():
		case <-w.wake:
		case <-releaseChanged:
		case <-due:
			// A call that failed may have taken effect since.
			w.stale = true
		}
		if ctx.Err() != nil {
			return false
		}
	}
}

// sync observes, plans, acts and reports once. It returns when the next sync is due, or zero.
func (w *worker) sync(ctx context.Context) time.Time {
	s := &w.state

	// Observe. The results of actions come first, so that the runtime then shows their effects.
	in := w.takeUpdates()
	w.applyUpdates(in)
	if w.stale {
		if err := w.observeRuntime(ctx); err != nil {
			w.log.Debug("Cannot read the pod from the runtime", "err", err)
			return time.Now().Add(observeRetry)
		}
	}
	resize := w.observeSpec(ctx, in)
	if !w.recovered {
		w.recovered = true
		recoverAttempts(s, w.deps.Spec.PodLogsDir)
		recoverMemory(s, w.dir, &w.stops)
	}
	detectInterruptedStarts(s, w.deps.RuntimeName)
	abandonPostStartHooks(s)
	w.monitor.sync(ctx, s)
	recoverActuated(s, w.deps.Checkpoints, w.firstSeen)
	syncProbes(s, w.deps.Probes, w.deps.Node.IPs(), w.deps.Gates.Current, w.wake.Send)
	w.dispatcher.readProgress(s)

	// Plan.
	next := plan.Compute(s)
	if len(next.KillOrders) > 0 {
		for id, order := range next.KillOrders {
			if s.Local[id].KillOrder == nil {
				w.events.recorder.Normal(s.Pod, plan.Instance(s.Runtime, id).Name, "Killing", "%s", order.Cause)
			}
			s.EditLocal(id, func(l *plan.LocalState) { l.KillOrder = &order })
		}
		next = plan.Compute(s)
	}
	w.events.slowActions(s, w.dispatcher.running)
	w.events.slowAdmission(s, w.firstSeen, w.allocator)
	w.events.transitions(s)
	clearCgroupWrite(ctx, s)
	current := w.computeStatus(resize)
	w.resizes.report(s, resize)
	w.traceStart()

	// Act.
	w.restoreFiles(current)
	w.reportNetwork()
	w.dispatcher.dispatch(s, next.Actions, actions.Request{Pod: current, Static: w.static, Dir: w.dir, Log: w.log, AgentCtx: ctx})
	checkpointAt := w.stops.save(s)

	// Report.
	if s.Last.StartTime != nil {
		w.publisher.Publish(ctx, publisher.Report{Stored: in.stored, Status: s.Last, Released: s.Released, Transient: s.ChangingImage()})
	}
	if took, started := w.startTimer.advance(s, in.stored); started {
		w.deps.Metrics.startSLIDuration.WithLabelValues().Observe(took.Seconds())
	}
	w.takeSnapshot(current)
	checkpointSizes(s, w.deps.Checkpoints, w.deps.resizesPodLevel())

	due := []time.Time{next.WakeAt, s.RefreshVolumesAt, checkpointAt}
	if !s.Admitted {
		due = append(due, w.firstSeen.Add(plan.SlowThreshold))
	}
	for _, running := range s.Running {
		due = append(due, running.SlowAt())
		if !s.Now.Before(running.SlowAt()) {
			due = append(due, s.Now.Add(plan.SlowThreshold)) // its progress may have changed by then
		}
	}
	return firstAfter(s.Now, due)
}

// computeStatus updates state.Last, and returns the pod with that status.
func (w *worker) computeStatus(resize status.Resize) *v1.Pod {
	s := &w.state
	recursiveReadOnly := func(mount *v1.VolumeMount) bool {
		handler := ""
		if len(s.Runtime.Sandboxes) > 0 {
			handler = s.Runtime.Sandboxes[0].Handler
		}
		recursive, err := spec.RecursiveReadOnly(w.deps.nodeSpec(), handler, mount)
		return err == nil && recursive
	}
	if s.Admitted || s.Termination() != nil {
		before := s.Last.Phase
		s.Last = status.Compute(s, status.Context{
			Runtime: w.deps.RuntimeName, HostIPs: w.deps.Node.IPs(), RecursiveReadOnly: recursiveReadOnly,
			Resize: resize, PodResources: w.deps.resizesPodLevel(), Standalone: w.deps.Standalone,
			DeviceHealth: w.deviceHealth, ClaimsHeld: w.holdsClaims(),
		})
		if !w.adopted && !w.hasRun {
			w.deps.Metrics.phaseSet(s, before, w.firstSeen)
		}
		w.hasRun = w.hasRun || before == v1.PodRunning || s.Last.Phase == v1.PodRunning
	}
	return w.currentPod()
}

// currentPod returns the pod with the status in state.Last.
func (w *worker) currentPod() *v1.Pod {
	s := &w.state
	current := *s.Pod
	current.Status = s.Last
	// The control plane writes these, and containers need them.
	current.Status.ResourceClaimStatuses = s.Pod.Status.ResourceClaimStatuses
	current.Status.ExtendedResourceClaimStatus = s.Pod.Status.ExtendedResourceClaimStatus
	return &current
}

// clearCgroupWrite takes the cgroup off the list of failing writes once the pod terminates, or its resize has been reverted.
func clearCgroupWrite(ctx context.Context, s *plan.State) {
	_, failed := s.Failures[plan.Key{Kind: plan.SetCgroup}]
	if s.Termination() != nil || failed && s.Cgroup != nil && !s.Resizing() {
		writes.Report(ctx, actions.CgroupWrite(s.Pod), nil)
	}
}

func firstAfter(now time.Time, times []time.Time) (first time.Time) {
	for _, t := range times {
		if t.After(now) && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}
