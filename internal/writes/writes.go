// Package writes keeps the list of writes, to the API server or the kernel, that keep
// failing. The log, a metric and `keelson why` all read that one list.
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
	// persistent is how many failures in a row make a write one that keeps failing.
	persistent = 2
	// abandoned is longer than any caller's time between two outcomes.
	abandoned = 20 * time.Minute
)

// A Write names something that Keelson keeps up to date, and retries when that fails.
type Write struct {
	Target Target
	// Kind is one of a few fixed phrases, such as "pod status". It is a metric's label.
	Kind string
	// Object tells the writes of one kind apart. It is empty if there is only one.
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
	// Err is that of the last try.
	Err     error
	lastTry time.Time
	// logged is the cause under which the log has, or has been spared, this failure.
	logged string
}

// Failures is the list of one process. A nil one is empty.
type Failures struct {
	mu      sync.Mutex
	current map[Write]*Failure
	// totals counts the failed tries of each target and kind.
	totals map[Write]int
}

// New returns an empty list.
func New() *Failures { return &Failures{current: map[Write]*Failure{}, totals: map[Write]int{}} }

type key struct{}

// With returns a context under which Report adds to the list.
func With(ctx context.Context, f *Failures) context.Context { return context.WithValue(ctx, key{}, f) }

// From returns the context's list, or nil.
func From(ctx context.Context) *Failures {
	f, _ := ctx.Value(key{}).(*Failures)
	return f
}

// Report takes the outcome of one try. A nil error says that the write has succeeded
// or is no longer wanted, and so does the error of a cancelled context. A caller that
// gives up should say so, or the write stays on the list for twenty more minutes.
func Report(ctx context.Context, w Write, err error) {
	f := From(ctx)
	if f == nil {
		return
	}
	if err == nil || errors.Is(err, context.Canceled) {
		if over, ok := f.clear(w); ok {
			slog.Info("A write no longer fails", "to", string(w.Target), "write", w.String(), "tries", over.Tries)
		}
	} else if f.add(w, err) {
		slog.Warn("A write keeps failing, and will be tried again", "to", string(w.Target), "write", w.String(), "err", err)
	}
}

// clear reports whether the failure that it ends was the last of those that one line of the log stood for.
func (f *Failures) clear(w Write) (Failure, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	failure := f.current[w]
	if failure == nil {
		return Failure{}, false
	}
	delete(f.current, w)
	return *failure, failure.Tries >= persistent && !f.inLog(w.Kind, failure.logged)
}

// add reports whether the log should hear of it. An outage fails every pod's
// write for one cause, and that is worth one line.
func (f *Failures) add(w Write, err error) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.dropAbandoned()
	f.totals[Write{Target: w.Target, Kind: w.Kind}]++
	failure := f.current[w]
	if failure == nil {
		failure = &Failure{Write: w, Since: time.Now()}
		f.current[w] = failure
	}
	failure.Tries++
	failure.Err, failure.lastTry = err, time.Now()
	if failure.Tries != persistent {
		return false
	}
	cause := rootCause(err)
	news := !f.inLog(w.Kind, cause)
	failure.logged = cause
	return news
}

func (f *Failures) dropAbandoned() {
	maps.DeleteFunc(f.current, func(_ Write, failure *Failure) bool { return time.Since(failure.lastTry) > abandoned })
}

func (f *Failures) inLog(kind, cause string) bool {
	for _, other := range f.current {
		if other.Kind == kind && other.logged == cause {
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
	f.dropAbandoned()
	for _, failure := range f.current {
		if failure.Tries >= persistent {
			all = append(all, *failure)
		}
	}
	slices.SortFunc(all, func(a, b Failure) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.String(), b.String())) })
	return all
}
