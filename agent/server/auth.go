package server

import (
	"context"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"keelson/agent/config"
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
	tokenReviewer
	accessReviewer
}

type tokenReviewer interface {
	ReviewToken(context.Context, *authenticationv1.TokenReview) (*authenticationv1.TokenReview, error)
}

type accessReviewer interface {
	ReviewAccess(context.Context, *authorizationv1.SubjectAccessReview) (*authorizationv1.SubjectAccessReview, error)
}

// limitReviews gives each kind of review its own rate limit. It returns nil for a nil client. Anyone who can reach the
// port can cause TokenReviews, and those must not starve the SubjectAccessReviews for callers with a certificate, such
// as the API server.
func limitReviews(client *kube.Client) (reviewer, error) {
	if client == nil {
		return nil, nil
	}
	tokens, err := client.WithLimit(reviewQPS, reviewBurst)
	if err != nil {
		return nil, err
	}
	access, err := client.WithLimit(reviewQPS, reviewBurst)
	if err != nil {
		return nil, err
	}
	return struct {
		tokenReviewer
		accessReviewer
	}{tokens, access}, nil
}

// An authFilter authenticates and authorizes each request to the kubelet API.
type authFilter struct {
	nodeName string
	authn    kubeletv1beta1.KubeletAuthentication
	authz    kubeletv1beta1.KubeletAuthorization
	// reviews is nil without an API server, and clientCAs without a client CA.
	reviews   reviewer
	clientCAs *reload.Value[*x509.CertPool]

	tokens    *reviewCache[authenticationv1.TokenReviewStatus]
	decisions *reviewCache[bool]
}

func newAuthFilter(cfg *config.Config, reviews reviewer) (*authFilter, error) {
	f := &authFilter{
		nodeName: cfg.NodeName, authn: cfg.Authentication, authz: cfg.Authorization, reviews: reviews,
		tokens: newReviewCache[authenticationv1.TokenReviewStatus](), decisions: newReviewCache[bool](),
	}
	switch f.authz.Mode {
	case kubeletv1beta1.KubeletAuthorizationModeAlwaysAllow:
	case kubeletv1beta1.KubeletAuthorizationModeWebhook:
		if reviews == nil {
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
		next.ServeHTTP(w, r)
		return nil
	})
}
