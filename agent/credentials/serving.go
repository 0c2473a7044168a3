package credentials

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"

	"keelson/agent/config"
	"keelson/internal/reload"
	"keelson/internal/wake"
)

// A Node gives access to the Node as stored in the API server, whose addresses CSR approvers check a request against.
type Node interface {
	Await(ctx context.Context, test func(stored *v1.Node) bool) error
}

// Serving obtains and rotates a serving certificate for the Node's addresses (serverTLSBootstrap).
type Serving struct {
	cfg         *config.Config
	api         csrClient
	node        Node
	requester   requester
	rotationAge prometheus.Histogram
}

// NewServing registers the metrics. It makes no request.
func NewServing(cfg *config.Config, api csrClient, node Node, metrics prometheus.Registerer) *Serving {
	const hour, day = 3600, 24 * 3600
	s := &Serving{
		cfg: cfg, api: api, node: node,
		requester: requester{
			role: "serving", signer: certificatesv1.KubeletServingSignerName, usage: certificatesv1.UsageServerAuth, store: servingStore(cfg),
			failures: prometheus.NewCounter(prometheus.CounterOpts{
				Name: "kubelet_server_expiration_renew_errors", Help: "Failed attempts to obtain a serving certificate.",
			}),
		},
		rotationAge: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "kubelet_certificate_manager_server_rotation_seconds", Help: "The age of each serving certificate when it was replaced.",
			Buckets: []float64{60, hour, 4 * hour, day, 7 * day, 30 * day, 90 * day, 180 * day, 360 * day, 1440 * day},
		}),
	}
	metrics.MustRegister(s.requester.failures, s.rotationAge, ttlGauge("server", s.current))
	return s
}

func servingStore(cfg *config.Config) store { return store{cfg.CertDir, "kubelet-server"} }

// ServingPair returns the certificate that Serving obtains, reloaded after each rotation.
func ServingPair(cfg *config.Config) *reload.Value[*tls.Certificate] {
	return &reload.Value[*tls.Certificate]{Load: func(files *reload.Files) (*tls.Certificate, error) { return readServing(files, cfg) }}
}

// readServing returns the issued certificate or, until there is one, the configured one.
func readServing(files *reload.Files, cfg *config.Config) (*tls.Certificate, error) {
	issued := servingStore(cfg).current()
	pair, err := ReadPair(files, issued, issued)
	switch {
	case !errors.Is(err, fs.ErrNotExist):
		return pair, err
	case cfg.TLSCertFile != "":
		return ReadPair(files, cfg.TLSCertFile, cfg.TLSPrivateKeyFile)
	default:
		return nil, fmt.Errorf("no serving certificate has been issued yet: %w", err)
	}
}

func (s *Serving) current() *x509.Certificate {
	pair, err := readServing(&reload.Files{}, s.cfg)
	if err != nil {
		return nil
	}
	return pair.Leaf
}

// Run obtains a certificate whenever one is due or the Node gains an address, until ctx ends.
func (s *Serving) Run(ctx context.Context) error {
	for want := s.awaitNewNames(ctx, certNames{}); ctx.Err() == nil; {
		rotateCtx, cancel := context.WithCancel(ctx)
		var rotation sync.WaitGroup
		current := want
		rotation.Go(func() { s.rotate(rotateCtx, current) })
		want = s.awaitNewNames(ctx, want)
		cancel()
		rotation.Wait()
	}
	return nil
}

// awaitNewNames waits until the Node's addresses require other names than old, or ctx ends.
func (s *Serving) awaitNewNames(ctx context.Context, old certNames) (want certNames) {
	// It fails only when ctx ends.
	_ = s.node.Await(ctx, func(node *v1.Node) bool {
		want = certNames{s.cfg.NodeName, hostsOf(node.Status.Addresses)}
		return len(want.hosts) > 0 && !want.equal(old)
	})
	return want
}

// rotate keeps a valid certificate for the given names until ctx ends.
func (s *Serving) rotate(ctx context.Context, want certNames) {
	for ctx.Err() == nil {
		old := s.current()
		if delay := time.Until(renewAt(old, want, s.requester.last)); delay > 0 {
			wake.Sleep(ctx, min(delay, maxSleep), nil)
			continue
		}
		err := s.requester.obtain(ctx, s.api, want)
		if err == nil && old != nil {
			s.rotationAge.Observe(time.Since(old.NotBefore).Seconds())
		}
		s.requester.finishAttempt(ctx, err)
	}
}

// hostsOf returns a Node's DNS names and IP addresses, sorted. It returns nil until there is an IP address, which a
// cloud provider may add late.
func hostsOf(addresses []v1.NodeAddress) []string {
	var hosts []string
	var hasIP bool
	for _, address := range addresses {
		if ip := net.ParseIP(address.Address); ip != nil {
			hosts, hasIP = append(hosts, ip.String()), true
		} else if address.Address != "" && address.Type != v1.NodeInternalIP && address.Type != v1.NodeExternalIP {
			hosts = append(hosts, address.Address)
		}
	}
	if !hasIP {
		return nil
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}
