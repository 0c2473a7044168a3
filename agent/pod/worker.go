package pod

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/agent/pod/publisher"
	"keelson/agent/pod/status"
	"keelson/cri/spec"
	"keelson/internal/kube"
	"keelson/internal/podspec"
	"keelson/internal/steps"
	"keelson/internal/wake"
)

// observeRetry is the pause after the runtime could not be read.
const observeRetry = time.Second

// A worker drives one pod. Its loop never waits for an action: those run beside
// it, so that the status stays true and a deletion is heard whatever hangs.
type worker struct {
	*Dependencies
	ledger   *ledger
	uid      types.UID
	static   bool
	seen     time.Time
	log      *slog.Logger
	wake     wake.Signal
	snapshot atomic.Pointer[snapshot]
	// reading is the latest look at the runtime.
	reading   atomic.Pointer[steps.Recorder]
	publisher *publisher.Publisher

	mu    sync.Mutex
	inbox inbox

	// The rest belongs to the loop.
	state   plan.State
	tasks   map[plan.Key]*task
	working sync.WaitGroup
	// stale is true while the picture of the runtime needs reading again.
	stale bool
	// filesDue is true while the pod's own files on the node need checking.
	filesDue bool
	// adopted is true of a pod that was found running, until the API's status of it has been seen.
	adopted bool
	// images holds what state.Images names.
	images map[string]*rt.Image
	// watched holds, for each running container, the way to stop watching it.
	watched map[string]context.CancelFunc
	volumes volumeClock
	// stops is what stopsFile holds. It is nil until the first turn.
	stops map[string]stopRecord
	told  told
	// history holds the last try of each action that has ended.
	history    []try
	admittedAt time.Time
	// traced is true once there is no start left to trace.
	traced bool
	// exemption is nil unless a running pod opts out of the socket hook.
	exemption *exemption
}

// A volumeClock tells when a pod's volumes need refreshing.
type volumeClock struct {
	// changes counts those to the volumes' inputs, and synced is the count that they reflect.
	changes, synced int
	next            time.Time
}

func newWorker(machine *Dependencies, ledger *ledger, pod *v1.Pod, static, live bool) *worker {
	w := &worker{
		Dependencies: machine, ledger: ledger, uid: pod.UID, static: static, seen: time.Now(),
		log:       slog.With("pod", nameOf(pod).String()),
		wake:      wake.New(),
		publisher: publisher.New(machine.Cluster.Pods(pod.Namespace)),
		tasks:     map[plan.Key]*task{},
		images:    map[string]*rt.Image{},
		watched:   map[string]context.CancelFunc{},
		stale:     true,
		adopted:   live,
		traced:    live || pod.Status.StartTime != nil,
		state:     plan.State{Last: pod.Status, MaxBackOff: machine.MaxRestartDelay, Memory: plan.NewMemory()},
	}
	pod = w.withSource(pod)
	w.replaceView(snapshot{pod: pod, admitted: live})
	ledger.open(pod, live, w.wake.Send)
	return w
}

func (w *worker) withSource(pod *v1.Pod) *v1.Pod {
	if w.static {
		return pod
	}
	return withAPISource(pod, w.seen)
}

// run works until nothing is left of the pod, which it reports, or until ctx ends.
func (w *worker) run(ctx context.Context) (done bool) {
	ctx, cancel := context.WithCancel(kube.ForPod(ctx, w.uid))
	defer w.working.Wait()
	defer cancel()
	alarm := time.NewTimer(time.Hour)
	defer alarm.Stop()
	for {
		alarm.Stop()
		if at := w.turn(ctx); w.state.Purged {
			return true
		} else if !at.IsZero() {
			alarm.Reset(time.Until(at))
		}
		select {
		case <-ctx.Done():
		case <-w.wake:
		case <-alarm.C:
			// A call that failed may have taken effect since.
			w.stale = true
		}
		if ctx.Err() != nil {
			return false
		}
	}
}

// turn observes, plans, acts and reports once, and returns when the next turn is due.
func (w *worker) turn(ctx context.Context) time.Time {
	s := &w.state
	// Results come first, so that the observation shows what they did.
	in := w.take()
	w.absorb(in)
	if w.stale {
		if err := w.observe(ctx); err != nil {
			w.log.Debug("Cannot read the pod from the runtime", "err", err)
			return time.Now().Add(observeRetry)
		}
	}
	granted := w.assemble(ctx, in)
	w.recallOnce()
	w.noteStarts()
	w.dropHooks()
	w.attend(ctx)
	w.readProgress()

	next := plan.Compute(s)
	if len(next.KillOrders) > 0 {
		w.pronounce(next.KillOrders)
		next = plan.Compute(s)
	}
	w.announce()
	w.dropCgroupWrite(ctx)
	if s.Admitted || s.Termination() != nil {
		before := s.Last.Phase
		s.Last = status.Compute(s, w.statusContext(granted))
		if !w.adopted {
			w.Metrics.phaseSet(s, before, w.seen)
		}
	}
	w.traceStart()
	current := *s.Pod
	current.Status = s.Last
	// The control plane writes these, and containers need them.
	current.Status.ResourceClaimStatuses = s.Pod.Status.ResourceClaimStatuses
	w.restoreFiles(&current)
	w.dispatch(ctx, next.Actions, &current)
	signalAt := w.recordStops()
	if s.Last.StartTime != nil {
		w.publisher.Publish(ctx, publisher.Report{Stored: in.stored, Status: s.Last, Released: s.Released, Transient: s.ChangingImage()})
	}
	w.show(&current)
	w.recordSizes()

	due := []time.Time{next.WakeAt, w.volumes.next, signalAt}
	if !s.Admitted {
		due = append(due, w.seen.Add(plan.SlowThreshold))
	}
	for _, step := range s.Running {
		due = append(due, step.SlowAt())
		if !s.Now.Before(step.SlowAt()) {
			due = append(due, s.Now.Add(plan.SlowThreshold)) // its progress may have changed by then
		}
	}
	return firstAfter(s.Now, due)
}

func firstAfter(now time.Time, times []time.Time) (first time.Time) {
	for _, t := range times {
		if t.After(now) && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}

// absorb folds finished actions and news into the worker's memory.
func (w *worker) absorb(in inbox) {
	for _, r := range in.results {
		w.finish(r)
	}
	w.stale = w.stale || in.news&runtimeChanged != 0
	maps.Copy(w.state.RestartRequests, in.restarts)
	w.filesDue = w.filesDue || in.news&(filesMissing|objectsChanged) != 0
	if in.news&objectsChanged != 0 {
		w.volumes.changes++
		w.retryNow(plan.Mount, plan.AllocateDevices, plan.Start, plan.Release)
	}
	w.state.ReclaimDisk = w.state.ReclaimDisk || in.news&diskWanted != 0
	if in.news&nodeChanged != 0 {
		w.retryNow(plan.RunSandbox, plan.Start)
	}
}

// assemble brings the spec, the admission and the clock in the state up to date.
func (w *worker) assemble(ctx context.Context, in inbox) grant {
	s := &w.state
	if !s.Admitted && w.ledger.admit(w.uid, w.Node.Current(), false) {
		w.ledger.admit(w.uid, w.Node.Refresh(ctx), true)
	}
	granted := w.ledger.grant(w.uid)
	pod := granted.pod
	if len(pod.Spec.Containers) == 0 {
		pod = recall(pod, s.Runtime)
	}
	if s.Pod == nil || changesVolumes(s.Pod, pod) || granted.admitted != s.Admitted {
		w.volumes.changes++
		if granted.admitted && !in.gone && !podspec.IsTerminal(s.Last.Phase) {
			w.Objects.Track(pod, func() { w.notify(objectsChanged) })
		}
	}
	if s.Pod != nil && !plan.SamePodSize(s.Pod, pod) {
		clear(s.BackOffs) // the new size may be the cure
		w.retryNow(plan.Resize, plan.SetCgroup)
	}

	if w.adopted && in.stored != nil {
		w.adopted = false
		if w.static && in.stored.Status.StartTime != nil && !podspec.IsTerminal(in.stored.Status.Phase) {
			// The mirror pod is the only record of what the probes had found.
			s.Last = in.stored.Status
			w.Probes.Sync(w.uid, nil, false, nil)
		}
	}
	if podspec.IsTerminal(pod.Status.Phase) && !podspec.IsTerminal(s.Last.Phase) {
		s.Last.Phase, s.Last.Reason, s.Last.Message = pod.Status.Phase, pod.Status.Reason, pod.Status.Message
	}
	s.Pod, s.Admitted, s.Eviction, s.Gone, s.Now = pod, granted.admitted, granted.eviction, in.gone, time.Now()
	if s.Admitted && w.admittedAt.IsZero() {
		w.admittedAt = s.Now
	}
	s.NeedsDevices = hasClaims(pod) || w.needsResources(pod)
	s.VolumesDue = w.volumes.synced != w.volumes.changes || !w.volumes.next.IsZero() && !s.Now.Before(w.volumes.next)
	if s.Termination() != nil {
		// Before the API shows the room as free, so that a replacement is not refused.
		w.ledger.leave(w.uid)
		if s.Stopped() && !mapsHostPorts(pod) && !s.NeedsDevices {
			w.ledger.release(w.uid)
		}
	}
	return granted
}

// mapsHostPorts reports whether a pod holds ports of the node for as long as it has a network.
func mapsHostPorts(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if !pod.Spec.HostNetwork && slices.ContainsFunc(c.Ports, func(port v1.ContainerPort) bool { return port.HostPort != 0 }) {
			return true
		}
	}
	return false
}

// changesVolumes reports whether a new version of a pod may need other volumes or other files in them.
func changesVolumes(before, after *v1.Pod) bool {
	return before != after && (before.Generation != after.Generation || !plan.SamePodSize(before, after) ||
		len(before.Spec.EphemeralContainers) != len(after.Spec.EphemeralContainers) ||
		!maps.Equal(before.Labels, after.Labels) || !maps.Equal(before.Annotations, after.Annotations))
}

func (w *worker) statusContext(granted grant) status.Context {
	return status.Context{
		Runtime: w.RuntimeName, HostIPs: w.Node.IPs(), Resize: granted.resize,
		RecursiveReadOnly: func(mount *v1.VolumeMount) bool {
			handler := ""
			if sandboxes := w.state.Runtime.Sandboxes; len(sandboxes) > 0 {
				handler = sandboxes[0].Handler
			}
			recursive, err := spec.RecursiveReadOnly(w.specNode(), handler, mount)
			return err == nil && recursive
		},
	}
}

// note edits what is known of a container or sandbox.
func (w *worker) note(id string, edit func(*plan.LocalState)) {
	note := w.state.Local[id]
	edit(&note)
	w.state.Local[id] = note
}
