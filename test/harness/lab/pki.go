package lab

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"

	"keelson/test/harness/lab/sandbox"
)

const kubeletClient = "kube-apiserver-kubelet-client"

func (c *Cluster) pki(file string) string { return filepath.Join(c.Dir, "pki", file) }

// AdminKubeconfig returns the path of an administrator's kubeconfig. It works on the hub and on nodes.
func (c *Cluster) AdminKubeconfig() string { return c.pki("admin.conf") }

// CA returns the cluster's certificate authority, in PEM.
func (c *Cluster) CA() ([]byte, error) { return os.ReadFile(c.pki("ca.crt")) }

func clientTemplate(user string, groups ...string) *x509.Certificate {
	return &x509.Certificate{
		Subject:     pkix.Name{CommonName: user, Organization: groups},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
}

func (c *Cluster) writePKI() error {
	if err := os.Mkdir(c.pki(""), 0o700); err != nil {
		return err
	}
	authority := func(name string) *x509.Certificate {
		return &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, KeyUsage: x509.KeyUsageCertSign}
	}
	for _, pair := range []struct {
		name, signer string
		template     *x509.Certificate
	}{
		{"ca", "", authority("kubernetes")},
		{"front-proxy-ca", "", authority("front-proxy-ca")},
		{"sa", "", authority("service-accounts")}, // only its key is used
		{"admin", "ca", clientTemplate("admin", "system:masters")},
		{"kubelet-client", "ca", clientTemplate(kubeletClient)},
		{"front-proxy-client", "front-proxy-ca", clientTemplate("front-proxy-client")},
		{"apiserver", "ca", &x509.Certificate{
			Subject:     pkix.Name{CommonName: "kube-apiserver"},
			ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
			DNSNames:    []string{"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"},
			IPAddresses: []net.IP{net.ParseIP(sandbox.HubIP), net.ParseIP("10.96.0.1")},
		}},
	} {
		cert, key, err := c.issue(pair.signer, pair.template)
		if err != nil {
			return err
		}
		if err := errors.Join(os.WriteFile(c.pki(pair.name+".crt"), cert, 0o600), os.WriteFile(c.pki(pair.name+".key"), key, 0o600)); err != nil {
			return err
		}
	}
	admin, err := c.Kubeconfig("admin", "system:masters")
	if err != nil {
		return err
	}
	return os.WriteFile(c.AdminKubeconfig(), admin, 0o600)
}

// issue makes a key and its certificate, in PEM. With no signer, the certificate signs itself.
func (c *Cluster) issue(signer string, template *x509.Certificate) (cert, key []byte, err error) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(1, 0, 0)
	template.KeyUsage |= x509.KeyUsageDigitalSignature
	template.BasicConstraintsValid = true
	parent := tls.Certificate{Leaf: template, PrivateKey: private}
	if signer != "" {
		if parent, err = tls.LoadX509KeyPair(c.pki(signer+".crt"), c.pki(signer+".key")); err != nil {
			return nil, nil, err
		}
	}
	if cert, err = x509.CreateCertificate(rand.Reader, template, parent.Leaf, private.Public(), parent.PrivateKey); err != nil {
		return nil, nil, err
	}
	key, err = x509.MarshalECPrivateKey(private)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: key}), err
}

// ClientCert returns a certificate, signed by the cluster's authority, for any user.
func (c *Cluster) ClientCert(user string, groups ...string) (tls.Certificate, error) {
	cert, key, err := c.issue("ca", clientTemplate(user, groups...))
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(cert, key)
}

// Kubeconfig returns the text of a kubeconfig for any user.
func (c *Cluster) Kubeconfig(user string, groups ...string) ([]byte, error) {
	cert, key, err := c.issue("ca", clientTemplate(user, groups...))
	if err != nil {
		return nil, err
	}
	ca, err := c.CA()
	if err != nil {
		return nil, err
	}
	return clientcmd.Write(api.Config{
		Clusters:       map[string]*api.Cluster{"lab": {Server: sandbox.APIServer, CertificateAuthorityData: ca}},
		AuthInfos:      map[string]*api.AuthInfo{"lab": {ClientCertificateData: cert, ClientKeyData: key}},
		Contexts:       map[string]*api.Context{"lab": {Cluster: "lab", AuthInfo: "lab"}},
		CurrentContext: "lab",
	})
}
