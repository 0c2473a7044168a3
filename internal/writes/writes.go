// Package writes tracks the writes to the API server or the kernel that keep failing. The log, two metrics and `keelson
// why` all read that one list.
package writes

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
)

// A Target is where a write goes.
type Target string

// These are the values of the metrics' label "target".
const (
	API    Target = "api"
	Kernel Target = "kernel"
)

func (t Target) String() string {
	if t == API {
		return "the API server"
	}
	return "the kernel"
}

const (
	// failureThreshold is the number of consecutive failures at which a write is logged and listed.
	failureThreshold = 2
	// expiry is how long a failure stays listed without a new report. It exceeds every caller's retry interval.
	expiry = 20 * time.Minute
)

// A Write names something that Keelson keeps up to date, and retries when that fails.
type Write struct {
	Target Target
	// Kind is one of a few fixed phrases, such as "pod status". It is a metric's label.
	Kind string
	// Object distinguishes writes of the same kind. It is empty if there is only one.
	Object string
	// Pod is the pod that the write is for, if any.
	Pod types.UID
}

func (w Write) String() string {
	if w.Object == "" {
		return w.Kind
	}
	return w.Kind + " (" + w.Object + ")"
}

// A Failure is a write whose latest tries have all failed.
type Failure struct {
	Write
	Since time.Time
	Tries int
	// Err is the error of the last try.
	Err     error
	lastTry time.Time
	// loggedCause is the root cause at the time of the threshold. Failures of one kind and cause share a log line.
	loggedCause string
}

// Failures is the process's list of failing writes. A nil list is empty.
type Failures struct {
	mu      sync.Mutex
	current map[Write]*Failure
	// totals counts the failed tries of each target and kind.
	totals map[Write]int
}

func New() *Failures { return &Failures{current: map[Write]*Failure{}, totals: map[Write]int{}} }

type key struct{}

// With returns a context in which Report records to f.
func With(ctx context.Context, f *Failures) context.Context { return context.WithValue(ctx, key{}, f) }

// From returns the context's list, or nil.
func From(ctx context.Context) *Failures {
	f, _ := ctx.Value(key{}).(*Failures)
	return f
}

// Report records the outcome of one try. A nil error or context.Canceled means that the write has succeeded or is no
// longer needed. A caller that gives up should report nil, or the write stays listed for another twenty minutes.
func Report(ctx context.Context, w Write, err error) {
	f := From(ctx)
	if f == nil {
		return
	}
	if err == nil || errors.Is(err, context.Canceled) {
		if cleared, ok := f.clear(w); ok {
			slog.Info("A write no longer fails", "to", string(w.Target), "write", w.String(), "tries", cleared.Tries)
		}
	} else if f.add(w, err) {
		slog.Warn("A write keeps failing, and will be tried again", "to", string(w.Target), "write", w.String(), "err", err)
	}
}

// clear removes a failure. It returns true if that was logged, and no other failure shares its log line.
func (f *Failures) clear(w Write) (Failure, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	failure := f.current[w]
	if failure == nil {
		return Failure{}, false
	}
	delete(f.current, w)
	return *failure, failure.Tries >= failureThreshold && !f.isLogged(w.Kind, failure.loggedCause)
}

// add records a failed try, and returns true if it should be logged. An outage fails every pod's write with the same
// cause, so only the first failure of each kind and cause is logged.
func (f *Failures) add(w Write, err error) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.dropExpired()
	f.totals[Write{Target: w.Target, Kind: w.Kind}]++
	failure := f.current[w]
	if failure == nil {
		failure = &Failure{Write: w, Since: time.Now()}
		f.current[w] = failure
	}
	failure.Tries++
	failure.Err, failure.lastTry = err, time.Now()
	if failure.Tries != failureThreshold {
		return false
	}
	cause := rootCause(err)
	isNew := !f.isLogged(w.Kind, cause)
	failure.loggedCause = cause
	return isNew
}

func (f *Failures) dropExpired() {
	maps.DeleteFunc(f.current, func(_ Write, failure *Failure) bool { return time.Since(failure.lastTry) > expiry })
}

func (f *Failures) isLogged(kind, cause string) bool {
	for _, other := range f.current {
		if other.Kind == kind && other.loggedCause == cause {
			return true
		}
	}
	return false
}

func rootCause(err error) string {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err.Error()
}

// List returns the writes that keep failing, the oldest first.
func (f *Failures) List() (all []Failure) {
	if f == nil {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.dropExpired()
	for _, failure := range f.current {
		if failure.Tries >= failureThreshold {
			all = append(all, *failure)
		}
	}
	slices.SortFunc(all, func(a, b Failure) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.String(), b.String())) })
	return all
}

func descriptions() (failing, failures *prometheus.Desc) {
	labels := []string{"target", "kind"}
	return prometheus.NewDesc("keelson_failing_writes", "Writes to the API server or the kernel that keep failing.", labels, nil),
		prometheus.NewDesc("keelson_write_failures_total", "Failed tries of writes to the API server or the kernel.", labels, nil)
}

// Describe implements prometheus.Collector.
func (f *Failures) Describe(out chan<- *prometheus.Desc) {
	failing, failures := descriptions()
	out <- failing
	out <- failures
}

// Collect implements prometheus.Collector. A kind of write has no series until it first fails.
func (f *Failures) Collect(out chan<- prometheus.Metric) {
	failing, failures := descriptions()
	now := map[Write]int{}
	for _, failure := range f.List() {
		now[Write{Target: failure.Target, Kind: failure.Kind}]++
	}
	f.mu.Lock()
	totals := maps.Clone(f.totals)
	f.mu.Unlock()
	for w, total := range totals {
		out <- prometheus.MustNewConstMetric(failing, prometheus.GaugeValue, float64(now[w]), string(w.Target), w.Kind)
		out <- prometheus.MustNewConstMetric(failures, prometheus.CounterValue, float64(total), string(w.Target), w.Kind)
	}
}
