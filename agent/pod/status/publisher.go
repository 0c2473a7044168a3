package status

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
	// linger is how long a passing status waits for a better one.
	linger     = time.Second
	firstRetry = 100 * time.Millisecond
	lastRetry  = 3 * time.Second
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
	// Passing is true of a status that is likely to be outdated in a moment, as is
	// that of any pod that is still Pending.
	Passing bool
}

// A Publisher keeps the API's copy of one pod's status equal to the latest report.
// It has at most one write in flight, and skips the reports that came meanwhile.
type Publisher struct {
	api  API
	wake wake.Signal

	mu     sync.Mutex
	report Report
	// writing is set while a goroutine is at work, which closes it. There is none for a pod at rest.
	writing chan struct{}
	// fetched is the pod as of the last reply, which the watch may not have shown yet.
	fetched *v1.Pod
	// altered is nil unless the server stored something else than the last status sent.
	altered *alteration
}

// An alteration is what the server made of a status. It drops the fields of a feature
// that is off, and a webhook may change others. Sending them again would never end.
type alteration struct{ sent, stored v1.PodStatus }

// NewPublisher returns a publisher with nothing to say yet.
func NewPublisher(api API) *Publisher { return &Publisher{api: api, wake: wake.New()} }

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
		// Someone else ended the pod. The worker hears of it from the watch.
		return nil, nil, false
	}
	wanted := &p.report.Status
	if p.altered != nil && same(wanted, &p.altered.sent) {
		wanted = &p.altered.stored
	}
	if merged := merge(&stored.Status, wanted); !same(&merged, &stored.Status) {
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
	retry, contended := firstRetry, false
	var lingerUntil time.Time
	for ctx.Err() == nil {
		p.mu.Lock()
		stored, update, due := p.next()
		local := p.report.Status
		passing := p.report.Passing || local.Phase == v1.PodPending
		if !due {
			p.writing = nil
		}
		p.mu.Unlock()
		if !due {
			return
		}

		if update != nil && passing && stored.Status.StartTime != nil {
			if lingerUntil.IsZero() {
				lingerUntil = time.Now().Add(linger)
			}
			if pause := time.Until(lingerUntil); pause > 0 {
				p.pause(ctx, pause)
				continue
			}
		}

		conflict, err := p.send(ctx, stored, update, &local, contended)
		if contended = err == nil && (contended || conflict); !conflict {
			lingerUntil = time.Time{}
		}
		subject = writes.Write{Target: writes.API, Kind: "pod status", Object: stored.Namespace + "/" + stored.Name}
		writes.Report(ctx, subject, err)
		if err == nil {
			retry = firstRetry
			continue
		}
		p.pause(ctx, wait.Jitter(retry, 0.5))
		retry = min(2*retry, lastRetry)
	}
}

func (p *Publisher) pause(ctx context.Context, limit time.Duration) {
	select {
	case <-ctx.Done():
	case <-p.wake:
	case <-time.After(limit):
	}
}

// send makes one write, and notes what the API then holds. A status goes out whole, for the
// version that was read. Once another writer has got in between, it is contended, and goes
// out in patches that name no version.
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
		refusal := err
		reply, err = p.api.Get(ctx, stored.Name, metav1.GetOptions{})
		if err == nil && contended && reply.UID == stored.UID && reply.Status.Phase == stored.Status.Phase {
			return false, refusal
		}
		conflict = true
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return conflict, err
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil || reply == nil || reply.UID != stored.UID {
		// That pod is gone, or as good as gone, which the watch will soon say.
		if p.report.Stored != nil && p.report.Stored.UID == stored.UID {
			p.report.Stored = nil
		}
		return false, nil
	}
	p.fetched = reply
	// A patch holds only what differed, so it shows what the server alters only if it has no effect.
	if !conflict && (!contended || agrees(&reply.Status, &stored.Status)) {
		if p.altered = nil; !agrees(&reply.Status, local) {
			p.altered = &alteration{*local, reply.Status}
			p.altered.stored.Conditions = slices.DeleteFunc(slices.Clone(reply.Status.Conditions), func(c v1.PodCondition) bool {
				return find(local.Conditions, c.Type) == nil
			})
		}
	}
	return conflict, nil
}

func (p *Publisher) patch(ctx context.Context, stored, update *v1.Pod) (reply *v1.Pod, _ error) {
	all, err := patches(stored, update)
	for i := 0; i < len(all) && err == nil; i++ {
		reply, err = p.api.Patch(ctx, stored.Name, all[i].kind, all[i].data, metav1.PatchOptions{}, "status")
	}
	return reply, err
}
