// Package health owns the proxy's replies to health checks: its own state on /healthz and /livez, and each Service's
// healthCheckNodePort. kube-proxy's counterpart is its package healthcheck.
package health

import (
	"encoding/json"
	"net/http"
	"sync"
	"time"
)

// Status tracks whether the kernel's rules keep up with the API, and whether the Node should get traffic.
type Status struct {
	timeout time.Duration

	mu           sync.Mutex
	updated      time.Time // zero before the first sync
	waitingSince time.Time // zero while nothing waits
	eligible     bool
	nodeKnown    bool
	// restored is set if an earlier run's rules are serving before the first sync.
	restored bool
}

// NewStatus returns a status that turns unhealthy when a change has waited longer than timeout.
func NewStatus(timeout time.Duration) *Status { return &Status{timeout: timeout} }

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

// Restore sets the status before the first sync: whether an earlier run's rules are serving, and whether the Node was
// eligible then.
func (s *Status) Restore(serving, eligible bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.restored = serving; !s.nodeKnown {
		s.eligible = eligible
	}
}

// Current returns the two conditions of /healthz: the rules are in place and up to date, and the Node is eligible.
func (s *Status) Current() (serving, eligible bool) {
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
		Healthy:  s.waitingSince.IsZero() || time.Since(s.waitingSince) < s.timeout,
		hasRules: s.restored || !s.updated.IsZero(),
	}
}

// Healthz replies to a load balancer, and returns the status code. It fails until there are rules, and also while the
// Node is being deleted, so that traffic drains.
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
