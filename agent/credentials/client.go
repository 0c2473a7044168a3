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

// A Client keeps the node's identity before the API server valid.
type Client struct {
	cfg        *config.Config
	applicant  applicant
	connection *rest.Config
	// known is what was last read. It is nil before the first bootstrap.
	known atomic.Pointer[identity]
	// open reaches the API with some credentials.
	open func(*rest.Config) (requests, error)
}

type identity struct {
	config *rest.Config
	// leaf is nil for a token or an exec plugin.
	leaf *x509.Certificate
	// lapsed says that the rotated certificate has expired, which leaves the kubeconfig's own credentials.
	lapsed bool
}

// NewClient fails if neither kubeconfig can be read. It makes no request.
func NewClient(cfg *config.Config, metrics prometheus.Registerer) (*Client, error) {
	c := &Client{cfg: cfg, open: openRequests, applicant: applicant{
		role: "client", signer: certificatesv1.KubeAPIServerClientKubeletSignerName, usage: certificatesv1.UsageClientAuth,
		store: store{cfg.CertDir, "kubelet-client"},
		failures: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "kubelet_certificate_manager_client_expiration_renew_errors", Help: "Failed attempts to obtain a client certificate.",
		}),
	}}
	first, err := c.read(&reload.Files{})
	switch {
	case err == nil:
		err = c.adopt(first)
	case cfg.BootstrapKubeconfig != "":
		unusable := err
		if first, err = c.readBootstrap(); err != nil {
			return nil, errors.Join(unusable, err)
		}
		slog.Info("Joining the cluster with the bootstrap kubeconfig", "why", unusable)
	}
	if err != nil {
		return nil, err
	}
	c.connection = kube.Connect(first.Host, func(files *reload.Files) (*rest.Config, error) {
		config, err := c.read(files)
		if err != nil && c.known.Load() == nil {
			err = errors.New("the node has no client certificate yet: TLS bootstrap is under way")
		}
		return config, err
	})
	if cfg.RotateCertificates {
		metrics.MustRegister(c.applicant.failures, ttlGauge("client", func() *x509.Certificate {
			if known := c.known.Load(); known != nil {
				return known.leaf
			}
			return nil
		}))
	}
	return c, nil
}

// Connection returns settings whose clients always present the node's current
// credentials. Until there are any, their requests fail at once.
func (c *Client) Connection() *rest.Config { return rest.CopyConfig(c.connection) }

// read returns the kubeconfig, with the rotated certificate in place of its own credentials where there is one.
func (c *Client) read(files *reload.Files) (*rest.Config, error) {
	config, err := kube.ReadConfig(files, c.cfg.Kubeconfig)
	if err != nil {
		return nil, err
	}
	id := &identity{config: config, leaf: leafOf(config.CertData, config.KeyData)}
	if c.cfg.RotateCertificates {
		current := c.applicant.store.current()
		data, _ := files.Read(current) // Without it, the kubeconfig's credentials serve.
		switch rotated := leafOf(data, data); {
		case rotated == nil:
		case expired(rotated):
			id.lapsed = true
		case id.leaf != nil && id.leaf.NotBefore.After(rotated.NotBefore) && writtenAfter(cmp.Or(config.CertFile, c.cfg.Kubeconfig), current):
			// An operator has supplied a newer one.
		default:
			id.config, id.leaf = rest.AnonymousClientConfig(config), rotated
			id.config.CertData, id.config.KeyData = data, data
		}
	}
	c.known.Store(id)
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

// adopt copies an embedded certificate to an empty store. kubeadm init points the
// kubeconfig at the store only if it finds a certificate there.
func (c *Client) adopt(config *rest.Config) error {
	s := c.applicant.store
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
		_, _ = c.read(&reload.Files{}) // What is known stands while the files are broken, and the connection reports them.
		known := c.known.Load()
		if wait := c.untilDue(known); wait > 0 {
			wake.Sleep(ctx, min(wait, lookEvery), nil)
			continue
		}
		c.applicant.settle(ctx, c.renew(ctx, known))
	}
	return nil
}

func (c *Client) untilDue(known *identity) time.Duration {
	switch {
	case known == nil || known.lapsed || expired(known.leaf):
		return 0
	case c.cfg.RotateCertificates:
		return time.Until(renewAt(known.leaf, names{node: c.cfg.NodeName}, c.applicant.last))
	case known.leaf != nil:
		return time.Until(known.leaf.NotAfter) + time.Millisecond
	default:
		return lookEvery
	}
}

// renew asks as the node if it can, and else with the bootstrap credentials.
func (c *Client) renew(ctx context.Context, known *identity) error {
	var why error
	switch {
	case known == nil:
	case expired(known.leaf):
		why = fmt.Errorf("the client certificate expired at %s; replace %s, or supply a bootstrap kubeconfig",
			known.leaf.NotAfter.Format(time.RFC3339), c.cfg.Kubeconfig)
	default:
		if why = c.obtain(ctx, known.config); why == nil {
			// Unless it is read back, the old one stays due.
			_, err := c.read(&reload.Files{})
			return unused(err)
		} else if !apierrors.IsUnauthorized(why) {
			return why
		}
	}
	if c.cfg.BootstrapKubeconfig == "" {
		return why
	}
	bootstrap, err := c.readBootstrap()
	if err != nil {
		return errors.Join(why, err)
	}
	if err := c.obtain(ctx, bootstrap); err != nil {
		return fmt.Errorf("with the credentials in %s: %w", c.cfg.BootstrapKubeconfig, err)
	}
	if err = writeKubeconfig(c.cfg.Kubeconfig, bootstrap, c.applicant.store.current()); err == nil {
		_, err = c.read(&reload.Files{})
	}
	return unused(err)
}

// unused marks a failure that came after a certificate was issued.
func unused(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", errUnused, err)
}

func (c *Client) readBootstrap() (*rest.Config, error) {
	config, err := kube.ReadConfig(&reload.Files{}, c.cfg.BootstrapKubeconfig)
	if err != nil {
		return nil, fmt.Errorf("--bootstrap-kubeconfig: %w", err)
	}
	return config, nil
}

func (c *Client) obtain(ctx context.Context, as *rest.Config) error {
	api, err := c.open(as)
	if err != nil {
		return err
	}
	return c.applicant.obtain(ctx, api, names{node: c.cfg.NodeName})
}

func openRequests(config *rest.Config) (requests, error) {
	client, err := kube.New(kube.Connect(config.Host, func(*reload.Files) (*rest.Config, error) { return config, nil }))
	if err != nil {
		return nil, err
	}
	return client.CertificateSigningRequests(), nil
}
