package plan

import (
	"fmt"
	"time"
)

// Patience is how long a step may overrun before that is news.
const Patience = 10 * time.Second

// String is the action's, followed by the step's progress.
func (s Step) String() string {
	if s.Progress == "" {
		return s.Action.String()
	}
	return s.Action.String() + ": " + s.Progress
}

// SlowAt returns when a step counts as slow.
func (s Step) SlowAt() time.Time {
	if s.By.After(s.Since) {
		return s.By.Add(Patience)
	}
	return s.Since.Add(Patience)
}

// Obstacle says what keeps a container from starting, or "" if nothing has
// failed and nothing is slow.
func (s *State) Obstacle(container string) string {
	keys := []Key{{Kind: SetCgroup}, {Kind: Mount}, {Kind: Assign}}
	if s.Sandbox() == nil {
		for _, sandbox := range s.Runtime.Sandboxes {
			keys = append(keys, Key{StopSandbox, sandbox.ID})
		}
		keys = append(keys, Key{Kind: RunSandbox})
	}
	keys = append(keys, Key{Pull, container}, Key{Start, container})
	for _, key := range keys {
		if failure, failed := s.Failures[key]; failed && failure.Reason == "" {
			return fmt.Sprintf("Cannot %s: %s", failure.Action, failure.Message)
		}
		if step, running := s.Running[key]; running && !s.Now.Before(step.SlowAt()) {
			return fmt.Sprintf("Waiting since %s to %s", step.Since.UTC().Format(time.RFC3339), step)
		}
	}
	return ""
}

// StartFailure returns the failure, with a waiting reason of its own, that keeps
// a container from its next run.
func (s *State) StartFailure(container, image string) (Failure, bool) {
	for _, kind := range []Kind{Pull, Start} {
		if failure, failed := s.Failures[Key{kind, container}]; failed && failure.Reason != "" && failure.Action.Image == image {
			return failure, true
		}
	}
	return Failure{}, false
}
