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
}

// pull joins the pull that serves a request, or starts it.
func (p *Puller) pull(ctx context.Context, r *request) (download, error) {
	logins, failedProviders, err := p.logins(ctx, r.pod, r.name.repository)
	if err != nil {
		return download{}, err
	}
	if !r.always && p.finished.Load() != r.finished {
		// A pull ended since the image was found absent, and may have brought it.
		if image, err := p.inspect(ctx, r.spec(r.name.tagged)); err == nil && image != nil {
			return download{image: image}, nil
		}
	}
	key := pullKey{r.name.canonical, r.handler, sha256.Sum256(fmt.Appendf(nil, "%q", logins))}
	got, err := p.pulls.do(ctx, key, func(ctx context.Context) (download, error) { return p.download(ctx, r, logins) })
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
	start := time.Now()
	id, err := p.tryLogins(ctx, r, logins)
	if err != nil {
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
	p.finished.Add(1)
	return download{image, took}, nil
}

// tryLogins pulls with each login in turn, or anonymously if there are none.
func (p *Puller) tryLogins(ctx context.Context, r *request, logins []login) (id string, err error) {
	auths := make([]*rt.AuthConfig, max(len(logins), 1))
	for i, login := range logins {
		auths[i] = &rt.AuthConfig{Username: login.Username, Password: login.Password}
	}
	var failures []string
	for _, auth := range auths {
		reply, err := p.runtime.PullImage(ctx, &rt.PullImageRequest{Image: r.spec(r.name.tagged), Auth: auth, SandboxConfig: r.sandbox})
		if err == nil {
			return reply.GetImageRef(), nil
		}
		if ctx.Err() != nil {
			return "", ctx.Err()
		}
		failure := err.Error()
		if s := status.Convert(err); s.Code() == codes.Unknown {
			failure = s.Message()
		}
		if !slices.Contains(failures, failure) {
			failures = append(failures, failure)
		}
	}
	return "", errors.New(strings.Join(failures, "; "))
}
