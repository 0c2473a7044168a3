package pod

import (
	"context"
	"errors"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/internal/steps"
)

// shutdownPatience is how long a stopping agent waits for the runtime's calls in flight.
const shutdownPatience = 10 * time.Second

// A task is an action under way.
type task struct {
	cancel context.CancelFunc
	record *steps.Recorder
	// reported is true once its slowness has been made known.
	reported bool
}

// A job is what an action works from. Nothing in it changes while the action runs.
type job struct {
	plan.Action
	// pod has its current status.
	pod     *v1.Pod
	held    cri.Pod
	sandbox *cri.Sandbox
	// agent ends when the process is told to stop.
	agent context.Context
}

// An effect is the slow part of an action, which runs beside the worker's loop.
// It returns what the loop should then remember, if anything, even after an error.
type effect func(ctx context.Context) (commit func(), err error)

type result struct {
	action    plan.Action
	commit    func()
	err       error
	cancelled bool
}

// A waitError is a failure that has a waiting reason of its own.
type waitError struct {
	reason, message string
	// retryAt overrides the usual pause, unless it is zero.
	retryAt time.Time
}

func (e *waitError) Error() string { return e.message }

// dispatch makes the actions under way equal to those of the plan.
func (w *worker) dispatch(agent context.Context, actions []plan.Action, pod *v1.Pod) {
	s := &w.state
	for key, step := range s.Running {
		if !slices.Contains(actions, step.Action) {
			w.tasks[key].cancel()
		}
	}
	for _, action := range actions {
		if w.tasks[action.Key()] != nil {
			continue
		}
		do := w.effectOf(job{Action: action, pod: pod, held: s.Runtime, sandbox: s.Sandbox(), agent: agent})
		ctx, cancel := context.WithCancel(agent)
		ctx, record := steps.Record(ctx, action.Kind.String(), action.Container)
		w.tasks[action.Key()] = &task{cancel: cancel, record: record}
		s.Running[action.Key()] = plan.RunningAction{Action: action, Since: s.Now}
		w.working.Go(func() {
			defer cancel()
			commit, err := do(ctx)
			record.End(plain(err))
			w.mu.Lock()
			defer w.mu.Unlock()
			w.inbox.results = append(w.inbox.results, result{action, commit, err, ctx.Err() != nil})
			w.wake.Send()
		})
	}
}

// plain drops gRPC's wrapping from an error that people will read.
func plain(err error) error {
	if err == nil {
		return nil
	}
	return errors.New(cri.Message(err))
}

// readProgress brings what the actions under way have said into the state.
func (w *worker) readProgress() {
	for key, step := range w.state.Running {
		step.Progress = w.tasks[key].record.Step().Doing()
		w.state.Running[key] = step
	}
}

// effectOf runs in the loop, so each case may read the state that its effect needs.
func (w *worker) effectOf(j job) effect {
	switch j.Kind {
	case plan.SetCgroup:
		return w.setCgroup(j)
	case plan.Mount:
		return w.mount(j)
	case plan.AllocateDevices:
		return w.assign(j)
	case plan.Pull:
		return w.pull(j)
	case plan.RunSandbox:
		return w.runSandbox(j)
	case plan.Start:
		return w.start(j)
	case plan.Resize:
		return w.resize(j)
	case plan.PreStop:
		return w.preStop(j)
	case plan.Stop:
		return w.stop(j)
	case plan.StopSandbox:
		return w.stopSandbox(j)
	case plan.RemoveContainer:
		return w.removeContainer(j)
	case plan.RemoveSandbox:
		return w.removeSandbox(j)
	case plan.Release:
		return w.release()
	default:
		return w.purge(j)
	}
}

// finish records how an action ended.
func (w *worker) finish(r result) {
	s, key := &w.state, r.action.Key()
	ended := try{r.action, w.tasks[key].record}
	step := ended.record.Step()
	w.log.Debug("Step ended", "step", r.action.String(), "took", step.End.Sub(step.Start), "err", r.err)
	if !r.cancelled {
		w.remember(ended)
		w.Metrics.stepEnded(s, key.Kind, step)
	}
	delete(s.Running, key)
	delete(w.tasks, key)
	// No event tells of a failed start, so the runtime is read after each call to it.
	w.stale = w.stale || !slices.Contains([]plan.Kind{plan.SetCgroup, plan.Mount, plan.AllocateDevices, plan.Pull, plan.Release, plan.Purge}, key.Kind)
	if r.commit != nil {
		r.commit()
	}
	// The runtime may agree to stop or remove something, and yet go on listing it.
	// So those actions are paced even after a success, in case they are planned again.
	paced := key.Kind == plan.Stop || key.Kind == plan.RemoveContainer || key.Kind == plan.RemoveSandbox
	if r.cancelled || r.err == nil && !paced {
		delete(s.Failures, key)
		return
	}

	before := s.Failures[key]
	failure := plan.Failure{Action: r.action, Message: cri.Message(r.err), Count: before.Count + 1}
	failure.RetryAt = time.Now().Add(plan.RetryDelay(failure.Count))
	if wait, ok := errors.AsType[*waitError](r.err); ok {
		failure.Reason = wait.reason
		if !wait.retryAt.IsZero() {
			failure.RetryAt = wait.retryAt
		}
	}
	s.Failures[key] = failure
	// The list of failing writes logs those to the cgroup.
	if r.err != nil && failure.Message != before.Message && key.Kind != plan.SetCgroup {
		w.log.Warn("A step of a pod failed and will be retried", "step", r.action.String(), "err", failure.Message)
	}
}

// retryNow ends the pause of failed actions whose cause may have gone.
func (w *worker) retryNow(kinds ...plan.Kind) {
	for key, failure := range w.state.Failures {
		if slices.Contains(kinds, key.Kind) {
			failure.RetryAt = time.Time{}
			w.state.Failures[key] = failure
		}
	}
}

// committed returns the context for a call that creates something in the runtime.
// Cancelling such a call leaves its outcome unknown, so a change of plan does
// not, and a stopping agent does only after a while.
func (j job) committed(timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(j.agent), timeout)
	stop := context.AfterFunc(j.agent, func() { time.AfterFunc(shutdownPatience, cancel) })
	return ctx, func() {
		stop()
		cancel()
	}
}
