package images

import (
	"context"
	"fmt"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A request holds the arguments of one call to Ensure.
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
	defer func() {
		if image != nil {
			p.usage.observe(image.GetId(), true, time.Now())
		}
	}()
	if r.name, err = parseName(c.Image); err != nil {
		message := fmt.Sprintf("Failed to apply default image tag %q: %v", c.Image, err)
		p.event(r, v1.EventTypeWarning, "InspectFailed", message)
		return nil, false, &Error{Reason: ReasonInvalidName, Message: message}
	}
	if !r.always {
		image, err = p.inspect(ctx, r.spec(r.name.tagged))
		switch {
		case ctx.Err() != nil:
			return nil, false, ctx.Err()
		case err != nil:
			message := fmt.Sprintf("Failed to inspect image %q: %v", c.Image, err)
			p.event(r, v1.EventTypeWarning, "InspectFailed", message)
			return nil, false, &Error{ReasonInspect, message, time.Now().Add(initialBackOff)}
		case image != nil && p.mayUse(ctx, r, image):
			p.checkSecrets(ctx, pod)
			p.event(r, v1.EventTypeNormal, "Pulled", fmt.Sprintf("Container image %q already present on machine", c.Image))
			return image, false, nil
		case c.ImagePullPolicy == v1.PullNever:
			message := fmt.Sprintf("Container image %q is not present with pull policy of Never", c.Image)
			if image != nil {
				message += ", or the pod lacks the credentials that it was pulled with"
			}
			p.event(r, v1.EventTypeWarning, ReasonNeverPull, message)
			return nil, false, &Error{ReasonNeverPull, message, time.Now().Add(initialBackOff)}
		}
	}
	image, err = p.pullWithBackOff(ctx, r)
	return image, err == nil, err
}

// pullWithBackOff pulls unless the pod is in back-off for the image, and updates the back-off.
func (p *Puller) pullWithBackOff(ctx context.Context, r *request) (*rt.Image, error) {
	start, key := time.Now(), podImage{r.pod.UID, r.image}
	if last := p.backoffs.lastFailure(key); start.Before(last.RetryAt) {
		message := fmt.Sprintf("Back-off pulling image %q", r.image)
		p.event(r, v1.EventTypeNormal, "BackOff", message)
		return nil, &Error{ReasonBackOff, message + ": " + last.Error(), last.RetryAt}
	}
	p.event(r, v1.EventTypeNormal, "Pulling", fmt.Sprintf("Pulling image %q", r.image))
	got, err := p.pull(ctx, r)
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	if err != nil {
		p.event(r, v1.EventTypeWarning, "Failed", fmt.Sprintf("Failed to pull image %q: %v", r.image, err))
		return nil, p.backoffs.fail(key, classify(r.image, err))
	}
	p.backoffs.reset(key)
	waited := time.Since(start).Truncate(time.Millisecond)
	p.event(r, v1.EventTypeNormal, "Pulled", fmt.Sprintf("Successfully pulled image %q in %v (%v including waiting). Image size: %d bytes.",
		r.image, min(got.took.Truncate(time.Millisecond), waited), waited, got.image.GetSize()))
	return got.image, nil
}

// classify picks out the two failures that CRI marks with a word at the start of the message.
func classify(image string, err error) Error {
	text := err.Error()
	if detail, ok := strings.CutPrefix(text, ReasonRegistryUnavailable); ok {
		return Error{Reason: ReasonRegistryUnavailable, Message: "image pull failed for " + image + " because the registry is unavailable" + detail}
	}
	if detail, ok := strings.CutPrefix(text, ReasonSignature); ok {
		return Error{Reason: ReasonSignature, Message: "image pull failed for " + image + " because the signature validation failed" + detail}
	}
	return Error{Reason: ReasonPull, Message: text}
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
