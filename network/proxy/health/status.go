// Package health owns what the proxy half tells load balancers: its own state
// on /healthz and /livez, and each Service's healthCheckNodePort.
package health

import (
	"encoding/json"
	"net/http"
	"sync"
	"time"
)

// Status is whether the kernel's rules keep up with the API.
type Status struct {
	patience time.Duration

	mu           sync.Mutex
	updated      time.Time // zero before the first sync
	waitingSince time.Time // zero while nothing waits
	eligible     bool
	nodeKnown    bool
	// restored is set while the rules of an earlier run stand in for a first sync.
	restored bool
}

// NewStatus returns a status that turns unhealthy when a change has waited for patience.
func NewStatus(patience time.Duration) *Status { return &Status{patience: patience} }

// Queued records that a change waits to be applied.
func (s *Status) Queued() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waitingSince.IsZero() {
		s.waitingSince = time.Now()
	}
}

// Updated records that the rules are up to date.
func (s *Status) Updated() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.updated, s.waitingSince = time.Now(), time.Time{}
	s.eligible = s.eligible && s.nodeKnown // the Node has been listed by now, if there is one
}

// Restore says, before the first sync, whether an earlier run's rules serve, and what that run knew of the Node.
func (s *Status) Restore(serving, eligible bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.restored = serving; !s.nodeKnown {
		s.eligible = eligible
	}
}

// Now returns the two things that /healthz depends on.
func (s *Status) Now() (serving, eligible bool) {
	r := s.report()
	return r.Healthy && r.hasRules, *r.NodeEligible
}

// SetEligible records whether the Node should get load balancers' traffic.
func (s *Status) SetEligible(eligible bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.eligible, s.nodeKnown = eligible, true
}

type report struct {
	LastUpdated  time.Time `json:"lastUpdated"`
	CurrentTime  time.Time `json:"currentTime"`
	NodeEligible *bool     `json:"nodeEligible,omitempty"`
	Healthy      bool      `json:"healthy"`
	hasRules     bool
}

func (s *Status) report() report {
	s.mu.Lock()
	defer s.mu.Unlock()
	return report{
		LastUpdated: s.updated, CurrentTime: time.Now(), NodeEligible: new(s.eligible),
		Healthy:  s.waitingSince.IsZero() || time.Since(s.waitingSince) < s.patience,
		hasRules: s.restored || !s.updated.IsZero(),
	}
}

// Healthz answers a load balancer, and returns the status code. It fails until
// there are rules and while the Node is on its way out, so that traffic drains.
func (s *Status) Healthz(w http.ResponseWriter) int {
	r := s.report()
	return reply(w, r.Healthy && *r.NodeEligible && r.hasRules, r)
}

// Livez answers a liveness probe, and returns the status code. It fails only
// while changes cannot be applied.
func (s *Status) Livez(w http.ResponseWriter) int {
	r := s.report()
	r.NodeEligible = nil
	return reply(w, r.Healthy, r)
}

func reply[T report | serviceReport](w http.ResponseWriter, ok bool, body T) int {
	code := http.StatusServiceUnavailable
	if ok {
		code = http.StatusOK
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(code)
	// Indented as kube-proxy's is, since checks match on the text.
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "\t")
	_ = encoder.Encode(body) // the client has gone
	return code
}
