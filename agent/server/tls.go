package server

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"k8s.io/client-go/util/cert"
	cliflag "k8s.io/component-base/cli/flag"

	"keelson/agent/config"
	"keelson/agent/credentials"
	"keelson/internal/atomicfile"
	"keelson/internal/reload"
)

// servingTLS returns a configuration that picks up a replaced certificate or client CA at the next handshake.
func servingTLS(cfg *config.Config, clientCAs *reload.Value[*x509.CertPool]) (*tls.Config, error) {
	base := &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	var err error
	if base.MinVersion, err = cliflag.TLSVersion(cfg.TLSMinVersion); err != nil {
		return nil, fmt.Errorf("tlsMinVersion: %q is not one of VersionTLS10 to VersionTLS13", cfg.TLSMinVersion)
	}
	if base.CipherSuites, err = cipherSuites(cfg.TLSCipherSuites); err != nil {
		return nil, err
	}
	if base.CurvePreferences, err = cliflag.TLSCurvePreferences(cfg.TLSCurvePreferences); err != nil {
		return nil, fmt.Errorf("tlsCurvePreferences: %w", err)
	}
	pair, err := servingPair(cfg)
	if err != nil {
		return nil, err
	}
	base.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return pair.Get() }
	if clientCAs == nil {
		return base, nil
	}
	// The handshake only requests the client certificate. The authFilter verifies it at each request, so that a
	// replaced CA applies to open connections too.
	base.ClientAuth = tls.RequestClientCert
	outer := base.Clone()
	outer.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
		current := base.Clone()
		var err error
		current.ClientCAs, err = clientCAs.Get()
		return current, err
	}
	return outer, nil
}

// servingPair returns the certificate that the cluster issued, the configured one, or a self-signed one.
func servingPair(cfg *config.Config) (*reload.Value[*tls.Certificate], error) {
	certFile, keyFile := cfg.TLSCertFile, cfg.TLSPrivateKeyFile
	if (certFile == "") != (keyFile == "") {
		return nil, errors.New("tlsCertFile and tlsPrivateKeyFile must be set together")
	}
	if cfg.ServerTLSBootstrap {
		// Handshakes fail until a certificate has been issued.
		return credentials.ServingPair(cfg), nil
	}
	if certFile == "" {
		certFile, keyFile = filepath.Join(cfg.CertDir, "kubelet.crt"), filepath.Join(cfg.CertDir, "kubelet.key")
		if err := selfSign(cfg.Hostname, certFile, keyFile); err != nil {
			return nil, fmt.Errorf("make a serving certificate in %s: %w", cfg.CertDir, err)
		}
	}
	pair := &reload.Value[*tls.Certificate]{Load: func(files *reload.Files) (*tls.Certificate, error) {
		return credentials.ReadPair(files, certFile, keyFile)
	}}
	if _, err := pair.Get(); err != nil {
		return nil, fmt.Errorf("serving certificate: %w", err)
	}
	return pair, nil
}

// selfSign generates a certificate unless one exists. The key is written first, so that a crash cannot leave a
// certificate without its key.
func selfSign(hostname, certFile, keyFile string) error {
	if _, err := os.Stat(certFile); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	certPEM, keyPEM, err := cert.GenerateSelfSignedCertKey(hostname, nil, nil)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(certFile), 0o755); err != nil {
		return err
	}
	if err := atomicfile.Write(keyFile, keyPEM, 0o600); err != nil {
		return err
	}
	slog.Info("Made a self-signed serving certificate", "path", certFile)
	return atomicfile.Write(certFile, certPEM, 0o644)
}

// loadClientCAs loads the client CA bundle. The result reloads it when the file changes.
func loadClientCAs(file string) (*reload.Value[*x509.CertPool], error) {
	cas := &reload.Value[*x509.CertPool]{Load: func(files *reload.Files) (*x509.CertPool, error) {
		data, err := files.Read(file)
		if err != nil {
			return nil, fmt.Errorf("authentication.x509.clientCAFile: %w", err)
		}
		pool, err := cert.NewPoolFromBytes(data)
		if err != nil {
			return nil, fmt.Errorf("authentication.x509.clientCAFile: %s: %w", file, err)
		}
		return pool, nil
	}}
	_, err := cas.Get()
	return cas, err
}

func cipherSuites(names []string) ([]uint16, error) {
	for _, name := range names {
		if !slices.Contains(cliflag.TLSCipherPossibleValues(), name) {
			return nil, fmt.Errorf("tlsCipherSuites: unknown cipher suite %q", name)
		}
		if slices.Contains(cliflag.InsecureTLSCipherNames(), name) {
			slog.Warn("tlsCipherSuites names an insecure suite", "suite", name)
		}
	}
	return cliflag.TLSCipherSuites(names)
}
