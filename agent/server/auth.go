package server

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"golang.org/x/sync/singleflight"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"keelson/agent/config"
	"keelson/internal/gates"
	"keelson/internal/kube"
	"keelson/internal/reload"
)

// These limits apply to TokenReviews and to SubjectAccessReviews separately.
const (
	reviewQPS     = 100
	reviewBurst   = 200
	reviewTimeout = 10 * time.Second
)

// A reviewer sends TokenReviews and SubjectAccessReviews to the API server.
type reviewer interface {
	ReviewToken(context.Context, *authenticationv1.TokenReview) (*authenticationv1.TokenReview, error)
	ReviewAccess(context.Context, *authorizationv1.SubjectAccessReview) (*authorizationv1.SubjectAccessReview, error)
}

// An authFilter authenticates and authorizes each request to the kubelet API.
type authFilter struct {
	nodeName string
	authn    kubeletv1beta1.KubeletAuthentication
	authz    kubeletv1beta1.KubeletAuthorization
	gates    gates.Set
	// The reviewers are nil without an API server, and clientCAs without a client CA.
	tokenReviews, accessReviews reviewer
	clientCAs                   *reload.Value[*x509.CertPool]

	tokens    *reviewCache[authenticationv1.TokenReviewStatus]
	decisions *reviewCache[bool]
}

func newAuthFilter(cfg *config.Config, client *kube.Client) (*authFilter, error) {
	f := &authFilter{
		nodeName: cfg.NodeName, authn: cfg.Authentication, authz: cfg.Authorization, gates: cfg.Gates,
		tokens: newReviewCache[authenticationv1.TokenReviewStatus](), decisions: newReviewCache[bool](),
	}
	if client != nil {
		// Each kind of review has its own rate limit. Anyone who can reach the port can cause TokenReviews, and those
		// must not starve the SubjectAccessReviews for callers with a certificate, such as the API server.
		f.tokenReviews, f.accessReviews = client.WithLimit(reviewQPS, reviewBurst), client.WithLimit(reviewQPS, reviewBurst)
	}
	switch f.authz.Mode {
	case kubeletv1beta1.KubeletAuthorizationModeAlwaysAllow:
	case kubeletv1beta1.KubeletAuthorizationModeWebhook:
		if client == nil {
			slog.Warn("The kubelet API will refuse every request: authorization.mode is Webhook and there is no API server to ask")
		}
	default:
		return nil, fmt.Errorf("authorization.mode: %q is neither Webhook nor AlwaysAllow", f.authz.Mode)
	}
	if file := f.authn.X509.ClientCAFile; file != "" {
		var err error
		if f.clientCAs, err = loadClientCAs(file); err != nil {
			return nil, err
		}
	}
	return f, nil
}

// wrap filters all requests before they reach the router, so that no route can bypass it.
func (f *authFilter) wrap(next http.Handler) http.Handler {
	return route(func(w http.ResponseWriter, r *http.Request) error {
		user, err := f.authenticate(r)
		if err != nil {
			slog.Debug("Refused an unauthenticated request", "from", r.RemoteAddr, "path", r.URL.Path, "err", err)
			return statusErrorf(http.StatusUnauthorized, "Unauthorized")
		}
		if err := f.authorize(r, user); err != nil {
			return err
		}
		// Some requests are proxied to the runtime, which must not see the caller's token.
		r.Header.Del("Authorization")
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), userKey{}, user)))
		return nil
	})
}

// userKey finds the caller in the context of a request that has passed the filter.
type userKey struct{}

// maxCachedReviews bounds each cache, since any caller can add entries.
const maxCachedReviews = 1024

// A reviewCache caches the results of TokenReviews or SubjectAccessReviews. It is keyed by the SHA-256 of the request,
// so it holds no token.
type reviewCache[T any] struct {
	results  *cache.LRUExpireCache
	inFlight singleflight.Group
}

func newReviewCache[T any]() *reviewCache[T] {
	return &reviewCache[T]{results: cache.NewLRUExpireCache(maxCachedReviews)}
}

// get returns the cached result, or else calls review, once for all concurrent callers with the same request. review
// also returns the result's TTL. Errors are not cached.
func (c *reviewCache[T]) get(ctx context.Context, request []byte, review func(context.Context) (T, time.Duration, error)) (T, error) {
	key := sha256.Sum256(request)
	if result, ok := c.results.Get(key); ok {
		return result.(T), nil
	}
	result, err, _ := c.inFlight.Do(string(key[:]), func() (any, error) {
		// Other callers may be waiting for this result, so the first caller's cancellation must not end the review.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reviewTimeout)
		defer cancel()
		result, ttl, err := review(ctx)
		if err == nil && ttl > 0 {
			c.results.Add(key, result, ttl)
		}
		return result, err
	})
	return result.(T), err
}
