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

// Limits on each kind of review asked of the API server.
const (
	reviewQPS     = 100
	reviewBurst   = 200
	reviewTimeout = 10 * time.Second
)

// A reviewer is the API server, as the judge of tokens and of rights.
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

// limitReviews gives each kind of review a rate limit of its own, or returns nil for
// no client. Anyone who can reach the port can cause token reviews, and those must not
// starve the access reviews of callers with a certificate, such as the API server.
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

// A guard decides who makes a request, and whether they may.
type guard struct {
	nodeName string
	authn    kubeletv1beta1.KubeletAuthentication
	authz    kubeletv1beta1.KubeletAuthorization
	// reviews is nil without an API server, and clientCAs without a client CA.
	reviews   reviewer
	clientCAs *reload.Value[*x509.CertPool]

	tokens *answers[authenticationv1.TokenReviewStatus]
	rights *answers[bool]
}

func newGuard(cfg *config.Config, reviews reviewer) (*guard, error) {
	g := &guard{
		nodeName: cfg.NodeName, authn: cfg.Authentication, authz: cfg.Authorization, reviews: reviews,
		tokens: newAnswers[authenticationv1.TokenReviewStatus](), rights: newAnswers[bool](),
	}
	switch g.authz.Mode {
	case kubeletv1beta1.KubeletAuthorizationModeAlwaysAllow:
	case kubeletv1beta1.KubeletAuthorizationModeWebhook:
		if reviews == nil {
			slog.Warn("The kubelet API will refuse every request: authorization.mode is Webhook and there is no API server to ask")
		}
	default:
		return nil, fmt.Errorf("authorization.mode: %q is neither Webhook nor AlwaysAllow", g.authz.Mode)
	}
	if file := g.authn.X509.ClientCAFile; file != "" {
		var err error
		if g.clientCAs, err = followCAs(file); err != nil {
			return nil, err
		}
	}
	return g, nil
}

// protect stands before the router, so that no route can be added without it.
func (g *guard) protect(next http.Handler) http.Handler {
	return route(func(w http.ResponseWriter, r *http.Request) error {
		user, err := g.authenticate(r)
		if err != nil {
			slog.Debug("Refused an unauthenticated request", "from", r.RemoteAddr, "path", r.URL.Path, "err", err)
			return refuse(http.StatusUnauthorized, "Unauthorized")
		}
		if err := g.authorize(r, user); err != nil {
			return err
		}
		// The runtime, to which some requests are passed on, has no business with the caller's token.
		r.Header.Del("Authorization")
		next.ServeHTTP(w, r)
		return nil
	})
}
