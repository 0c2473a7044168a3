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
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"keelson/internal/kube"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

type csr = certificatesv1.CertificateSigningRequest

// requests is the API's CertificateSigningRequests.
type requests interface {
	kube.Source[*certificatesv1.CertificateSigningRequestList]
	Create(ctx context.Context, request *csr, options metav1.CreateOptions) (*csr, error)
}

const (
	createTimeout = 30 * time.Second
	// approvalPatience is how long one attempt waits. The next waits for the same request.
	approvalPatience = 15 * time.Minute
	firstRetry       = 250 * time.Millisecond
	// lastRetry is low so that a joining node soon notices an API server that has come up.
	lastRetry = 8 * time.Second
	// lastRefusedRetry is high because each attempt after errRefused or errUnused leaves an object behind.
	lastRefusedRetry = 5 * time.Minute
)

var (
	errRefused = errors.New("no certificate was issued")
	errUnused  = errors.New("a certificate was issued, but cannot be put to use")
)

// An applicant obtains one kind of certificate, and keeps it in a store.
type applicant struct {
	role     string
	signer   string
	usage    certificatesv1.KeyUsage
	store    store
	failures prometheus.Counter

	// pending outlives a failed attempt, so that an outage or a slow approver leaves one request and not many.
	pending *application
	last    issue
	pause   time.Duration
}

type application struct {
	asked   names
	keyPEM  []byte
	request *csr
}

func (a *applicant) prepare(want names) (*application, error) {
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
	return &application{want, keyPEM, &csr{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("csr-%x", digest[:8])},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			Request: request, SignerName: a.signer,
			Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, a.usage},
		},
	}}, nil
}

// obtain makes one attempt to have a certificate issued and stored.
func (a *applicant) obtain(ctx context.Context, api requests, want names) (err error) {
	if a.pending == nil || !a.pending.asked.equal(want) {
		if a.pending, err = a.prepare(want); err != nil {
			return err
		}
	}
	pending, name := a.pending, a.pending.request.Name
	creating, cancel := context.WithTimeout(ctx, createTimeout)
	defer cancel()
	if _, err := api.Create(creating, pending.request.DeepCopy(), metav1.CreateOptions{}); err == nil {
		slog.Info("Asked for a "+a.role+" certificate; waiting for its approval", "csr", name, "signer", a.signer)
	} else if !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("create a CertificateSigningRequest: %w", err)
	}
	certPEM, err := awaitCertificate(ctx, api, name)
	var pair tls.Certificate
	if err == nil {
		pair, err = usable(certPEM, pending.keyPEM)
	}
	if errors.Is(err, errRefused) {
		a.pending = nil
	}
	if err != nil {
		return fmt.Errorf("CertificateSigningRequest %s: %w", name, err)
	}
	// A signer whose clock is ahead must not make this node present a certificate too early.
	wake.Sleep(ctx, min(time.Until(pair.Leaf.NotBefore), lookEvery), nil)
	if err := a.store.save(certPEM, pending.keyPEM); err != nil {
		return err
	}
	a.pending, a.last = nil, issue{pair.Leaf, want, time.Now()}
	slog.Info("Obtained a "+a.role+" certificate", "csr", name, "expires", pair.Leaf.NotAfter)
	return nil
}

func usable(certPEM, keyPEM []byte) (tls.Certificate, error) {
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err == nil && expired(pair.Leaf) {
		err = fmt.Errorf("by this node's clock it expired at %s", pair.Leaf.NotAfter.Format(time.RFC3339))
	}
	if err != nil {
		return pair, fmt.Errorf("%w that can be used: %w", errRefused, err)
	}
	return pair, nil
}

// settle ends an attempt. After a failure it says why, and waits for the next.
func (a *applicant) settle(ctx context.Context, err error) {
	writes.Report(ctx, writes.Write{Target: writes.API, Kind: "certificate request", Object: a.role}, cmp.Or(ctx.Err(), err))
	if err == nil || ctx.Err() != nil {
		a.pause = 0
		return
	}
	a.failures.Inc()
	if errors.Is(err, errRefused) || errors.Is(err, errUnused) {
		a.pause = min(max(2*a.pause, lastRetry), lastRefusedRetry)
	} else {
		a.pause = min(max(2*a.pause, firstRetry), lastRetry)
	}
	wake.Sleep(ctx, a.pause, nil)
}

func awaitCertificate(ctx context.Context, api requests, name string) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, approvalPatience,
		fmt.Errorf("it is not yet approved and signed; to approve it, run: kubectl certificate approve %s", name))
	defer cancel()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	mirror := kube.NewCache(api, kube.CacheOptions[*csr]{
		FieldSelector: fields.OneTermEqualSelector("metadata.name", name).String(),
		OnChange: func(_, request *csr) {
			if err := refusal(request); err != nil || len(request.Status.Certificate) > 0 {
				end(err)
			}
		},
		OnError: func(err error) {
			if apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) {
				end(err)
			}
		},
	})
	if err := mirror.Run(ctx); err != nil {
		return nil, err
	}
	if request, _ := mirror.Get("", name); refusal(request) == nil && len(request.Status.Certificate) > 0 {
		return request.Status.Certificate, nil
	}
	return nil, context.Cause(ctx)
}

// refusal says why a request, which is nil if it is gone, will never be signed.
func refusal(request *csr) error {
	if request == nil {
		return fmt.Errorf("%w: the request was deleted", errRefused)
	}
	for _, c := range request.Status.Conditions {
		if (c.Type == certificatesv1.CertificateDenied || c.Type == certificatesv1.CertificateFailed) && c.Status == v1.ConditionTrue {
			return fmt.Errorf("%w: %s (%s): %s", errRefused, c.Type, c.Reason, c.Message)
		}
	}
	return nil
}
