package probes

import (
	"cmp"
	"math/rand/v2"
	"time"

	v1 "k8s.io/api/core/v1"
)

func initialResult(t Target) Result {
	started := t.Container.StartupProbe == nil || t.Adopted.Started || t.Adopted.Ready
	return Result{Started: started, Ready: started && (t.Container.ReadinessProbe == nil || t.Adopted.Ready)}
}

func applies(kind Kind, r Result, terminating bool) bool {
	switch kind {
	case Startup:
		return !r.Started && r.Failed == None && !terminating
	case Liveness:
		return r.Started && r.Failed == None && !terminating
	default:
		return r.Started
	}
}

func applyOutcome(r Result, kind Kind, passed bool, c *v1.Container) Result {
	switch {
	case kind == Readiness:
		r.Ready = passed
	case !passed:
		r.Failed = kind
	case kind == Startup:
		r.Started, r.Ready = true, c.ReadinessProbe == nil
	}
	return r
}

// A probeState counts one probe's consecutive results and holds the time of its next attempt.
//
// Regular attempts come once a period, the first a whole period after the initial delay. Stock's first falls
// anywhere in that period, so no container is killed sooner than it could be on stock. Until a startup or
// readiness probe first passes, early attempts come in between, and only their success counts.
type probeState struct {
	spec *v1.Probe
	// begin is when the probe could first run.
	begin time.Time
	// next is the time of the next attempt, and due that of the next regular one.
	next, due time.Time
	// early is true while early attempts are made.
	early bool
	// consecutive is how many attempts in a row have had the result in passing.
	consecutive int32
	passing     bool
}

func newProbeState(kind Kind, target Target, now time.Time) probeState {
	s := probeState{spec: kind.Of(target.Container)}
	// Adding to now keeps its monotonic reading, so a step of the clock moves no attempt.
	delay := seconds(s.spec.InitialDelaySeconds)
	wait := min(delay, target.StartedAt.Add(delay).Sub(now))
	s.begin = now.Add(max(wait, 0))
	s.due = s.begin.Add(s.period())
	s.early = kind == Startup || kind == Readiness && !target.Adopted.Ready
	if s.early {
		s.next = s.begin
		return s
	}
	if target.Adopted != (Result{}) && wait < -s.period() {
		// The agent restarted. Spread the node's probes over their period.
		s.due = now.Add(rand.N(s.period()))
	}
	s.next = s.due
	return s
}

// add takes the outcome of the attempt that ended at now. It reports whether the attempt counts, and whether
// the success or failure threshold is reached.
func (s *probeState) add(o outcome, now time.Time) (counted, atThreshold bool) {
	counted = o.passed() || s.next.Equal(s.due)
	switch {
	case s.early && o.passed():
		// The further successes of a successThreshold are a period apart.
		s.early, s.due = false, now.Add(s.period())
	case counted:
		// An attempt that overran its period is followed by one attempt, not by all that were missed.
		if s.due = s.due.Add(s.period()); s.due.Before(now) {
			s.due = now
		}
	}
	s.next = s.due
	if interval := s.earlyInterval(now); s.early && interval < s.period() && now.Add(interval).Before(s.due) {
		s.next = now.Add(interval)
	}
	if !counted || o == errored {
		return counted, false
	}

	if o.passed() != s.passing {
		s.passing, s.consecutive = o.passed(), 0
	}
	threshold := orDefault(s.spec.FailureThreshold, 3)
	if s.passing {
		threshold = orDefault(s.spec.SuccessThreshold, 1)
	}
	if s.consecutive < threshold {
		s.consecutive++
	}
	return true, s.consecutive == threshold
}

// earlyInterval grows with the time since begin, so early attempts are few and stop once it reaches the
// period. An exec probe starts a process, and so is attempted less often.
func (s *probeState) earlyInterval(now time.Time) time.Duration {
	waited := now.Sub(s.begin)
	if s.spec.Exec != nil {
		return max(waited, 100*time.Millisecond)
	}
	return max(waited/2, 25*time.Millisecond)
}

func (s *probeState) period() time.Duration { return seconds(orDefault(s.spec.PeriodSeconds, 10)) }

func seconds(n int32) time.Duration { return time.Duration(n) * time.Second }

// orDefault applies an API default to a value that is not positive, so that no spec can make a probe spin.
func orDefault(n, fallback int32) int32 { return cmp.Or(max(n, 0), fallback) }
