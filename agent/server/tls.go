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
	"strings"

	"k8s.io/client-go/util/cert"

	"keelson/agent/config"
	"keelson/agent/credentials"
	"keelson/internal/atomicfile"
	"keelson/internal/reload"
)

// servingTLS returns settings that pick up a replaced certificate or client CA at the next handshake.
func servingTLS(cfg *config.Config, clientCAs *reload.Value[*x509.CertPool]) (*tls.Config, error) {
	base := &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	var err error
	if base.MinVersion, err = tlsVersion(cfg.TLSMinVersion); err != nil {
		return nil, err
	}
	if base.CipherSuites, err = cipherSuites(cfg.TLSCipherSuites); err != nil {
		return nil, err
	}
	pair, err := servingPair(cfg)
	if err != nil {
		return nil, err
	}
	base.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return pair.Get() }
	if clientCAs == nil {
		return base, nil
	}
	// The guard verifies the client's certificate at each request, so that a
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

// servingPair follows the certificate that the cluster issued, the configured one, or a self-signed one.
func servingPair(cfg *config.Config) (*reload.Value[*tls.Certificate], error) {
	certFile, keyFile := cfg.TLSCertFile, cfg.TLSPrivateKeyFile
	if (certFile == "") != (keyFile == "") {
		return nil, errors.New("tlsCertFile and tlsPrivateKeyFile must be set together")
	}
	if cfg.ServerTLSBootstrap {
		// Handshakes fail until there is one.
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

// selfSign makes a certificate unless there is one. The key is written first,
// so that a crash leaves no certificate without its key.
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

// followCAs follows the file of the authorities that clients' certificates come from.
func followCAs(file string) (*reload.Value[*x509.CertPool], error) {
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

func tlsVersion(name string) (uint16, error) {
	version, ok := map[string]uint16{
		"":             tls.VersionTLS12,
		"VersionTLS10": tls.VersionTLS10,
		"VersionTLS11": tls.VersionTLS11,
		"VersionTLS12": tls.VersionTLS12,
		"VersionTLS13": tls.VersionTLS13,
	}[name]
	if !ok {
		return 0, fmt.Errorf("tlsMinVersion: %q is not one of VersionTLS10 to VersionTLS13", name)
	}
	return version, nil
}

func cipherSuites(names []string) ([]uint16, error) {
	known := slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites())
	var ids []uint16
	for _, name := range names {
		full := name
		if strings.HasSuffix(name, "_CHACHA20_POLY1305") {
			full += "_SHA256" // Hardening guides use Go's older names for these.
		}
		i := slices.IndexFunc(known, func(suite *tls.CipherSuite) bool { return suite.Name == full })
		if i < 0 {
			return nil, fmt.Errorf("tlsCipherSuites: unknown cipher suite %q", name)
		}
		if known[i].Insecure {
			slog.Warn("tlsCipherSuites names an insecure suite", "suite", name)
		}
		ids = append(ids, known[i].ID)
	}
	return ids, nil
}
