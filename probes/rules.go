package probes

import (
	"math/rand/v2"
	"time"

	v1 "k8s.io/api/core/v1"
)

// initialResult is a container's state before any probe has run.
func initialResult(t Target) Result {
	started := t.Container.StartupProbe == nil || t.Adopted.Started || t.Adopted.Ready
	return Result{Started: started, Ready: started && (t.Container.ReadinessProbe == nil || t.Adopted.Ready)}
}

// applies reports whether a kind of probe runs for a container in this state.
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

// conclude returns a container's state after a probe has reached a threshold.
func conclude(r Result, kind Kind, passed bool, c *v1.Container) Result {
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

// A tally counts one probe's results and says when it runs next.
//
// Tries that count come once a period, the first a whole period after the
// initial delay. Stock's first falls anywhere in that period, so no container
// is killed here sooner than it could be there. Until a startup or readiness
// probe first passes, early tries come in between, and only their success counts.
type tally struct {
	spec *v1.Probe
	// begin is when the probe could first run.
	begin time.Time
	// next is the coming try, and due the coming try that counts.
	next, due time.Time
	// eager is true while early tries are made.
	eager bool
	// streak is how many tries in a row have agreed with passing.
	streak  int32
	passing bool
}

func newTally(kind Kind, target Target, now time.Time) tally {
	t := tally{spec: kind.Of(target.Container)}
	// Adding to now keeps its monotonic reading, so a step of the clock moves no try.
	delay := seconds(t.spec.InitialDelaySeconds)
	wait := min(delay, target.StartedAt.Add(delay).Sub(now))
	t.begin = now.Add(max(wait, 0))
	t.due = t.begin.Add(t.period())
	t.eager = kind == Startup || kind == Readiness && !target.Adopted.Ready
	if t.eager {
		t.next = t.begin
		return t
	}
	if target.Adopted != (Result{}) && wait < -t.period() {
		// The agent restarted. Spread the node's probes over their period.
		t.due = now.Add(rand.N(t.period()))
	}
	t.next = t.due
	return t
}

// add takes the verdict of the try that ended at now. It reports whether the
// try counts, and whether the verdict has reached its threshold.
func (t *tally) add(v verdict, now time.Time) (counted, settled bool) {
	counted = v.passed() || t.next.Equal(t.due)
	switch {
	case t.eager && v.passed():
		// The further successes of a successThreshold are a period apart.
		t.eager, t.due = false, now.Add(t.period())
	case counted:
		// A try that overran its period is followed by one try, not by all that it missed.
		if t.due = t.due.Add(t.period()); t.due.Before(now) {
			t.due = now
		}
	}
	t.next = t.due
	if gap := t.earlyGap(now); t.eager && gap < t.period() && now.Add(gap).Before(t.due) {
		t.next = now.Add(gap)
	}
	if !counted || v == errored {
		return counted, false
	}

	if v.passed() != t.passing {
		t.passing, t.streak = v.passed(), 0
	}
	threshold := orDefault(t.spec.FailureThreshold, 3)
	if t.passing {
		threshold = orDefault(t.spec.SuccessThreshold, 1)
	}
	if t.streak < threshold {
		t.streak++
	}
	return true, t.streak == threshold
}

// earlyGap grows with the wait so far, so early tries are few and end by
// themselves. An exec starts a process, and so is tried less often.
func (t *tally) earlyGap(now time.Time) time.Duration {
	waited := now.Sub(t.begin)
	if t.spec.Exec != nil {
		return max(waited, 100*time.Millisecond)
	}
	return max(waited/2, 25*time.Millisecond)
}

func (t *tally) period() time.Duration { return seconds(orDefault(t.spec.PeriodSeconds, 10)) }

func seconds(n int32) time.Duration { return time.Duration(n) * time.Second }

// orDefault stands in for the API's defaults, so that no spec can make a probe spin.
func orDefault(n, fallback int32) int32 {
	if n <= 0 {
		return fallback
	}
	return n
}
