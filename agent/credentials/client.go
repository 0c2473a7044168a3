package credentials

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"keelson/agent/config"
	"keelson/internal/kube"
	"keelson/internal/reload"
	"keelson/internal/wake"
)

// A Client obtains and rotates the node's client certificate for the API server.
type Client struct {
	cfg        *config.Config
	requester  requester
	connection *rest.Config
	// current holds the credentials that were last read. It is nil until there are any.
	current atomic.Pointer[identity]
	// newCSRClient connects to the API server with the given credentials. Tests replace it.
	newCSRClient func(*rest.Config) (csrClient, error)
}

type identity struct {
	config *rest.Config
	// leaf is nil for a token or an exec plugin.
	leaf *x509.Certificate
	// rotatedExpired is true if the rotated certificate has expired, so that config has the kubeconfig's own
	// credentials.
	rotatedExpired bool
}

// NewClient fails if neither --kubeconfig nor --bootstrap-kubeconfig can be read. It makes no request.
func NewClient(cfg *config.Config, metrics prometheus.Registerer) (*Client, error) {
	c := &Client{cfg: cfg, newCSRClient: newCSRClient, requester: requester{
		role: "client", signer: certificatesv1.KubeAPIServerClientKubeletSignerName, usage: certificatesv1.UsageClientAuth,
		store: store{cfg.CertDir, "kubelet-client"},
		failures: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "kubelet_certificate_manager_client_expiration_renew_errors", Help: "Failed attempts to obtain a client certificate.",
		}),
	}}
	first, err := c.read(&reload.Files{})
	switch {
	case err == nil:
		err = c.storeEmbedded(first)
	case cfg.BootstrapKubeconfig != "":
		readErr := err
		if first, err = c.readBootstrap(); err != nil {
			return nil, errors.Join(readErr, err)
		}
		slog.Info("Joining the cluster with the bootstrap kubeconfig", "why", readErr)
	}
	if err != nil {
		return nil, err
	}
	c.connection = kube.Connect(first.Host, func(files *reload.Files) (*rest.Config, error) {
		config, err := c.read(files)
		if err != nil && c.current.Load() == nil {
			err = errors.New("the node has no client certificate yet: TLS bootstrap is under way")
		}
		return config, err
	})
	if cfg.RotateCertificates {
		metrics.MustRegister(c.requester.failures, ttlGauge("client", func() *x509.Certificate {
			if id := c.current.Load(); id != nil {
				return id.leaf
			}
			return nil
		}))
	}
	return c, nil
}

// Connection returns a configuration whose clients always use the node's current credentials. Until there are any,
// their requests fail at once.
func (c *Client) Connection() *rest.Config { return rest.CopyConfig(c.connection) }

// read loads the kubeconfig. A valid rotated certificate replaces the kubeconfig's own credentials.
func (c *Client) read(files *reload.Files) (*rest.Config, error) {
	config, err := kube.ReadConfig(files, c.cfg.Kubeconfig)
	if err != nil {
		return nil, err
	}
	id := &identity{config: config, leaf: leafOf(config.CertData, config.KeyData)}
	if c.cfg.RotateCertificates {
		current := c.requester.store.current()
		data, _ := files.Read(current) // If it cannot be read, the kubeconfig's credentials are used.
		switch rotated := leafOf(data, data); {
		case rotated == nil:
		case expired(rotated):
			id.rotatedExpired = true
		case id.leaf != nil && id.leaf.NotBefore.After(rotated.NotBefore) && writtenAfter(cmp.Or(config.CertFile, c.cfg.Kubeconfig), current):
			// An operator has put a newer certificate in the kubeconfig.
		default:
			id.config, id.leaf = rest.AnonymousClientConfig(config), rotated
			id.config.CertData, id.config.KeyData = data, data
		}
	}
	c.current.Store(id)
	return id.config, nil
}

func writtenAfter(path, other string) bool {
	a, errA := os.Stat(path)
	b, errB := os.Stat(other)
	return errA == nil && errB == nil && a.ModTime().After(b.ModTime())
}

func leafOf(certPEM, keyPEM []byte) *x509.Certificate {
	pair, _ := tls.X509KeyPair(certPEM, keyPEM) // The leaf is nil if they do not load.
	return pair.Leaf
}

// storeEmbedded copies a certificate that is embedded in the kubeconfig to the store, if that is empty. kubeadm init
// points the kubeconfig at the store only if it finds a certificate there.
func (c *Client) storeEmbedded(config *rest.Config) error {
	s := c.requester.store
	if !c.cfg.RotateCertificates || config.CertFile != "" || len(config.CertData) == 0 {
		return nil
	}
	if _, err := ReadPair(&reload.Files{}, s.current(), s.current()); err == nil {
		return nil
	}
	if err := s.save(config.CertData, config.KeyData); err != nil {
		return fmt.Errorf("keep the kubeconfig's certificate in --cert-dir: %w", err)
	}
	return nil
}

// Run obtains a certificate whenever one is due, until ctx ends.
func (c *Client) Run(ctx context.Context) error {
	for ctx.Err() == nil {
		_, _ = c.read(&reload.Files{}) // On error the last credentials stay in use, and the connection logs it.
		id := c.current.Load()
		if delay := c.untilDue(id); delay > 0 {
			wake.Sleep(ctx, min(delay, maxSleep), nil)
			continue
		}
		c.requester.finishAttempt(ctx, c.renew(ctx, id))
	}
	return nil
}

func (c *Client) untilDue(id *identity) time.Duration {
	switch {
	case id == nil || id.rotatedExpired || expired(id.leaf):
		return 0
	case c.cfg.RotateCertificates:
		return time.Until(renewAt(id.leaf, certNames{node: c.cfg.NodeName}, c.requester.last))
	case id.leaf != nil:
		return time.Until(id.leaf.NotAfter) + time.Millisecond
	default:
		return maxSleep
	}
}

// renew requests a certificate with the node's current credentials. It falls back to the bootstrap kubeconfig if there
// are none, or they have expired or are rejected.
func (c *Client) renew(ctx context.Context, id *identity) error {
	var cause error
	switch {
	case id == nil:
	case expired(id.leaf):
		cause = fmt.Errorf("the client certificate expired at %s; replace %s, or supply a bootstrap kubeconfig",
			id.leaf.NotAfter.Format(time.RFC3339), c.cfg.Kubeconfig)
	default:
		if cause = c.obtain(ctx, id.config); cause == nil {
			// Read the new certificate back, or the old one would still be due for renewal.
			_, err := c.read(&reload.Files{})
			return notUsed(err)
		} else if !apierrors.IsUnauthorized(cause) {
			return cause
		}
	}
	if c.cfg.BootstrapKubeconfig == "" {
		return cause
	}
	bootstrap, err := c.readBootstrap()
	if err != nil {
		return errors.Join(cause, err)
	}
	if err := c.obtain(ctx, bootstrap); err != nil {
		return fmt.Errorf("with the credentials in %s: %w", c.cfg.BootstrapKubeconfig, err)
	}
	if err = writeKubeconfig(c.cfg.Kubeconfig, bootstrap, c.requester.store.current()); err == nil {
		_, err = c.read(&reload.Files{})
	}
	return notUsed(err)
}

// notUsed wraps an error that occurred after a certificate was issued.
func notUsed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", errNotUsed, err)
}

func (c *Client) readBootstrap() (*rest.Config, error) {
	config, err := kube.ReadConfig(&reload.Files{}, c.cfg.BootstrapKubeconfig)
	if err != nil {
		return nil, fmt.Errorf("--bootstrap-kubeconfig: %w", err)
	}
	return config, nil
}

func (c *Client) obtain(ctx context.Context, as *rest.Config) error {
	api, err := c.newCSRClient(as)
	if err != nil {
		return err
	}
	return c.requester.obtain(ctx, api, certNames{node: c.cfg.NodeName})
}

func newCSRClient(config *rest.Config) (csrClient, error) {
	client, err := kube.New(kube.Connect(config.Host, func(*reload.Files) (*rest.Config, error) { return config, nil }))
	if err != nil {
		return nil, err
	}
	return client.CertificateSigningRequests(), nil
}
