// Package publisher writes a pod's status to the API server, and deletes the pod there once it has
// terminated. Stock's counterpart is the status manager.
package publisher

import (
	"context"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/podspec"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

const (
	callTimeout = 30 * time.Second
	// coalesceDelay is how long a transient status is held back, in case a newer one follows.
	coalesceDelay = time.Second
	firstRetry    = 100 * time.Millisecond
	maxRetry      = 3 * time.Second
)

// API is the API server's pods in one namespace.
type API interface {
	Get(ctx context.Context, name string, options metav1.GetOptions) (*v1.Pod, error)
	UpdateStatus(ctx context.Context, pod *v1.Pod, options metav1.UpdateOptions) (*v1.Pod, error)
	Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, options metav1.PatchOptions, subresources ...string) (*v1.Pod, error)
	Delete(ctx context.Context, name string, options metav1.DeleteOptions) error
}

// A Report is what a pod's worker wants the API to show.
type Report struct {
	// Stored is the API's pod, or mirror pod, as last seen by the watch. It is nil if there is none.
	Stored *v1.Pod
	Status v1.PodStatus
	// Released is true once the pod holds nothing on the node, and so may leave the API.
	Released bool
	// Transient is true of a status that is likely to be outdated in a moment, as is
	// that of any pod that is still Pending.
	Transient bool
}

// A Publisher keeps the API's copy of one pod's status equal to the latest report.
// It has at most one write in flight, and skips the reports that came meanwhile.
type Publisher struct {
	api  API
	wake wake.Signal

	mu     sync.Mutex
	report Report
	// writing is non-nil while the goroutine that writes is running, which closes it at its end.
	writing chan struct{}
	// fetched is the pod as of the last reply, which the watch may not have shown yet.
	fetched *v1.Pod
	// mutated is nil unless the API server stored something other than the last status sent.
	mutated *mutation
}

// A mutation is a status as it was sent and as the API server stored it. The server drops the fields of a disabled
// feature, and a webhook may change others. Without this record they would be sent again forever.
type mutation struct{ sent, stored v1.PodStatus }

// New returns a publisher for one pod.
func New(api API) *Publisher { return &Publisher{api: api, wake: wake.New()} }

// Publish takes a new report, and does not block. Writing goes on until the API
// agrees or ctx ends.
func (p *Publisher) Publish(ctx context.Context, report Report) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.report = report
	if p.writing != nil {
		p.wake.Send()
	} else if _, _, due := p.next(); due {
		p.writing = make(chan struct{})
		go p.write(ctx, p.writing)
	}
}

// Busy reports whether the API still lacks something that has been reported.
func (p *Publisher) Busy() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.writing != nil
}

// Flush waits until the API agrees with the reports so far.
func (p *Publisher) Flush(ctx context.Context) error {
	p.mu.Lock()
	writing := p.writing
	p.mu.Unlock()
	if writing == nil {
		return nil
	}
	select {
	case <-writing:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// next returns the freshest copy of the API's pod, and what to store in its place:
// nil to delete it. The caller holds the lock.
func (p *Publisher) next() (stored, update *v1.Pod, due bool) {
	stored = p.report.Stored
	if stored == nil {
		return nil, nil, false
	}
	if p.fetched != nil && asFresh(p.fetched, stored) {
		stored = p.fetched
	} else {
		p.fetched = nil
	}
	mirror := podspec.IsMirror(stored)
	if !mirror && podspec.IsTerminal(stored.Status.Phase) && stored.Status.Phase != p.report.Status.Phase {
		// Another writer has set a terminal phase. The worker learns of it from the watch.
		return nil, nil, false
	}
	wanted := &p.report.Status
	if p.mutated != nil && equal(wanted, &p.mutated.sent) {
		wanted = &p.mutated.stored
	}
	if merged := merge(&stored.Status, wanted); !equal(&merged, &stored.Status) {
		changed := *stored
		changed.Status = merged
		return stored, &changed, true
	}
	// A grace period of zero means that only finalizers are left to wait for.
	grace := stored.DeletionGracePeriodSeconds
	return stored, nil, p.report.Released && !mirror && grace != nil && *grace > 0
}

func asFresh(a, b *v1.Pod) bool {
	order, err := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
	return err == nil && order >= 0 && a.UID == b.UID
}

func (p *Publisher) write(ctx context.Context, done chan<- struct{}) {
	defer close(done)
	var subject writes.Write
	defer func() { writes.Report(ctx, subject, nil) }()
	retry, contended := wake.Backoff(firstRetry, maxRetry), false
	var coalesceUntil time.Time
	for ctx.Err() == nil {
		p.mu.Lock()
		stored, update, due := p.next()
		local := p.report.Status
		transient := p.report.Transient || local.Phase == v1.PodPending
		if !due {
			p.writing = nil
		}
		p.mu.Unlock()
		if !due {
			return
		}

		if update != nil && transient && stored.Status.StartTime != nil {
			if coalesceUntil.IsZero() {
				coalesceUntil = time.Now().Add(coalesceDelay)
			}
			if pause := time.Until(coalesceUntil); pause > 0 {
				wake.Sleep(ctx, pause, p.wake)
				continue
			}
		}

		conflict, err := p.send(ctx, stored, update, &local, contended)
		if contended = err == nil && (contended || conflict); !conflict {
			coalesceUntil = time.Time{}
		}
		subject = writes.Write{Target: writes.API, Kind: "pod status", Object: podspec.Name(stored).String()}
		writes.Report(ctx, subject, err)
		if err == nil {
			retry = wake.Backoff(firstRetry, maxRetry)
			continue
		}
		wake.Sleep(ctx, wait.Jitter(retry.Step(), 0.5), p.wake)
	}
}

// send makes one write, and records the API server's reply. A status is normally sent as an update of the version
// that was read. After a conflict (contended is true) it is sent as patches that name no version, so that a busy
// writer cannot starve it.
func (p *Publisher) send(ctx context.Context, stored, update *v1.Pod, local *v1.PodStatus, contended bool) (conflict bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var reply *v1.Pod
	switch {
	case update == nil:
		err = p.api.Delete(ctx, stored.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(stored.UID))})
		if apierrors.IsConflict(err) {
			err = nil
		}
	case contended:
		reply, err = p.patch(ctx, stored, update)
	default:
		reply, err = p.api.UpdateStatus(ctx, update, metav1.UpdateOptions{})
	}
	// A patch is called invalid if the pod has been replaced, or its phase has changed.
	if apierrors.IsConflict(err) || contended && apierrors.IsInvalid(err) {
		writeErr := err
		reply, err = p.api.Get(ctx, stored.Name, metav1.GetOptions{})
		if err == nil && contended && reply.UID == stored.UID && reply.Status.Phase == stored.Status.Phase {
			return false, writeErr
		}
		conflict = true
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return conflict, err
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil || reply == nil || reply.UID != stored.UID {
		// The pod has been deleted or replaced, which the watch will soon report.
		if p.report.Stored != nil && p.report.Stored.UID == stored.UID {
			p.report.Stored = nil
		}
		return false, nil
	}
	p.fetched = reply
	// A patch holds only what differed, so it shows what the server alters only if it has no effect.
	if !conflict && (!contended || upToDate(&reply.Status, &stored.Status)) {
		if p.mutated = nil; !upToDate(&reply.Status, local) {
			p.mutated = &mutation{*local, reply.Status}
			p.mutated.stored.Conditions = slices.DeleteFunc(slices.Clone(reply.Status.Conditions), func(c v1.PodCondition) bool {
				return podspec.Condition(local.Conditions, c.Type) == nil
			})
		}
	}
	return conflict, nil
}
