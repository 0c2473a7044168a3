package lab

import (
	"context"
	_ "embed"
	"net/http"
	"net/url"
	"path/filepath"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"keelson/test/harness/lab/images"
	"keelson/test/harness/lab/registry"
)

// Images that every cluster can pull. Any registry host resolves to the lab's own registry.
const (
	Pause   = "registry.k8s.io/pause:3.10.1"
	Busybox = "registry.k8s.io/e2e-test-images/busybox:1.37.0-1"
	Agnhost = "registry.k8s.io/e2e-test-images/agnhost:2.56" // also has bash, curl, dig and nc
	Private = "registry.lab/private/busybox:latest"          // needs registry.User and registry.Password
)

//go:embed files/coredns.yaml
var coreDNSManifest string

func (c *Cluster) connect() (err error) {
	if c.Config, err = c.ConfigFor("admin", "system:masters"); err != nil {
		return err
	}
	c.Client, err = kubernetes.NewForConfig(c.Config)
	return err
}

// ConfigFor returns a client configuration, with no rate limit, for any user. Client-go's exec and
// port-forward transports ignore its dialer: use Kubectl, or Hub.Command, for those.
func (c *Cluster) ConfigFor(user string, groups ...string) (*rest.Config, error) {
	kubeconfig, err := c.Kubeconfig(user, groups...)
	if err != nil {
		return nil, err
	}
	config, err := clientcmd.RESTConfigFromKubeConfig(kubeconfig)
	if err != nil {
		return nil, err
	}
	config.Dial, config.QPS = c.Hub.Dial, -1
	config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	return config, nil
}

// Kubectl runs kubectl as an administrator, and returns its standard output.
func (c *Cluster) Kubectl(ctx context.Context, args ...string) (string, error) {
	return c.Hub.Run(ctx, append([]string{"kubectl"}, args...)...)
}

// Apply gives a manifest to "kubectl apply", with any further arguments.
func (c *Cluster) Apply(ctx context.Context, manifest string, args ...string) error {
	_, err := c.Hub.RunWithInput(ctx, manifest, append([]string{"kubectl", "apply", "-f", "-"}, args...)...)
	return err
}

// DeployDNS deploys CoreDNS at 10.96.0.10, and waits until it is available.
func (c *Cluster) DeployDNS(ctx context.Context) error {
	if err := c.Apply(ctx, coreDNSManifest); err != nil {
		return err
	}
	_, err := c.Kubectl(ctx, "rollout", "status", "--namespace=kube-system", "--timeout="+waitTimeout.String(), "deployment/coredns")
	return err
}

func (c *Cluster) store() registry.Store { return registry.Store(filepath.Join(c.Dir, "images")) }

// PushImage adds an image to this cluster's registry, and returns its digest. It has busybox with
// layers on top. name is "repository:tag"; pods pull it as "<any host>/repository:tag".
// Repositories under "private/" ask for credentials.
func (c *Cluster) PushImage(name string, config registry.Config, layers ...registry.Layer) (string, error) {
	blobs, err := images.Store(c.Cache).Layers("library/busybox:latest")
	if err != nil {
		return "", err
	}
	for _, layer := range layers {
		blob, err := c.store().PutLayer(layer)
		if err != nil {
			return "", err
		}
		blobs = append(blobs, blob)
	}
	config.Env = append([]string{images.SearchPath}, config.Env...)
	return c.store().Put(name, config, blobs)
}
