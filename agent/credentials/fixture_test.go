package credentials

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/keyutil"

	"keelson/agent/config"
	"keelson/internal/atomicfile"
)

const life = 100 * time.Minute

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A cluster keeps requests, and decides on each as it arrives.
type cluster struct {
	key *ecdsa.PrivateKey

	mu                  sync.Mutex
	down, deny, pending bool
	caller              string
	// callers has who made each request.
	callers []string
	items   []csr
}

func newCluster(t *testing.T) *cluster {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	return &cluster{key: key}
}

func (c *cluster) set(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
}

func (c *cluster) wantCallers(t *testing.T, want ...string) {
	t.Helper()
	c.set(func() {
		if !slices.Equal(c.callers, want) {
			t.Errorf("requests were made by %q, want %q", c.callers, want)
		}
	})
}

func (c *cluster) open(config *rest.Config) (csrClient, error) {
	c.set(func() {
		if c.caller = config.BearerToken; len(config.CertData) > 0 {
			c.caller = leafOf(config.CertData, config.KeyData).Subject.CommonName
		}
	})
	return c, nil
}

func (c *cluster) sign(request *x509.CertificateRequest, from time.Time) ([]byte, error) {
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: request.Subject, DNSNames: request.DNSNames, IPAddresses: request.IPAddresses, NotBefore: from, NotAfter: from.Add(life),
	}, &x509.Certificate{}, request.PublicKey, c.key)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), err
}

// embedded returns a kubeconfig's user with a certificate for a node.
func (c *cluster) embedded(t *testing.T, node string, from time.Time) string {
	request := certNames{node: node}.template()
	request.PublicKey = c.key.Public()
	cert, err := c.sign(request, from)
	must(t, err)
	key, err := keyutil.MarshalPrivateKeyToPEM(c.key)
	must(t, err)
	return fmt.Sprintf("client-certificate-data: %s, client-key-data: %s", base64.StdEncoding.EncodeToString(cert), base64.StdEncoding.EncodeToString(key))
}

func (c *cluster) Create(_ context.Context, request *csr, _ metav1.CreateOptions) (*csr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.down {
		return nil, errors.New("connection refused")
	}
	if slices.ContainsFunc(c.items, func(r csr) bool { return r.Name == request.Name }) {
		return nil, apierrors.NewAlreadyExists(certificatesv1.Resource("certificatesigningrequests"), request.Name)
	}
	block, _ := pem.Decode(request.Spec.Request)
	parsed, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return nil, err
	}
	if c.deny {
		request.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: certificatesv1.CertificateDenied, Status: v1.ConditionTrue}}
	} else if !c.pending {
		request.Status.Certificate, err = c.sign(parsed, time.Now().Add(-5*time.Minute))
	}
	c.callers, c.items = append(c.callers, c.caller), append(c.items, *request)
	return request, err
}

func (c *cluster) List(_ context.Context, options metav1.ListOptions) (*certificatesv1.CertificateSigningRequestList, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	other := func(r csr) bool { return "metadata.name="+r.Name != options.FieldSelector }
	return &certificatesv1.CertificateSigningRequestList{Items: slices.DeleteFunc(slices.Clone(c.items), other)}, nil
}

func (*cluster) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return watch.NewFake(), nil
}

func testConfig(t *testing.T) *config.Config {
	dir := t.TempDir()
	cfg := &config.Config{
		NodeName: "n1", CertDir: filepath.Join(dir, "pki"),
		Kubeconfig: filepath.Join(dir, "kubelet.conf"), BootstrapKubeconfig: filepath.Join(dir, "bootstrap.conf"),
	}
	cfg.RotateCertificates = true
	return cfg
}

func saveKubeconfig(t *testing.T, path, user string) {
	t.Helper()
	must(t, atomicfile.Write(path, []byte(`{apiVersion: v1, kind: Config, current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}],
  clusters: [{name: c, cluster: {server: "https://127.0.0.1:1", tls-server-name: api}}], users: [{name: u, user: {`+user+`}}]}`), 0o600))
}

func stored(t *testing.T, cfg *config.Config, name string) *x509.Certificate {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(cfg.CertDir, name+"-current.pem"))
	must(t, err)
	return leafOf(data, data)
}
