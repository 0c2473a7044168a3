// Package probes owns startup, readiness and liveness probes: their handlers, their timing and their
// thresholds. It also runs lifecycle hooks, which share the handlers. Stock's counterparts are the prober and
// the lifecycle handler runner.
package probes

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"keelson/internal/version"
)

// A Kind is one of a container's three probes.
type Kind int

// The kinds of probe.
const (
	None Kind = iota
	Startup
	Readiness
	Liveness
)

// String returns the name that events use.
func (k Kind) String() string {
	return [...]string{"None", "Startup", "Readiness", "Liveness"}[k]
}

// Of returns a container's probe of this kind, or nil.
func (k Kind) Of(c *v1.Container) *v1.Probe {
	return [...]*v1.Probe{nil, c.StartupProbe, c.ReadinessProbe, c.LivenessProbe}[k]
}

// A Target is a running container.
type Target struct {
	Pod       *v1.Pod
	Container *v1.Container
	// ContainerID is the runtime's own ID, without a scheme.
	ContainerID, PodIP string
	StartedAt          time.Time
	// Adopted is the last published status of a container that was already running when the agent started. It
	// holds until a probe reaches its failure threshold.
	Adopted Result
	// Release goes into the User-Agent.
	Release *version.Current

	// large is set by the scheduler.
	large *largeReplies
}

// A Result is the combined state of a container's probes.
type Result struct {
	Started, Ready bool
	// Failed is Startup or Liveness once the container must be killed.
	Failed Kind
}

// A Scheduler probes the node's containers. Between attempts a probe has a timer and no goroutine.
type Scheduler struct {
	runtime Runtime
	events  record.EventRecorder
	metrics *metrics

	mu         sync.Mutex
	pods       map[types.UID][]*container
	containers map[string]*container
	closed     bool
	inFlight   sync.WaitGroup
}

// New returns a scheduler with nothing to probe.
func New(runtime Runtime, events record.EventRecorder) *Scheduler {
	return &Scheduler{
		runtime:    runtime,
		events:     events,
		metrics:    newMetrics(),
		pods:       map[types.UID][]*container{},
		containers: map[string]*container{},
	}
}

// Run waits for ctx to end, then stops every probe. Results stay as they were.
func (s *Scheduler) Run(ctx context.Context) error {
	<-ctx.Done()
	s.mu.Lock()
	s.closed = true
	for _, c := range s.containers {
		c.stop(Startup, Readiness, Liveness)
	}
	s.mu.Unlock()
	s.inFlight.Wait()
	return nil
}

// Sync makes the probed containers of a pod equal targets. In a terminating
// pod only readiness goes on. wake is called whenever a Result changes later.
func (s *Scheduler) Sync(uid types.UID, targets []Target, terminating bool, wake func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	podLock := semaphore.NewWeighted(1)
	for _, c := range s.pods[uid] {
		podLock = c.target.large.podLock
		id := c.target.ContainerID
		if !slices.ContainsFunc(targets, func(t Target) bool { return t.ContainerID == id }) {
			c.stop(Startup, Readiness, Liveness)
			delete(s.containers, id)
		}
	}
	delete(s.pods, uid)
	if terminating && len(targets) == 0 {
		s.metrics.forget(uid)
	}
	for _, target := range targets {
		c, known := s.containers[target.ContainerID]
		if known {
			target.large = c.target.large
		} else {
			c, target.large = &container{result: initialResult(target)}, &largeReplies{podLock: podLock}
			s.containers[target.ContainerID] = c
		}
		c.target, c.terminating, c.wake = target, terminating, wake
		s.pods[uid] = append(s.pods[uid], c)
		s.syncProbes(c)
	}
}

// Result returns what is known of a container, or false if it is not a target.
func (s *Scheduler) Result(containerID string) (Result, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[containerID]; c != nil {
		return c.result, true
	}
	return Result{}, false
}

// FailureMessage returns the last failure message of the probe in Result.Failed, or else of a startup or readiness
// probe that is failing.
func (s *Scheduler) FailureMessage(containerID string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[containerID]; c != nil {
		return cmp.Or(c.failures[c.result.Failed], c.failures[Startup], c.failures[Readiness])
	}
	return ""
}

// A container is a target and its active probes. Scheduler.mu guards it.
type container struct {
	target      Target
	terminating bool
	wake        func()
	result      Result
	probes      [Liveness + 1]*probe
	// failures holds, by Kind, the message of each probe's last attempt, or "" if it passed.
	failures [Liveness + 1]string
}

type probe struct {
	kind   Kind
	state  probeState
	timer  *time.Timer
	cancel context.CancelFunc
}

func (c *container) stop(kinds ...Kind) {
	for _, kind := range kinds {
		if p := c.probes[kind]; p != nil {
			p.timer.Stop()
			p.cancel()
			c.probes[kind] = nil
		}
	}
}

// syncProbes starts and stops a container's probes to match its state. The caller holds mu.
func (s *Scheduler) syncProbes(c *container) {
	for _, kind := range []Kind{Startup, Readiness, Liveness} {
		if kind.Of(c.target.Container) == nil || s.closed || !applies(kind, c.result, c.terminating) {
			c.stop(kind)
			continue
		}
		if c.probes[kind] != nil {
			continue
		}
		ctx, cancel := context.WithCancel(context.Background())
		p := &probe{kind: kind, cancel: cancel, state: newProbeState(kind, c.target, time.Now())}
		p.timer = time.AfterFunc(time.Until(p.state.next), func() { s.runProbe(ctx, c, p) })
		c.probes[kind] = p
	}
}

// runProbe runs a probe once and sets its timer again. ctx ends when the probe is stopped.
func (s *Scheduler) runProbe(ctx context.Context, c *container, p *probe) {
	s.mu.Lock()
	if ctx.Err() != nil {
		s.mu.Unlock()
		return
	}
	target := c.target
	s.inFlight.Add(1)
	defer s.inFlight.Done()
	s.mu.Unlock()

	began := time.Now()
	checked := check(ctx, s.runtime, target, p.state.spec)

	s.mu.Lock()
	if ctx.Err() != nil {
		s.mu.Unlock()
		return
	}
	counted, atThreshold := p.state.add(checked.outcome, time.Now())
	if counted {
		s.metrics.count(target, p.kind, checked.outcome, time.Since(began))
	}
	p.timer.Reset(time.Until(p.state.next))
	if c.failures[p.kind] = ""; !checked.outcome.passed() {
		c.failures[p.kind] = truncate(checked.detail)
	}
	before := c.result
	if atThreshold {
		c.result = applyOutcome(c.result, p.kind, checked.outcome.passed(), target.Container)
		s.syncProbes(c)
	}
	changed, wake := c.result != before, c.wake
	s.mu.Unlock()

	if counted {
		recordEvent(s.events, target, p.kind, checked)
	}
	if changed && wake != nil {
		wake()
	}
}
