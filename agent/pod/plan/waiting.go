package plan

import (
	"fmt"
	"time"
)

// SlowThreshold is how long an action may run, or run past its deadline, before it is reported as slow.
const SlowThreshold = 10 * time.Second

// String describes the action and its progress.
func (s RunningAction) String() string {
	if s.Progress == "" {
		return s.Action.String()
	}
	return s.Action.String() + ": " + s.Progress
}

// SlowAt returns when the action counts as slow.
func (s RunningAction) SlowAt() time.Time {
	if s.Deadline.After(s.Since) {
		return s.Deadline.Add(SlowThreshold)
	}
	return s.Since.Add(SlowThreshold)
}

// WaitingMessage says what keeps a container from starting, or "" if nothing has
// failed and nothing is slow.
func (s *State) WaitingMessage(container string) string {
	keys := []Key{{Kind: SetCgroup}, {Kind: Mount}, {Kind: AllocateDevices}}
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
		if action, running := s.Running[key]; running && !s.Now.Before(action.SlowAt()) {
			return fmt.Sprintf("Waiting since %s to %s", action.Since.UTC().Format(time.RFC3339), action)
		}
	}
	return ""
}

// StartFailure returns the failed Pull or Start of a container, if it has a waiting reason such as ErrImagePull.
func (s *State) StartFailure(container, image string) (Failure, bool) {
	for _, kind := range []Kind{Pull, Start} {
		if failure, failed := s.Failures[Key{kind, container}]; failed && failure.Reason != "" && failure.Action.Image == image {
			return failure, true
		}
	}
	return Failure{}, false
}
