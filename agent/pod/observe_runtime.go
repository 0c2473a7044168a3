package pod

import (
	"context"
	"maps"
	"slices"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/internal/steps"
)

// observeRuntime reads the pod from the runtime, and forgets the instances and sandboxes that it no longer has.
func (w *worker) observeRuntime(ctx context.Context) error {
	s := &w.state
	_, recorder := steps.Record(ctx, "runtime", "")
	w.runtimeRead.Store(recorder)
	observed, err := cri.Observe(ctx, w.deps.Runtime, w.uid, s.Runtime)
	recorder.End(err)
	if err != nil {
		return err
	}
	for _, instance := range observed.Containers {
		if instance.Exited() && !slices.Contains(s.Runtime.Containers, instance) {
			if message := w.dir.TerminationMessage(instance); instance.Message != "" && message != "" {
				instance.Message += ": " + message
			} else {
				instance.Message += message
			}
		}
	}
	for _, sandbox := range observed.Sandboxes {
		if sandbox.Ready && !slices.Contains(s.Runtime.Sandboxes, sandbox) {
			if err := w.deps.UserNamespaces.Adopt(w.uid, sandbox.UserNamespace); err != nil {
				w.log.Warn("Cannot record the pod's user namespace", "err", err)
			}
		}
	}
	s.Runtime, w.stale = observed, false
	removed := func(id string) bool {
		return plan.Instance(observed, id) == nil && !slices.ContainsFunc(observed.Sandboxes, func(s *cri.Sandbox) bool { return s.ID == id })
	}
	maps.DeleteFunc(s.Local, func(id string, _ plan.LocalState) bool { return removed(id) })
	maps.DeleteFunc(s.Failures, func(_ plan.Key, f plan.Failure) bool { return f.Action.ID != "" && removed(f.Action.ID) })
	return nil
}
