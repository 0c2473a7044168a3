package server

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/client-go/rest"

	"keelson/internal/kube"
)

// echoAPI is an API server that answers each request with its own body.
type echoAPI struct{}

func (echoAPI) RoundTrip(r *http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusCreated, Header: http.Header{"Content-Type": r.Header["Content-Type"]}, Body: r.Body}, nil
}

func TestManyTokenReviewsDelayNoAccessReview(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, err := kube.New(&rest.Config{Host: "http://api.invalid", Transport: echoAPI{}})
		must(t, err)
		filter, err := newAuthFilter(testConfig(t.TempDir()), client)
		must(t, err)
		began := time.Now()
		for range reviewBurst + 1 {
			_, err := filter.tokenReviews.ReviewToken(t.Context(), &authenticationv1.TokenReview{})
			must(t, err)
		}
		if time.Since(began) == 0 {
			t.Error("token reviews have no limit")
		}
		began = time.Now()
		_, err = filter.accessReviews.ReviewAccess(t.Context(), &authorizationv1.SubjectAccessReview{})
		if waited := time.Since(began); err != nil || waited > 0 {
			t.Errorf("the access review waited %v (%v)", waited, err)
		}
	})
}
