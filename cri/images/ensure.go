package images

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/wake"
)

const (
	initialBackOff = 10 * time.Second
	maxBackOff     = 300 * time.Second
	// pullingDelay is about the time that a sandbox takes. Stock pulls only after that, so a client that creates several
	// pods and lists their events at once never finds the Pulling of one without those of the others.
	pullingDelay = 200 * time.Millisecond
)

type request struct {
	pod *v1.Pod
	// image is as the container's spec has it.
	image   string
	name    name
	always  bool
	ref     *v1.ObjectReference
	sandbox *rt.PodSandboxConfig
	handler string
	// finished is the value of Puller.finished before the image was first inspected.
	finished uint64
	// limitReached is that of the pod's last failure.
	limitReached time.Duration
}

func (r *request) spec(image string) *rt.ImageSpec {
	return &rt.ImageSpec{Image: image, Annotations: r.pod.Annotations}
}

// Ensure returns a container's image. It pulls if the pull policy requires that, or if the pod's credentials
// have not been verified for the image that is present. It records events on ref, which may be nil. The error
// is an *Error, or ctx's own if ctx ended, which does not advance the back-off.
func (p *Puller) Ensure(ctx context.Context, pod *v1.Pod, c *v1.Container, ref *v1.ObjectReference, sandbox *rt.PodSandboxConfig, handler string) (image *rt.Image, pulled bool, err error) {
	r := &request{
		pod: pod, image: c.Image, always: c.ImagePullPolicy == v1.PullAlways,
		ref: ref, sandbox: sandbox, handler: handler, finished: p.finished.Load(),
	}
	present, needsPull := "unknown", "unknown"
	defer func() {
		p.metrics.requests.WithLabelValues(strings.ToLower(string(c.ImagePullPolicy)), present, needsPull).Inc()
	}()
	if r.name, err = parseName(c.Image); err != nil {
		message := fmt.Sprintf("Failed to apply default image tag %q: %v", c.Image, err)
		p.event(r, v1.EventTypeWarning, "InspectFailed", message)
		return nil, false, &Error{Reason: ReasonInvalidName, Message: message}
	}
	if !r.always {
		if image, err = p.inspect(ctx, r.spec(r.name.tagged)); err == nil {
			present = strconv.FormatBool(image != nil)
		}
		switch {
		case ctx.Err() != nil:
			return nil, false, ctx.Err()
		case err != nil:
			message := fmt.Sprintf("Failed to inspect image %q: %v", c.Image, err)
			p.event(r, v1.EventTypeWarning, "InspectFailed", message)
			return nil, false, &Error{ReasonInspect, message, time.Now().Add(initialBackOff)}
		case image != nil && p.mayUse(ctx, r, image):
			p.usage.observe(image.GetId(), true, time.Now())
			needsPull = "false"
			message := fmt.Sprintf("Container image %q already present on machine", c.Image)
			if p.options.Gates.On("KubeletEnsureSecretPulledImages") {
				message += " and can be accessed by the pod"
			}
			p.event(r, v1.EventTypeNormal, "Pulled", message)
			return image, false, nil
		case c.ImagePullPolicy == v1.PullNever:
			message := fmt.Sprintf("Container image %q is not present with pull policy of Never", c.Image)
			if image != nil {
				needsPull = "true"
				message += ", or the pod lacks the credentials that it was pulled with"
			}
			p.event(r, v1.EventTypeWarning, ReasonNeverPull, message)
			return nil, false, &Error{ReasonNeverPull, message, time.Now().Add(initialBackOff)}
		}
	}
	needsPull = "true"
	image, err = p.pullWithBackOff(ctx, r)
	return image, err == nil, err
}

func (p *Puller) pullWithBackOff(ctx context.Context, r *request) (*rt.Image, error) {
	start, key := time.Now(), podImage{r.pod.UID, r.image}
	p.mu.Lock()
	last := p.failures[key].err
	r.limitReached = p.failures[key].limitReached
	p.mu.Unlock()
	if start.Before(last.RetryAt) {
		message := fmt.Sprintf("Back-off pulling image %q", r.image)
		p.event(r, v1.EventTypeNormal, "BackOff", message)
		return nil, &Error{ReasonBackOff, message + ": " + last.Error(), last.RetryAt}
	}
	pulling := sync.OnceFunc(func() { p.event(r, v1.EventTypeNormal, "Pulling", fmt.Sprintf("Pulling image %q", r.image)) })
	defer time.AfterFunc(pullingDelay, pulling).Stop()
	got, err := p.pull(ctx, r)
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	pulling()
	if err != nil {
		p.event(r, v1.EventTypeWarning, "Failed", fmt.Sprintf("Failed to pull image %q: %v", r.image, err))
		reached, _ := errors.AsType[timeLimitError](err)
		return nil, p.backOff(key, classify(r.image, err), time.Duration(reached))
	}
	p.mu.Lock()
	delete(p.failures, key)
	p.mu.Unlock()
	p.usage.observe(got.image.GetId(), true, time.Now())
	waited := time.Since(start).Truncate(time.Millisecond)
	p.metrics.pullTimes.WithLabelValues(sizeLabel(got.image.GetSize())).Observe(waited.Seconds())
	p.event(r, v1.EventTypeNormal, "Pulled", fmt.Sprintf("Successfully pulled image %q in %v (%v including waiting). Image size: %d bytes.",
		r.image, min(got.took.Truncate(time.Millisecond), waited), waited, got.image.GetSize()))
	return got.image, nil
}

// classify picks out the two failures that CRI marks with a word at the start of the message.
func classify(image string, err error) Error {
	for reason, cause := range map[string]string{ReasonRegistryUnavailable: "the registry is unavailable", ReasonSignature: "the signature validation failed"} {
		if detail, ok := strings.CutPrefix(err.Error(), reason); ok {
			return Error{Reason: reason, Message: "image pull failed for " + image + " because " + cause + detail}
		}
	}
	return Error{Reason: ReasonPull, Message: err.Error()}
}

// inspect returns nil for an image that the node does not have.
func (p *Puller) inspect(ctx context.Context, image *rt.ImageSpec) (*rt.Image, error) {
	reply, err := p.runtime.ImageStatus(ctx, &rt.ImageStatusRequest{Image: image})
	return reply.GetImage(), err
}

func (p *Puller) event(r *request, kind, reason, message string) {
	if r.ref != nil {
		p.events.Event(r.ref, kind, reason, message)
	}
}

type podImage struct {
	pod   types.UID
	image string
}

// A failure is the last failed pull of a podImage, and the delay that followed it.
type failure struct {
	err     Error
	delay   time.Duration
	backoff wait.Backoff
	// limitReached is the longest time limit that a pull has used up.
	limitReached time.Duration
}

// backOff records a failed pull, and returns err with RetryAt set.
func (p *Puller) backOff(key podImage, err Error, limitReached time.Duration) *Error {
	p.mu.Lock()
	defer p.mu.Unlock()
	f, known := p.failures[key]
	if !known {
		f.backoff = wake.Backoff(initialBackOff, maxBackOff)
	}
	// Two containers of a pod that shared one failed pull advance the back-off once.
	now := time.Now()
	if !now.Before(f.err.RetryAt) {
		f.delay = f.backoff.Step()
	}
	err.RetryAt = now.Add(f.delay)
	f.err, f.limitReached = err, max(f.limitReached, limitReached)
	p.failures[key] = f
	return &err
}
