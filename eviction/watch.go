package eviction

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/wake"
)

const (
	// slowest is the longest time between two looks at a signal.
	slowest = 30 * time.Second
	// breather keeps an alarm that rings without pause from taking a core.
	breather = 10 * time.Millisecond
)

// A watch is the loop for the signals of one condition.
type watch struct {
	condition v1.NodeConditionType
	read      func(context.Context) (readings, error)
	// relieve takes one step against a threshold that is due.
	relieve func(context.Context, *watch, crossing) error
	// fastest is the interval close to a threshold, and pressed the longest beyond one.
	fastest, pressed time.Duration
	wake             wake.Signal
	// alarms is nil but for memory.
	alarms *alarms

	// The loop alone uses these.
	begun     int // the Evictor's count when this step of relief began
	announced time.Time
	reclaimed time.Time
	truce     truce

	// The Evictor's lock guards these.
	last    look
	lastMet time.Time
}

// A look is one reading of a watch's signals, and what follows from it.
type look struct {
	at         time.Time
	readings   readings
	thresholds []threshold
	met        []crossing
	// lingers is how much longer the condition stays true if nothing is met again.
	lingers time.Duration
}

func (e *Evictor) follow(ctx context.Context, w *watch) {
	defer w.alarms.close()
	var unread, unrelieved faultLog
	for {
		wait := w.pressed
		now, err := e.look(ctx, w)
		unread.note(ctx, "The signals of "+string(w.condition)+" cannot be read", err)
		if err == nil {
			if c, due := mostUrgent(now.met); due {
				unrelieved.note(ctx, "Relief of "+string(w.condition)+" met a fault", w.relieve(ctx, w, c))
			}
			wait = w.interval(now, w.alarms.arm(ctx, now))
		}
		rested := time.Now().Add(breather)
		if !wake.Sleep(ctx, wait, w.wake) {
			return
		}
		time.Sleep(time.Until(rested))
	}
}

// look reads a watch's signals, and brings its condition up to date.
func (e *Evictor) look(ctx context.Context, w *watch) (look, error) {
	all, err := w.read(ctx)
	if err != nil {
		return look{}, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	now := look{at: time.Now(), readings: all, thresholds: applicable(e.thresholds, all)}
	if now.met = crossings(now.thresholds, all, w.last.met, now.at); len(now.met) > 0 {
		w.lastMet = now.at
	}
	now.lingers = max(0, w.lastMet.Add(e.settings.TransitionPeriod).Sub(now.at))
	w.last = now
	e.report(w.condition, len(now.met) > 0 || now.lingers > 0)
	return now, nil
}

// interval is the time until the next look. It shrinks with the headroom, except
// for a threshold whose crossing the kernel will announce.
func (w *watch) interval(now look, announced func(threshold) bool) time.Duration {
	wait := slowest
	if len(now.met) == 0 && now.lingers > 0 {
		wait = min(wait, now.lingers)
	}
	for _, t := range now.thresholds {
		r := now.readings[t.signal]
		if slices.ContainsFunc(now.met, func(c crossing) bool { return c.threshold == t }) {
			wait = min(wait, w.pressed)
		} else if !announced(t) {
			wait = min(wait, timeToCross(t.signal, r.available-t.level.of(r.capacity)))
		}
	}
	return max(wait, w.fastest)
}

func (e *Evictor) readDisks(ctx context.Context) (readings, error) {
	ctx, cancel := context.WithTimeout(ctx, diskTimeout)
	defer cancel()
	nodefs, imagefs, containerfs, err := e.node.Stats.Filesystems(ctx)
	return diskReadings(nodefs, imagefs, containerfs), err
}

func (e *Evictor) readPIDs(context.Context) (readings, error) {
	limit, err := e.node.Stats.Rlimit()
	return pidReadings(limit), err
}
