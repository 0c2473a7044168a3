package kube

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"fmt"
	"path/filepath"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"

	"keelson/internal/reload"
)

// LoadConfig returns a client configuration that reloads the kubeconfig, and the files it names, when they change. It
// makes no request.
func LoadConfig(path string) (*rest.Config, error) {
	read := func(files *reload.Files) (*rest.Config, error) { return ReadConfig(files, path) }
	config, err := read(&reload.Files{})
	if err != nil {
		return nil, err
	}
	return Connect(config.Host, read), nil
}

// ReadConfig reads a kubeconfig once. The result embeds the contents of the certificate, key and token files.
func ReadConfig(files *reload.Files, path string) (*rest.Config, error) {
	data, err := files.Read(path)
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	config, err := parseConfig(files, data, path)
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", path, err)
	}
	return config, nil
}

func parseConfig(files *reload.Files, data []byte, path string) (*rest.Config, error) {
	file, err := clientcmd.Load(data)
	if err != nil {
		return nil, err
	}
	// Relative paths in a kubeconfig are relative to its folder.
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	if err := clientcmd.ResolvePaths(clientcmd.GetConfigFileReferences(file), dir); err != nil {
		return nil, err
	}
	current, ok := file.Contexts[file.CurrentContext]
	if !ok {
		return nil, fmt.Errorf("current-context: there is no context named %q", file.CurrentContext)
	}
	cluster, ok := file.Clusters[current.Cluster]
	if !ok {
		return nil, fmt.Errorf("context %q: there is no cluster named %q", file.CurrentContext, current.Cluster)
	}
	user, ok := file.AuthInfos[current.AuthInfo]
	if !ok && current.AuthInfo != "" {
		return nil, fmt.Errorf("context %q: there is no user named %q", file.CurrentContext, current.AuthInfo)
	}
	user = cmp.Or(user, api.NewAuthInfo())

	// Read the files here. If client-go reloaded them itself, it would abort requests in flight.
	var readErr error
	read := func(path string) []byte {
		if path == "" {
			return nil
		}
		data, err := files.Read(path)
		if err == nil && len(bytes.TrimSpace(data)) == 0 {
			err = fmt.Errorf("%s is empty", path)
		}
		readErr = cmp.Or(readErr, err)
		return data
	}
	ca, cert, key, token := read(cluster.CertificateAuthority), read(user.ClientCertificate), read(user.ClientKey), read(user.TokenFile)
	if readErr != nil {
		return nil, readErr
	}
	config, err := clientcmd.NewNonInteractiveClientConfig(*file, "", &clientcmd.ConfigOverrides{}, nil).ClientConfig()
	if err != nil {
		return nil, err
	}
	for field, data := range map[*[]byte][]byte{&config.CAData: ca, &config.CertData: cert, &config.KeyData: key} {
		if data != nil {
			*field = data
		}
	}
	if token != nil {
		config.BearerToken, config.BearerTokenFile = string(bytes.TrimSpace(token)), ""
	}
	if len(config.CertData) > 0 {
		if _, err := tls.X509KeyPair(config.CertData, config.KeyData); err != nil {
			return nil, fmt.Errorf("load the client certificate %s and its key: %w", cmp.Or(config.CertFile, "in client-certificate-data"), err)
		}
	}
	if _, err := rest.TLSConfigFor(config); err != nil {
		return nil, fmt.Errorf("load its certificates: %w", err)
	}
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, err
	}
	config.Host = server.String()
	return config, nil
}
