package objects

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/kube"
	"keelson/internal/podspec"
	"keelson/internal/writes"
)

const (
	// maxTokenAge is when even a long-lived token is replaced.
	maxTokenAge = 24 * time.Hour
	// tokenJitter spreads the refreshes of pods that started together.
	tokenJitter = 10 * time.Second
	// After a failure, a pod that has a valid token can wait longer than one without.
	refreshRetry = 10 * time.Second
	firstRetry   = 500 * time.Millisecond
	// maxTokenRefreshes limits the concurrent token requests of running pods. After a restart of the agent they
	// all ask at once, and a new pod's request would queue behind them at the rate limiter and the server.
	maxTokenRefreshes = 2
)

type tokenKey struct {
	audiences string
	seconds   int64
}

// String names the token in the offline store.
func (k tokenKey) String() string { return fmt.Sprintf("token/%s/%d", k.audiences, k.seconds) }

// audience returns the suffix that distinguishes a pod's tokens in messages.
func (k tokenKey) audience() string {
	if k.audiences == "[]" {
		return ""
	}
	return " for " + k.audiences
}

// A token is guarded by the store's mutex.
type token struct {
	value     string
	expiresAt time.Time
	// requestAt is the earliest time for the next request.
	requestAt time.Time
	// pending is closed when the request in flight ends. It is nil if there is none.
	pending chan struct{}
	err     error
	// waiters counts the callers that are blocked on pending.
	waiters int
	// fromOffline means that the token was loaded from the offline store, and has not been replaced yet.
	fromOffline bool
}

func (t *token) valid() bool { return t.fromOffline || time.Now().Before(t.expiresAt) }

func (t *token) saveOffline(offline kube.OfflineStore, key tokenKey) {
	kube.SaveOffline(offline, key.String(), &authenticationv1.TokenRequest{
		Status: authenticationv1.TokenRequestStatus{Token: t.value, ExpirationTimestamp: metav1.NewTime(t.expiresAt)},
	})
}

// loadOffline loads the saved token, even if it has expired: most pods mount a token that they
// never use, and none can use it while the API server is unreachable.
func (t *token) loadOffline(offline kube.OfflineStore, key tokenKey) {
	if saved, found := loadOffline[*authenticationv1.TokenRequest](offline, key.String()); found {
		t.value, t.expiresAt, t.fromOffline = saved.Status.Token, saved.Status.ExpirationTimestamp.Time, true
	}
}

// Token returns a token of the pod's service account, bound to the pod, and when
// to ask again. It waits only if it holds no valid token: a refresh runs in the
// background and wakes the pod. An expirationSeconds of 0 means the server's default.
func (s *Store) Token(ctx context.Context, pod *v1.Pod, audiences []string, expirationSeconds int64) (string, time.Time, error) {
	value, refreshAt, _, err := s.ExpiringToken(ctx, pod, audiences, expirationSeconds)
	return value, refreshAt, err
}

// ExpiringToken is Token, and also says when the token expires.
func (s *Store) ExpiringToken(ctx context.Context, pod *v1.Pod, audiences []string, expirationSeconds int64) (value string, refreshAt, expiresAt time.Time, err error) {
	if s.client == nil {
		return "", time.Time{}, time.Time{}, errNoServer
	}
	key := tokenKey{fmt.Sprintf("%q", audiences), expirationSeconds}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tokens[pod.UID] == nil {
		s.tokens[pod.UID] = map[tokenKey]*token{}
	}
	t := s.tokens[pod.UID][key]
	if t == nil {
		t = &token{err: context.Canceled} // the answer if the store has stopped
		t.loadOffline(s.pods[pod.UID].offline, key)
		s.tokens[pod.UID][key] = t
	}
	if t.pending == nil && !time.Now().Before(t.requestAt) {
		limit := s.pods[pod.UID].requests
		if s.spawn(func() {
			defer limit.acquire(s.ctx)()
			s.refresh(context.WithoutCancel(ctx), t, key, pod, tokenRequest(pod, audiences, expirationSeconds))
		}) {
			t.pending = make(chan struct{})
		}
	}
	var gaveUp error
	if pending := t.pending; pending != nil && !t.valid() {
		t.waiters++
		s.mu.Unlock()
		select {
		case <-pending:
		case <-ctx.Done():
		}
		s.mu.Lock()
		t.waiters--
		gaveUp = ctx.Err()
	}
	switch {
	case !t.valid():
		return "", time.Time{}, time.Time{}, fmt.Errorf("failed to fetch token of service account %s/%s: %w", pod.Namespace, pod.Spec.ServiceAccountName, cmp.Or(gaveUp, t.err))
	case t.pending != nil:
		return t.value, time.Now().Add(refreshRetry), t.expiresAt, nil
	default:
		return t.value, t.requestAt, t.expiresAt, nil
	}
}

// refresh requests a token. It uses only the values of ctx, because the request outlives its caller.
func (s *Store) refresh(ctx context.Context, t *token, key tokenKey, pod *v1.Pod, request *authenticationv1.TokenRequest) {
	reply, err := retryOnLag(s.ctx, func(ctx context.Context) (*authenticationv1.TokenRequest, error) {
		if pod.Status.Phase == v1.PodRunning {
			if err := s.tokenRefreshes.Acquire(ctx, 1); err != nil {
				return nil, err
			}
			defer s.tokenRefreshes.Release(1)
		}
		return s.client.CreateToken(ctx, pod.Namespace, pod.Spec.ServiceAccountName, request)
	})
	// Tokens expire by the wall clock, which also runs while a machine is suspended.
	now := time.Now().Round(0)
	s.mu.Lock()
	defer s.mu.Unlock()
	// The failure of a pod that has not started shows in its events, so it is not listed as a failing write.
	if err == nil || pod.Status.Phase == v1.PodRunning {
		s.report(ctx, pod.UID, writes.Write{Kind: "token request", Object: podspec.Name(pod).String() + key.audience()}, err)
	}
	close(t.pending)
	t.pending = nil
	switch {
	case err == nil:
		// A caller that is waiting for the first token gets it directly. Waking the pod too would sync its volumes twice.
		if t.value != "" || t.waiters == 0 {
			s.wake(pod.UID)
		}
		life := lifetime(reply, now)
		t.value, t.expiresAt, t.requestAt = reply.Status.Token, now.Add(life), now.Add(refreshAge(life)-rand.N(tokenJitter))
		t.err = fmt.Errorf("the last token expired at %s", t.expiresAt.UTC().Format(time.RFC3339))
		t.fromOffline = false
		t.saveOffline(s.pods[pod.UID].offline, key)
	case t.valid():
		t.err, t.requestAt = err, now.Add(refreshRetry)
	default:
		t.err, t.requestAt = err, now.Add(firstRetry)
	}
}

// lifetime prefers the granted duration to the expiry time, which is by the API server's clock.
func lifetime(reply *authenticationv1.TokenRequest, now time.Time) time.Duration {
	if seconds := reply.Spec.ExpirationSeconds; seconds != nil {
		return time.Duration(*seconds) * time.Second
	}
	return reply.Status.ExpirationTimestamp.Sub(now)
}

// refreshAge returns the age at which a token is replaced.
func refreshAge(life time.Duration) time.Duration { return min(life/5*4, maxTokenAge) }

func tokenRequest(pod *v1.Pod, audiences []string, seconds int64) *authenticationv1.TokenRequest {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		Audiences:      audiences,
		BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
	}}
	if seconds > 0 {
		request.Spec.ExpirationSeconds = &seconds
	}
	return request
}
