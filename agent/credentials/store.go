// Package credentials owns the node's certificates: TLS bootstrap, and the rotation of the client and serving
// certificates. It is the counterpart of the kubelet's certificate managers.
//
// It saves them in the same files as stock. The API server connection and the kubelet API pick up a new certificate by
// reloading those files.
package credentials

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"

	"keelson/internal/atomicfile"
	"keelson/internal/reload"
)

// A store is a series of dated PEM files, each with a certificate and its key, and a symlink to the newest.
type store struct{ dir, name string }

func (s store) path(qualifier string) string {
	return filepath.Join(s.dir, s.name+"-"+qualifier+".pem")
}

func (s store) current() string { return s.path("current") }

func (s store) save(certPEM, keyPEM []byte) error {
	if err := os.MkdirAll(s.dir, 0o755); err != nil {
		return err
	}
	dated, err := filepath.Abs(s.path(time.Now().Format("2006-01-02-15-04-05")))
	if err != nil {
		return err
	}
	if !bytes.HasSuffix(certPEM, []byte("\n")) {
		certPEM = append(slices.Clip(certPEM), '\n')
	}
	if err := atomicfile.Write(dated, slices.Concat(certPEM, keyPEM), 0o600); err != nil {
		return err
	}
	link := s.path("updated")
	if err := os.Remove(link); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.Symlink(dated, link); err != nil {
		return err
	}
	if err := os.Rename(link, s.current()); err != nil {
		return err
	}
	s.removeExpired(dated)
	return nil
}

// removeExpired deletes old files. It keeps certificates that are still valid, since a kubeconfig may name one. A file
// that cannot be removed is tried again at the next rotation.
func (s store) removeExpired(current string) {
	paths, _ := filepath.Glob(filepath.Join(filepath.Dir(current), s.name+"-[0-9]*.pem"))
	for _, path := range paths {
		if pair, err := ReadPair(&reload.Files{}, path, path); err == nil && path != current && expired(pair.Leaf) {
			_ = os.Remove(path)
		}
	}
}

// ReadPair loads a certificate and its key, which may be in one file.
func ReadPair(files *reload.Files, certFile, keyFile string) (*tls.Certificate, error) {
	certPEM, err := files.Read(certFile)
	if err != nil {
		return nil, err
	}
	keyPEM := certPEM
	if keyFile != certFile {
		if keyPEM, err = files.Read(keyFile); err != nil {
			return nil, err
		}
	}
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return nil, fmt.Errorf("load %s with the key %s: %w", certFile, keyFile, err)
	}
	return &pair, nil
}

// writeKubeconfig writes a kubeconfig with the bootstrap kubeconfig's cluster and the node's own certificate. The
// entries have the same names as stock's.
func writeKubeconfig(path string, bootstrap *rest.Config, pairFile string) error {
	pairFile, err := filepath.Abs(pairFile)
	if err != nil {
		return err
	}
	cluster := &api.Cluster{
		Server: bootstrap.Host, TLSServerName: bootstrap.ServerName,
		InsecureSkipTLSVerify: bootstrap.Insecure, CertificateAuthority: bootstrap.CAFile,
	}
	if bootstrap.CAFile == "" {
		cluster.CertificateAuthorityData = bootstrap.CAData
	}
	if bootstrap.Proxy != nil {
		// A kubeconfig's proxy is the same for every request.
		proxy, err := bootstrap.Proxy(&http.Request{})
		if err != nil {
			return err
		}
		cluster.ProxyURL = proxy.String()
	}
	data, err := clientcmd.Write(api.Config{
		Clusters:       map[string]*api.Cluster{"default-cluster": cluster},
		AuthInfos:      map[string]*api.AuthInfo{"default-auth": {ClientCertificate: pairFile, ClientKey: pairFile}},
		Contexts:       map[string]*api.Context{"default-context": {Cluster: "default-cluster", AuthInfo: "default-auth", Namespace: "default"}},
		CurrentContext: "default-context",
	})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return atomicfile.Write(path, data, 0o600)
}
