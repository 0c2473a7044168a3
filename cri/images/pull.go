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
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A pullKey is what requests must agree on to share a pull. With the logins in
// it, a pod gains nothing from another's, and does not suffer from its bad ones.
type pullKey struct {
	image string
	// handler can choose the snapshotter that the image is unpacked for.
	handler string
	logins  [sha256.Size]byte
}

type download struct {
	image *rt.Image
	took  time.Duration
	// accepted is the login that worked, with no owner.
	accepted login
}

// pull joins the pull that serves a request, or starts it.
func (p *Puller) pull(ctx context.Context, r *request) (download, error) {
	logins, failedProviders, err := p.logins(ctx, r.pod, r.name.repository)
	if err != nil {
		return download{}, err
	}
	if !r.always && p.finished.Load() != r.finished {
		// A pull ended since the image was found absent, and may have brought it.
		if image, err := p.inspect(ctx, r.spec(r.name.tagged)); err == nil && image != nil && p.mayUse(ctx, r, image) {
			return download{image: image}, nil
		}
	}
	key := pullKey{r.name.canonical, r.handler, sha256.Sum256(fmt.Appendf(nil, "%q", distinct(logins)))}
	got, err := p.pulls.do(ctx, key, func(ctx context.Context) (download, error) { return p.download(ctx, r, logins) })
	if err == nil {
		// The pull may have been another pod's, which has the same login from another Secret.
		p.records.extend(got.image.GetId(), r.name.repository, grantOf(got.accepted, logins))
	}
	if err != nil && len(failedProviders) > 0 {
		err = fmt.Errorf("%w (credential provider %s failed; the node's log has the cause)", err, strings.Join(failedProviders, ", "))
	}
	return got, err
}

// download waits for its turn and pulls. It has no deadline: a large image on a
// slow link takes as long as it takes, and the runtime gives up on a stalled one.
func (p *Puller) download(ctx context.Context, r *request, logins []login) (download, error) {
	if p.slots != nil {
		select {
		case p.slots <- struct{}{}:
			defer func() { <-p.slots }()
		case <-ctx.Done():
			return download{}, ctx.Err()
		}
	}
	if err := p.starts.Wait(ctx); err != nil {
		return download{}, err
	}
	// known is whether the disk tells the outcome. What any pod could pull needs no intent.
	known := false
	if slices.ContainsFunc(logins, func(l login) bool { return l != l.bare() }) {
		if err := p.recordIntent(ctx, r); err != nil {
			return download{}, fmt.Errorf("record the pull: %w", err)
		}
		defer func() { p.records.end(r.name, known) }()
	}
	start := time.Now()
	id, accepted, refused, err := p.tryLogins(ctx, r, distinct(logins))
	if err != nil {
		known = refused
		return download{}, err
	}
	took := time.Since(start)
	// Ask by ID: another pull may have moved the tag.
	image, err := p.inspect(ctx, r.spec(id))
	if err != nil {
		return download{}, fmt.Errorf("inspect the pulled image %q: %w", id, err)
	}
	if image == nil {
		return download{}, fmt.Errorf("the runtime does not have the image %q that it has just pulled", id)
	}
	known = p.records.add(image, r.name, grantOf(accepted, logins))
	p.finished.Add(1)
	return download{image, took, accepted}, nil
}

// recordIntent saves what the node had before a pull, and then that the pull begins.
func (p *Puller) recordIntent(ctx context.Context, r *request) error {
	// Without an answer an image counts as new, which is the safe side. The list
	// has those that the name does not find yet, such as one with only a digest.
	list, _ := p.runtime.ListImages(ctx, &rt.ListImagesRequest{})
	named, _ := p.inspect(ctx, r.spec(r.name.tagged))
	for _, before := range append(list.GetImages(), named) {
		if before == nil || before != named && !r.name.mayHaveBrought(before) {
			continue
		}
		if err := p.records.markPreloaded(before, r.name); err != nil {
			return err
		}
	}
	return p.records.begin(r.name)
}

// distinct returns each user name and password once, in order.
func distinct(logins []login) (bare []login) {
	for _, l := range logins {
		if !slices.Contains(bare, l.bare()) {
			bare = append(bare, l.bare())
		}
	}
	return bare
}

// tryLogins pulls with each login in turn, or anonymously if there are none.
// refused is true if the runtime itself said of each try that it had failed.
func (p *Puller) tryLogins(ctx context.Context, r *request, logins []login) (id string, accepted login, refused bool, _ error) {
	if len(logins) == 0 {
		logins = []login{{}}
	}
	var failures []string
	refused = true
	for _, l := range logins {
		auth := &rt.AuthConfig{Username: l.Username, Password: l.Password}
		reply, err := p.runtime.PullImage(ctx, &rt.PullImageRequest{Image: r.spec(r.name.tagged), Auth: auth, SandboxConfig: r.sandbox})
		if err == nil {
			return reply.GetImageRef(), l, false, nil
		}
		if ctx.Err() != nil {
			return "", login{}, false, ctx.Err()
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
	return "", login{}, refused, errors.New(strings.Join(failures, "; "))
}
