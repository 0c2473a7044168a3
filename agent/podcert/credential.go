package podcert

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
)

// A credential is a key and its certificate chain, in the plain PEM that stock writes too.
type credential struct {
	key, chain                     string
	notBefore, notAfter, refreshAt time.Time
}

func (c *credential) halfLife() time.Time { return c.notBefore.Add(c.notAfter.Sub(c.notBefore) / 2) }

// parseCredential reads a key and a chain from PEM, and checks that they belong together. It does not set refreshAt.
func parseCredential(text []byte) (*credential, error) {
	pair, err := tls.X509KeyPair(text, text)
	if err != nil {
		return nil, err
	}
	c := &credential{notBefore: pair.Leaf.NotBefore, notAfter: pair.Leaf.NotAfter}
	for _, der := range pair.Certificate {
		c.chain += string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	}
	c.key, err = encodeKey(pair.PrivateKey)
	return c, err
}

func encodeKey(key crypto.PrivateKey) (string, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	return string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})), err
}

func generateKey(keyType string) (crypto.Signer, error) {
	switch keyType {
	case "RSA3072":
		return rsa.GenerateKey(rand.Reader, 3072)
	case "RSA4096":
		return rsa.GenerateKey(rand.Reader, 4096)
	case "ECDSAP256":
		return ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case "ECDSAP384":
		return ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	case "ECDSAP521":
		return ecdsa.GenerateKey(elliptic.P521(), rand.Reader)
	case "ED25519":
		_, key, err := ed25519.GenerateKey(rand.Reader)
		return key, err
	default:
		return nil, fmt.Errorf("this node's agent, Keelson, does not know the keyType %q", keyType)
	}
}

// prove signs a pod's UID, as the API specifies for proofOfPossession.
func prove(key crypto.Signer, uid types.UID) (proof kube.KeyProof, err error) {
	if proof.PKIXPublicKey, err = x509.MarshalPKIXPublicKey(key.Public()); err != nil {
		return proof, err
	}
	digest := sha256.Sum256([]byte(uid))
	message, options := digest[:], crypto.SignerOpts(crypto.SHA256)
	switch key.(type) {
	case *rsa.PrivateKey:
		options = &rsa.PSSOptions{Hash: crypto.SHA256}
	case ed25519.PrivateKey:
		message, options = []byte(uid), crypto.Hash(0)
	}
	proof.ProofOfPossession, err = key.Sign(rand.Reader, message, options)
	return proof, err
}
