package eviction

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/wake"
)

const (
	// maxInterval is the longest time between two observations of a signal.
	maxInterval = 30 * time.Second
	// minWakeInterval keeps a notifier that fires constantly from using a whole core.
	minWakeInterval = 10 * time.Millisecond
)

// A monitor is the loop for the signals of one condition.
type monitor struct {
	condition v1.NodeConditionType
	read      func(context.Context) (observations, error)
	// reclaim takes one step to relieve a threshold whose grace period has passed.
	reclaim func(context.Context, *monitor, metThreshold) error
	// minInterval is the interval close to a threshold. pressureInterval is the longest one while a threshold is met.
	minInterval, pressureInterval time.Duration
	wake                          wake.Signal

	// Only the monitor's own goroutine uses these.
	evictionCount     int // Evictor.evictionCount when the current reclaim step began
	lastEvent         time.Time
	lastFutileReclaim time.Time
	releaseWait       releaseWait

	// Evictor.mu guards these.
	last    snapshot
	lastMet time.Time
}

// A snapshot is one observation of a monitor's signals, and the thresholds that it meets.
type snapshot struct {
	at           time.Time
	observations observations
	thresholds   []threshold
	met          []metThreshold
	// transitionLeft is how much longer the condition stays true if no threshold is met again.
	transitionLeft time.Duration
}

func (e *Evictor) runMonitor(ctx context.Context, m *monitor) {
	notifiers := memoryNotifiers{e.node.Stats.MemoryCgroups, m.wake, map[Signal]*memoryNotifier{}}
	var readErrors, reclaimErrors errorLog
	for {
		wait := m.pressureInterval
		current, err := e.observe(ctx, m)
		readErrors.log(ctx, "The signals of "+string(m.condition)+" cannot be read", err)
		if err == nil {
			if i := slices.IndexFunc(current.met, func(t metThreshold) bool { return t.due }); i >= 0 {
				reclaimErrors.log(ctx, "Relief of "+string(m.condition)+" met a fault", m.reclaim(ctx, m, current.met[i]))
			}
			wait = m.interval(current, notifiers.arm(ctx, current))
		}
		earliest := time.Now().Add(minWakeInterval)
		if !wake.Sleep(ctx, wait, m.wake) {
			return
		}
		time.Sleep(time.Until(earliest))
	}
}

// observe reads a monitor's signals, and updates its node condition.
func (e *Evictor) observe(ctx context.Context, m *monitor) (snapshot, error) {
	all, err := m.read(ctx)
	if err != nil {
		return snapshot{}, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	current := snapshot{at: time.Now(), observations: all, thresholds: applicable(e.thresholds, all)}
	if current.met = thresholdsMet(current.thresholds, all, m.last.met, current.at); len(current.met) > 0 {
		m.lastMet = current.at
	}
	current.transitionLeft = max(0, m.lastMet.Add(e.settings.TransitionPeriod).Sub(current.at))
	m.last = current
	e.setCondition(m.condition, len(current.met) > 0 || current.transitionLeft > 0)
	return current, nil
}

// interval returns the time until the next observation. It shrinks with the headroom, except for a threshold
// that has a kernel notification.
func (m *monitor) interval(current snapshot, notified func(threshold) bool) time.Duration {
	wait := maxInterval
	if len(current.met) == 0 && current.transitionLeft > 0 {
		wait = min(wait, current.transitionLeft)
	}
	for _, t := range current.thresholds {
		obs := current.observations[t.signal]
		if _, met := findMet(current.met, t); met {
			wait = min(wait, m.pressureInterval)
		} else if !notified(t) {
			wait = min(wait, timeToCross(t.signal, obs.available-t.level.of(obs.capacity)))
		}
	}
	return max(wait, m.minInterval)
}

func (e *Evictor) readDisks(ctx context.Context) (observations, error) {
	ctx, cancel := context.WithTimeout(ctx, diskTimeout)
	defer cancel()
	nodefs, imagefs, containerfs, err := e.node.Stats.Filesystems(ctx)
	return diskObservations(nodefs, imagefs, containerfs), err
}

func (e *Evictor) readPIDs(context.Context) (observations, error) {
	limit, err := e.node.Stats.Rlimit()
	if limit == nil || limit.MaxPID == nil || limit.NumOfRunningProcesses == nil {
		return nil, err
	}
	return observations{PIDs: {available: *limit.MaxPID - *limit.NumOfRunningProcesses, capacity: *limit.MaxPID}}, err
}
