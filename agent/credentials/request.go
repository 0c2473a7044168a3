package credentials

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"keelson/internal/kube"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

type csr = certificatesv1.CertificateSigningRequest

// csrClient is the part of the CertificateSigningRequest API that this package uses.
type csrClient interface {
	kube.Source[*certificatesv1.CertificateSigningRequestList]
	Create(ctx context.Context, request *csr, options metav1.CreateOptions) (*csr, error)
}

const (
	createTimeout = 30 * time.Second
	// approvalTimeout is how long one attempt waits for approval. The next attempt waits for the same CSR.
	approvalTimeout   = 15 * time.Minute
	initialRetryDelay = 250 * time.Millisecond
	// maxRetryDelay is low so that a joining node soon notices that the API server is up.
	maxRetryDelay = 8 * time.Second
	// maxNewCSRDelay is high because each attempt after errNotIssued or errNotUsed creates another CSR object.
	maxNewCSRDelay = 5 * time.Minute
)

var (
	errNotIssued = errors.New("no certificate was issued")
	errNotUsed   = errors.New("a certificate was issued, but cannot be put to use")
)

// A requester obtains one kind of certificate through CSRs, and saves it in a store.
type requester struct {
	role     string
	signer   string
	usage    certificatesv1.KeyUsage
	store    store
	failures prometheus.Counter

	// pending is kept after a failed attempt, so that an outage or a slow approver causes one CSR and not many.
	pending *pendingCSR
	last    issuedCert
	// backoff.Duration is the next retry delay, or zero after a success.
	backoff wait.Backoff
}

// A pendingCSR is a request that has not been answered yet, with its private key.
type pendingCSR struct {
	requested certNames
	keyPEM    []byte
	request   *csr
}

func (r *requester) newCSR(want certNames) (*pendingCSR, error) {
	keyPEM, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return nil, err
	}
	key, err := keyutil.ParsePrivateKeyPEM(keyPEM)
	if err != nil {
		return nil, err
	}
	request, err := cert.MakeCSRFromTemplate(key, want.template())
	if err != nil {
		return nil, err
	}
	digest := sha256.Sum256(request)
	return &pendingCSR{want, keyPEM, &csr{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("csr-%x", digest[:8])},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			Request: request, SignerName: r.signer,
			Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, r.usage},
		},
	}}, nil
}

// obtain makes one attempt to get a certificate issued and saved.
func (r *requester) obtain(ctx context.Context, api csrClient, want certNames) (err error) {
	if r.pending == nil || !r.pending.requested.equal(want) {
		if r.pending, err = r.newCSR(want); err != nil {
			return err
		}
	}
	pending, name := r.pending, r.pending.request.Name
	createCtx, cancel := context.WithTimeout(ctx, createTimeout)
	defer cancel()
	if _, err := api.Create(createCtx, pending.request.DeepCopy(), metav1.CreateOptions{}); err == nil {
		slog.Info("Asked for a "+r.role+" certificate; waiting for its approval", "csr", name, "signer", r.signer)
	} else if !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("create a CertificateSigningRequest: %w", err)
	}
	certPEM, err := awaitCertificate(ctx, api, name)
	var pair tls.Certificate
	if err == nil {
		pair, err = parseIssued(certPEM, pending.keyPEM)
	}
	if errors.Is(err, errNotIssued) {
		r.pending = nil
	}
	if err != nil {
		return fmt.Errorf("CertificateSigningRequest %s: %w", name, err)
	}
	// If the signer's clock is ahead, wait for NotBefore, so that the certificate is not used before it is valid.
	wake.Sleep(ctx, min(time.Until(pair.Leaf.NotBefore), maxSleep), nil)
	if err := r.store.save(certPEM, pending.keyPEM); err != nil {
		return err
	}
	r.pending, r.last = nil, issuedCert{pair.Leaf, want, time.Now()}
	slog.Info("Obtained a "+r.role+" certificate", "csr", name, "expires", pair.Leaf.NotAfter)
	return nil
}

func parseIssued(certPEM, keyPEM []byte) (tls.Certificate, error) {
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err == nil && expired(pair.Leaf) {
		err = fmt.Errorf("by this node's clock it expired at %s", pair.Leaf.NotAfter.Format(time.RFC3339))
	}
	if err != nil {
		return pair, fmt.Errorf("%w that can be used: %w", errNotIssued, err)
	}
	return pair, nil
}

// finishAttempt reports the result of an attempt, and backs off if it failed.
func (r *requester) finishAttempt(ctx context.Context, err error) {
	writes.Report(ctx, writes.Write{Target: writes.API, Kind: "certificate request", Object: r.role}, cmp.Or(ctx.Err(), err))
	if err == nil || ctx.Err() != nil {
		r.backoff = wait.Backoff{}
		return
	}
	r.failures.Inc()
	least, most := initialRetryDelay, maxRetryDelay
	if errors.Is(err, errNotIssued) || errors.Is(err, errNotUsed) {
		least, most = maxRetryDelay, maxNewCSRDelay
	}
	// Both kinds of failure share one back-off, which is clamped to the range for the latest.
	r.backoff = wake.Backoff(min(max(r.backoff.Duration, least), most), maxNewCSRDelay)
	wake.Sleep(ctx, r.backoff.Step(), nil)
}

// awaitCertificate watches a CSR until it is signed, denied or deleted, or approvalTimeout passes.
func awaitCertificate(ctx context.Context, api csrClient, name string) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, approvalTimeout,
		fmt.Errorf("it is not yet approved and signed; to approve it, run: kubectl certificate approve %s", name))
	defer cancel()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	cache := kube.NewCache(api, kube.CacheOptions[*csr]{
		FieldSelector: fields.OneTermEqualSelector("metadata.name", name).String(),
		OnChange: func(_, request *csr) {
			if err := csrFailure(request); err != nil || len(request.Status.Certificate) > 0 {
				end(err)
			}
		},
		OnError: func(err error) {
			if apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) {
				end(err)
			}
		},
	})
	if err := cache.Run(ctx); err != nil {
		return nil, err
	}
	if request, _ := cache.Get("", name); csrFailure(request) == nil && len(request.Status.Certificate) > 0 {
		return request.Status.Certificate, nil
	}
	return nil, context.Cause(ctx)
}

// csrFailure returns an error if a CSR will never be signed. request is nil if it was deleted.
func csrFailure(request *csr) error {
	if request == nil {
		return fmt.Errorf("%w: the request was deleted", errNotIssued)
	}
	for _, c := range request.Status.Conditions {
		if (c.Type == certificatesv1.CertificateDenied || c.Type == certificatesv1.CertificateFailed) && c.Status == v1.ConditionTrue {
			return fmt.Errorf("%w: %s (%s): %s", errNotIssued, c.Type, c.Reason, c.Message)
		}
	}
	return nil
}
