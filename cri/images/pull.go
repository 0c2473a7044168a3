package images

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

// A pullKey is what requests must agree on to share a pull. It includes the credentials, so that a pod neither
// gets an image through another pod's credentials nor fails because of them.
type pullKey struct {
	image string
	// handler can choose the snapshotter that the image is unpacked for.
	handler string
	// namespace is set only for CRI-O, which can have a signature policy for each.
	namespace   string
	credentials [sha256.Size]byte
}

type pullResult struct {
	image *rt.Image
	took  time.Duration
	// accepted is the credential that the registry accepted, without its source.
	accepted credential
}

// pull joins the pull that serves a request, or starts it.
func (p *Puller) pull(ctx context.Context, r *request) (pullResult, error) {
	credentials, lacking, err := p.credentials(ctx, r.pod, r.name.repository)
	if err != nil {
		return pullResult{}, err
	}
	if !r.always && p.finished.Load() != r.finished {
		// A pull has finished since the image was found absent, and may have been of this image.
		if image, err := p.inspect(ctx, r.spec(r.name.tagged)); err == nil && image != nil && p.mayUse(ctx, r, image) {
			return pullResult{image: image}, nil
		}
	}
	key := pullKey{image: r.name.canonical, handler: r.handler, credentials: sha256.Sum256(fmt.Appendf(nil, "%q", distinctCredentials(credentials)))}
	crio := p.runtime.CRIO(ctx)
	if crio != nil {
		// CRI-O may also look for a short name in other registries than Docker Hub.
		key.image, key.namespace = r.name.tagged, r.pod.Namespace
	}
	limit := timeLimit(crio, r.limitReached)
	got, err := p.pulls.do(ctx, key, func(ctx context.Context) (pullResult, error) { return p.runPull(ctx, r, credentials, limit) })
	if err == nil {
		// Another pod may have started the pull, with the same credential from a different Secret.
		p.records.extend(got.image.GetId(), r.name.repository, grantOf(got.accepted, credentials))
		return got, nil
	}
	if len(lacking.secrets) > 0 && ctx.Err() == nil {
		p.events.Eventf(podspec.Reference(r.pod, ""), v1.EventTypeWarning, "FailedToRetrieveImagePullSecret",
			"Unable to retrieve some image pull secrets (%s); attempting to pull the image may not succeed.", strings.Join(lacking.secrets, ", "))
	}
	if len(lacking.providers) > 0 {
		err = fmt.Errorf("%w (credential provider %s failed; the node's log has the cause)", err, strings.Join(lacking.providers, ", "))
	}
	return got, err
}

// runPull waits for the concurrency and rate limits, and pulls. A time limit of 0 is none.
func (p *Puller) runPull(ctx context.Context, r *request, credentials []credential, limit time.Duration) (pullResult, error) {
	if err := p.parallel.Acquire(ctx, 1); err != nil {
		return pullResult{}, err
	}
	defer p.parallel.Release(1)
	if err := p.rateLimit.Wait(ctx); err != nil {
		return pullResult{}, err
	}
	// recorded is whether the records on disk reflect the pull's outcome. A pull with only the node's credentials
	// needs no intent, since every pod may use its image.
	recorded := false
	if slices.ContainsFunc(credentials, func(c credential) bool { return c != c.withoutSource() }) {
		if err := p.recordIntent(ctx, r); err != nil {
			return pullResult{}, fmt.Errorf("record the pull: %w", err)
		}
		defer func() { p.records.end(r.name, recorded) }()
	}
	start := time.Now()
	limited, cancel := withTimeLimit(ctx, limit)
	defer cancel()
	id, accepted, refused, err := p.tryCredentials(limited, r, distinctCredentials(credentials))
	if err != nil {
		recorded = refused
		return pullResult{}, err
	}
	took := time.Since(start)
	// Ask by ID: another pull may have moved the tag.
	image, err := p.inspect(ctx, r.spec(id))
	if err != nil {
		return pullResult{}, fmt.Errorf("inspect the pulled image %q: %w", id, err)
	}
	if image == nil {
		return pullResult{}, fmt.Errorf("the runtime does not have the image %q that it has just pulled", id)
	}
	recorded = p.records.add(image, r.name, grantOf(accepted, credentials))
	p.finished.Add(1)
	return pullResult{image, took, accepted}, nil
}

// recordIntent marks the matching images that are already present as preloaded, and then saves the pull's intent.
func (p *Puller) recordIntent(ctx context.Context, r *request) error {
	// If a call fails, the image is not marked as preloaded, which is the safe side. The list includes images that
	// the name does not resolve to yet, such as one with only a digest.
	list, _ := p.runtime.ListImages(ctx, &rt.ListImagesRequest{})
	named, _ := p.inspect(ctx, r.spec(r.name.tagged))
	for _, before := range append(list.GetImages(), named) {
		if before == nil || before != named && !r.name.mayHavePulled(before) {
			continue
		}
		if err := p.records.markPreloaded(before, r.name); err != nil {
			return err
		}
	}
	return p.records.begin(r.name)
}

func distinctCredentials(credentials []credential) (distinct []credential) {
	for _, c := range credentials {
		if !slices.Contains(distinct, c.withoutSource()) {
			distinct = append(distinct, c.withoutSource())
		}
	}
	return distinct
}

// tryCredentials pulls with each credential in order, or anonymously if there are none. refused is true if
// every attempt failed with the runtime's own error, and none with a broken connection.
func (p *Puller) tryCredentials(ctx context.Context, r *request, credentials []credential) (id string, accepted credential, refused bool, _ error) {
	if len(credentials) == 0 {
		credentials = []credential{{}}
	}
	var failures []string
	refused = true
	for _, c := range credentials {
		auth := &rt.AuthConfig{Username: c.Username, Password: c.Password}
		reply, err := p.runtime.PullImage(ctx, &rt.PullImageRequest{Image: r.spec(r.name.tagged), Auth: auth, SandboxConfig: r.sandbox})
		if err == nil {
			return reply.GetImageRef(), c, false, nil
		}
		if ctx.Err() != nil {
			return "", credential{}, false, context.Cause(ctx)
		}
		failure := err.Error()
		switch s := status.Convert(err); s.Code() {
		case codes.Unknown:
			failure = s.Message()
		case codes.Unavailable, codes.Canceled, codes.Internal:
			refused = false // the connection broke
		}
		if !slices.Contains(failures, failure) {
			failures = append(failures, failure)
		}
	}
	return "", credential{}, refused, errors.New(strings.Join(failures, "; "))
}
