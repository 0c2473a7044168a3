package credentials

import (
	"net/http"
	"os"
	"path/filepath"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"

	"keelson/internal/atomicfile"
)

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
