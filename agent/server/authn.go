package server

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
)

const (
	anonymousUser        = "system:anonymous"
	unauthenticatedGroup = "system:unauthenticated"
	authenticatedGroup   = "system:authenticated"
)

// authenticate tries the client certificate, then the bearer token. Invalid credentials are an error: they do not fall
// back to the anonymous user.
func (f *authFilter) authenticate(r *http.Request) (authenticationv1.UserInfo, error) {
	var errs []error
	if f.clientCAs != nil && r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		cas, _ := f.clientCAs.Get() // Get cannot fail, since the first load succeeded.
		user, err := certificateUser(r.TLS.PeerCertificates, cas)
		if err == nil {
			return authenticated(user), nil
		}
		errs = append(errs, err)
	}
	if token := bearerToken(r.Header); token != "" && *f.authn.Webhook.Enabled {
		user, err := f.tokenUser(r.Context(), token)
		if err == nil {
			return authenticated(user), nil
		}
		errs = append(errs, err)
	}
	if len(errs) > 0 {
		return authenticationv1.UserInfo{}, errors.Join(errs...)
	}
	if !*f.authn.Anonymous.Enabled {
		return authenticationv1.UserInfo{}, errors.New("no credentials")
	}
	return authenticationv1.UserInfo{Username: anonymousUser, Groups: []string{unauthenticatedGroup}}, nil
}

func certificateUser(chain []*x509.Certificate, roots *x509.CertPool) (authenticationv1.UserInfo, error) {
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	for _, intermediate := range chain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	subject := chain[0].Subject
	if _, err := chain[0].Verify(options); err != nil {
		return authenticationv1.UserInfo{}, fmt.Errorf("verify the certificate of %q: %w", subject.CommonName, err)
	}
	if subject.CommonName == "" {
		return authenticationv1.UserInfo{}, errors.New("the certificate has no common name")
	}
	return authenticationv1.UserInfo{Username: subject.CommonName, Groups: subject.Organization}, nil
}

func bearerToken(header http.Header) string {
	if words := strings.Fields(header.Get("Authorization")); len(words) == 2 && strings.EqualFold(words[0], "bearer") {
		return words[1]
	}
	return ""
}

func (f *authFilter) tokenUser(ctx context.Context, token string) (authenticationv1.UserInfo, error) {
	if f.tokenReviews == nil {
		return authenticationv1.UserInfo{}, errors.New("there is no API server to review the token")
	}
	status, err := f.tokens.get(ctx, []byte(token), func(ctx context.Context) (authenticationv1.TokenReviewStatus, time.Duration, error) {
		reply, err := f.tokenReviews.ReviewToken(ctx, &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}})
		if err != nil {
			slog.Warn("Cannot review a bearer token", "err", err)
			return authenticationv1.TokenReviewStatus{}, 0, err
		}
		return reply.Status, f.authn.Webhook.CacheTTL.Duration, nil
	})
	if err == nil && !status.Authenticated {
		err = fmt.Errorf("the API server refused the token: %s", status.Error)
	}
	return status.User, err
}

// authenticated adds the group system:authenticated, unless the user is anonymous or already has one of the two groups.
func authenticated(user authenticationv1.UserInfo) authenticationv1.UserInfo {
	if user.Username != anonymousUser && !slices.Contains(user.Groups, authenticatedGroup) && !slices.Contains(user.Groups, unauthenticatedGroup) {
		user.Groups = append(slices.Clone(user.Groups), authenticatedGroup)
	}
	return user
}
