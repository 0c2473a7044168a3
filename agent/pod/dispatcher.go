package pod

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/internal/steps"
	"keelson/internal/wake"
)

// A dispatcher runs one pod's actions, each in a goroutine. Only the worker's loop calls its methods.
type dispatcher struct {
	actions map[plan.Kind]actions.Action
	metrics *Metrics
	log     *slog.Logger
	// deliver passes a result from an action's goroutine to the worker's loop, which calls finish.
	deliver func(result)

	running map[plan.Key]*attempt
	// history holds the last attempt that has ended of each kind and container.
	// Snapshots share it, so it is never changed in place.
	history    []*attempt
	goroutines sync.WaitGroup
}

// An attempt is one run of an action.
type attempt struct {
	action   plan.Action
	recorder *steps.Recorder
	cancel   context.CancelFunc
	// reportedSlow is true once it has had a SlowStep event.
	reportedSlow bool
}

type result struct {
	action    plan.Action
	update    actions.Update
	err       error
	cancelled bool
}

// dispatch starts the planned actions that are not running, and cancels the running
// ones that are not planned. base has the fields that all their requests share.
func (d *dispatcher) dispatch(s *plan.State, planned []plan.Action, base actions.Request) {
	for _, running := range d.running {
		if !slices.Contains(planned, running.action) {
			running.cancel()
		}
	}
	for _, action := range planned {
		if d.running[action.Key()] != nil {
			continue
		}
		request := base
		request.Action, request.State = action, s.Clone()
		ctx, cancel := context.WithCancel(base.AgentCtx)
		ctx, recorder := steps.Record(ctx, action.Kind.String(), action.Container)
		d.running[action.Key()] = &attempt{action: action, recorder: recorder, cancel: cancel}
		s.Running[action.Key()] = plan.RunningAction{Action: action, Since: s.Now}
		d.goroutines.Go(func() {
			defer cancel()
			update, err := d.actions[action.Kind].Run(ctx, request)
			recorder.End(withoutGRPCPrefix(err))
			d.deliver(result{action, update, err, ctx.Err() != nil})
		})
	}
}

func withoutGRPCPrefix(err error) error {
	if err == nil {
		return nil
	}
	return errors.New(cri.ErrorMessage(err))
}

// readProgress copies the progress messages of the running actions into the state.
func (d *dispatcher) readProgress(s *plan.State) {
	for key, running := range s.Running {
		running.Progress = d.running[key].recorder.Step().Doing()
		s.Running[key] = running
	}
}

// finish records an action's result in the state, and after a failure sets the time of its retry.
func (d *dispatcher) finish(s *plan.State, r result) {
	key := r.action.Key()
	ended := d.running[key]
	step := ended.recorder.Step()
	d.log.Debug("Step ended", "step", r.action.String(), "took", step.End.Sub(step.Start), "err", r.err)
	if !r.cancelled {
		d.addToHistory(&attempt{action: r.action, recorder: ended.recorder})
		d.metrics.stepEnded(s, key.Kind, step)
	}
	delete(s.Running, key)
	delete(d.running, key)
	if r.update != nil {
		r.update(&s.Memory)
	}
	// The runtime may agree to stop or remove something, and yet go on listing it.
	// So those actions back off even after a success, in case they are planned again.
	paced := key.Kind == plan.Stop || key.Kind == plan.RemoveContainer || key.Kind == plan.RemoveSandbox
	if r.cancelled || r.err == nil && !paced {
		delete(s.Failures, key)
		return
	}

	before := s.Failures[key]
	failure := plan.Failure{Action: r.action, Message: cri.ErrorMessage(r.err), Count: before.Count + 1}
	failure.RetryAt = time.Now().Add(retryDelay(failure.Count))
	if waiting, ok := errors.AsType[*actions.WaitingError](r.err); ok {
		failure.Reason, failure.RetryAt = waiting.Reason, cmp.Or(waiting.RetryAt, failure.RetryAt)
	}
	s.Failures[key] = failure
	// Package writes logs the failures of SetCgroup.
	if r.err != nil && failure.Message != before.Message && key.Kind != plan.SetCgroup {
		d.log.Warn("A step of a pod failed and will be retried", "step", r.action.String(), "err", failure.Message)
	}
}

func (d *dispatcher) addToHistory(ended *attempt) {
	same := func(a *attempt) bool {
		return a.action.Kind == ended.action.Kind && a.action.Container == ended.action.Container
	}
	// A successful refresh of the volumes does not replace the record of their first mount.
	if i := slices.IndexFunc(d.history, same); i >= 0 && ended.action.Kind == plan.Mount && ended.recorder.Step().Error == "" && d.history[i].recorder.Step().Error == "" {
		return
	}
	d.history = append(slices.DeleteFunc(slices.Clone(d.history), same), ended)
}

// changesRuntime reports whether the pod must be read from the runtime after an action.
// The runtime's events are not enough: it sends none for a failed start.
func changesRuntime(kind plan.Kind) bool {
	return !slices.Contains([]plan.Kind{plan.SetCgroup, plan.Mount, plan.AllocateDevices, plan.Pull, plan.ExemptFromSocketHook, plan.LeaveEndpoints, plan.Release, plan.Purge}, kind)
}

// retryNow ends the back-off of failed actions whose cause may have gone.
func retryNow(s *plan.State, kinds ...plan.Kind) {
	for key, failure := range s.Failures {
		if slices.Contains(kinds, key.Kind) {
			failure.RetryAt = time.Time{}
			s.Failures[key] = failure
		}
	}
}

// retryDelay returns the pause after an action has failed count times in a row.
func retryDelay(count int) (delay time.Duration) {
	const limit = 15 * time.Second
	for backoff := wake.Backoff(250*time.Millisecond, limit); count > 0 && delay < limit; count-- {
		delay = backoff.Step()
	}
	return delay
}
