package podcert

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"sync"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
	"keelson/internal/podspec"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

const (
	createTimeout = 30 * time.Second
	// lagLimit is how long the API server's caches may lack a new pod. Failures in that time are not listed.
	lagLimit = 5 * time.Second
	// minAge is the least time between certificates, should a signer's clock make each one due at once.
	minAge = time.Minute
)

var errDeleted = errors.New("it was deleted before the signer answered")

type podRequest = certificatesv1.PodCertificateRequest

// A refusal is a signer's answer that is not a certificate.
type refusal struct {
	// condition is Denied or Failed.
	request, condition, reason, message string
}

func (r *refusal) isFinal() bool {
	return r.condition == certificatesv1.PodCertificateRequestConditionTypeDenied
}

func (r *refusal) Error() string {
	verb := "failed"
	if r.isFinal() {
		verb = "was denied"
	}
	return fmt.Sprintf("PodCertificateRequest %s %s, reason=%q, message=%q", r.request, verb, r.reason, r.message)
}

// request makes one PodCertificateRequest for a key, and waits for its outcome.
func (s *Store) request(ctx context.Context, c *source, key crypto.Signer) (*credential, error) {
	name, err := s.create(ctx, c, key)
	if err != nil {
		return nil, err
	}
	id := c.pod.Namespace + "/" + name
	s.update(c, func(p *progress) { p.request, p.err = id, nil })
	request, answer, err := s.awaitAnswer(ctx, c, name)
	if err != nil {
		return nil, fmt.Errorf("PodCertificateRequest %s: %w", id, err)
	}
	if answer.Type != certificatesv1.PodCertificateRequestConditionTypeIssued {
		return nil, &refusal{id, answer.Type, answer.Reason, answer.Message}
	}
	keyPEM, err := encodeKey(key)
	if err != nil {
		return nil, err
	}
	issued, err := parseCredential([]byte(keyPEM + request.Status.CertificateChain))
	if err != nil {
		return nil, fmt.Errorf("the certificateChain of PodCertificateRequest %s: %w", id, err)
	}
	due := issued.halfLife()
	if at := request.Status.BeginRefreshAt; at != nil {
		due = at.Time
	}
	issued.refreshAt = refreshTime(due, issued.notAfter, time.Now().Add(minAge))
	return issued, nil
}

// create creates a request and returns its name. It tries until ctx ends. The first retries are quick,
// because the API server refuses a request for a pod that its caches lack.
func (s *Store) create(ctx context.Context, c *source, key crypto.Signer) (string, error) {
	stub, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return "", err
	}
	write := writes.Write{
		Target: writes.API, Kind: "pod certificate request", Pod: c.pod.UID,
		Object: fmt.Sprintf("%s, volume %s, signer %s", podspec.Name(c.pod), c.volume, c.spec.SignerName),
	}
	defer writes.Report(ctx, write, nil)
	began, backoff := time.Now(), wake.Backoff(10*time.Millisecond, 10*time.Second)
	for {
		name, err := s.tryCreate(ctx, c, key, stub)
		if err == nil {
			return name, nil
		}
		s.update(c, func(p *progress) { p.err = fmt.Errorf("create a PodCertificateRequest: %w", err) })
		if time.Since(began) >= lagLimit {
			writes.Report(ctx, write, err)
		}
		if !wake.Sleep(ctx, backoff.Step(), nil) {
			return "", ctx.Err()
		}
	}
}

func (s *Store) tryCreate(ctx context.Context, c *source, key crypto.Signer, stub []byte) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, createTimeout)
	defer cancel()
	pod := c.pod
	account, err := s.options.ServiceAccount(ctx, pod.Namespace, pod.Spec.ServiceAccountName)
	if err != nil {
		return "", err
	}
	return s.options.API.CreatePodCertificateRequest(ctx, &podRequest{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, GenerateName: "req-",
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID}},
		},
		Spec: certificatesv1.PodCertificateRequestSpec{
			SignerName: c.spec.SignerName, MaxExpirationSeconds: c.spec.MaxExpirationSeconds, UnverifiedUserAnnotations: c.spec.UserAnnotations,
			PodName: pod.Name, PodUID: pod.UID, ServiceAccountName: account.Name, ServiceAccountUID: account.UID,
			NodeName: types.NodeName(pod.Spec.NodeName), NodeUID: s.options.Node().UID, StubPKCS10Request: stub,
		},
	}, func() (kube.KeyProof, error) { return prove(key, pod.UID) })
}

// awaitAnswer watches one request until its signer answers it, or it is deleted. The controller manager deletes
// one that nobody answers. The watch begins after the creation, so a request that it lacks is certainly gone.
func (s *Store) awaitAnswer(ctx context.Context, c *source, name string) (*podRequest, metav1.Condition, error) {
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	changed := wake.New()
	cache := kube.NewCache(s.options.API.PodCertificateRequests(c.pod.Namespace), kube.CacheOptions[*podRequest]{
		// The node authorizer allows only a list that names the node.
		FieldSelector: fields.SelectorFromSet(fields.Set{"spec.nodeName": c.pod.Spec.NodeName, "metadata.name": name}).String(),
		OnChange:      func(_, _ *podRequest) { changed.Send() },
		OnError:       func(err error) { s.update(c, func(p *progress) { p.err = err }) },
	})
	watching.Go(func() { _ = cache.Run(ctx) }) // it retries until it is stopped
	for ok := wake.Await(ctx, cache.Synced()); ok; ok = wake.Await(ctx, changed) {
		s.update(c, func(p *progress) { p.err = nil })
		request, exists := cache.Get(c.pod.Namespace, name)
		if !exists {
			return nil, metav1.Condition{}, errDeleted
		}
		for _, condition := range request.Status.Conditions {
			switch condition.Type {
			case certificatesv1.PodCertificateRequestConditionTypeIssued, certificatesv1.PodCertificateRequestConditionTypeDenied,
				certificatesv1.PodCertificateRequestConditionTypeFailed:
				return request, condition, nil
			}
		}
	}
	return nil, metav1.Condition{}, ctx.Err()
}
