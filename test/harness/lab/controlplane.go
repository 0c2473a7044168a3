package lab

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"syscall"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab/images"
	"keelson/test/harness/lab/sandbox"
)

func (c *Cluster) startHub(ctx context.Context) error {
	if err := c.Hub.create(syscall.CLONE_NEWNET, c.labinit(), "hub", c.Dir, string(c.store()), string(images.Store(c.Cache))); err != nil {
		return err
	}
	commands := []string{"link set lo up", "link add br0 up type bridge", "addr add " + c.Hub.IP + "/24 dev br0"}
	for _, node := range c.Nodes {
		commands = append(commands, "route add "+node.PodCIDR+" via "+node.IP)
	}
	if len(c.Nodes) > 0 {
		commands = append(commands, "route add "+sandbox.ServiceCIDR+" via "+c.Nodes[0].IP)
	}
	return c.Hub.ip(ctx, commands...)
}

// startControlPlane closes serving when the API server is ready, and returns when pods can be created.
func (c *Cluster) startControlPlane(ctx context.Context, serving chan<- struct{}) error {
	hub := c.Hub
	if err := hub.StartDaemon(ctx, "etcd", "etcd", "--data-dir", filepath.Join(c.Dir, "etcd"), "--unsafe-no-fsync",
		"--log-level=warn", "--heartbeat-interval=20", "--election-timeout=100"); err != nil {
		return err
	}
	if err := hub.await(ctx, "etcd", []string{"etcd"}, func(ctx context.Context) error {
		conn, err := hub.Dial(ctx, "tcp", "127.0.0.1:2379")
		if err != nil {
			return err
		}
		return conn.Close()
	}); err != nil {
		return err
	}
	if err := c.StartAPIServer(ctx); err != nil {
		return err
	}
	if c.bridge {
		if _, err := c.Kubectl(ctx, "create", "--validate=false", "-f", filepath.Join(c.checkout, "deploy/bridge-rbac.yaml"), "--save-config"); err != nil {
			return err
		}
	}
	close(serving)
	if err := c.startControllers(ctx); err != nil {
		return err
	}
	if _, err := c.Client.RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: "kubelet-client"},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "system:kubelet-api-admin"},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: kubeletClient}},
	}, metav1.CreateOptions{}); err != nil {
		return fmt.Errorf("let the API server call nodes: %w", err)
	}
	return hub.await(ctx, "the controllers", []string{"kube-controller-manager", "kube-scheduler"}, func(ctx context.Context) error {
		if _, err := c.Client.CoreV1().ConfigMaps("default").Get(ctx, "kube-root-ca.crt", metav1.GetOptions{}); err != nil {
			return err
		}
		_, err := c.Client.CoreV1().ServiceAccounts("default").Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}

func (c *Cluster) startControllers(ctx context.Context) error {
	common := []string{"--kubeconfig", c.AdminKubeconfig(), "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400"}
	if c.gates != "" {
		common = append(common, "--feature-gates="+c.gates)
	}
	if err := c.Hub.StartDaemon(ctx, "kube-scheduler", append([]string{c.controlPlane.Find("kube-scheduler")}, common...)...); err != nil {
		return err
	}
	return c.Hub.StartDaemon(ctx, "kube-controller-manager", append([]string{
		c.controlPlane.Find("kube-controller-manager"), "--controllers=*,bootstrapsigner", "--concurrent-namespace-syncs=30",
		"--root-ca-file", c.pki("ca.crt"), "--service-account-private-key-file", c.pki("sa.key"),
		"--cluster-signing-cert-file", c.pki("ca.crt"), "--cluster-signing-key-file", c.pki("ca.key"),
		"--flex-volume-plugin-dir", filepath.Join(c.Dir, "flexvolume"),
	}, common...)...)
}

// UpgradeControlPlane restarts the API server, the controller manager and the scheduler as another release, which it
// installs if need be. The nodes, the images and kubectl stay as they are.
func (c *Cluster) UpgradeControlPlane(ctx context.Context, version string) error {
	next := c.Cache
	next.Version = version
	daemons := []string{"kube-scheduler", "kube-controller-manager", "kube-apiserver"}
	if err := next.InstallKubernetes(ctx, daemons...); err != nil {
		return err
	}
	for _, daemon := range daemons {
		if err := c.Hub.StopDaemon(ctx, daemon, syscall.SIGKILL); err != nil {
			return err
		}
	}
	c.controlPlane = next
	if err := c.StartAPIServer(ctx); err != nil {
		return err
	}
	return c.startControllers(ctx)
}

// StartAPIServer starts the API server, after StopAPIServer, and waits until it is ready.
func (c *Cluster) StartAPIServer(ctx context.Context) error {
	if err := c.Hub.StartDaemon(ctx, "kube-apiserver", c.controlPlane.Find("kube-apiserver"),
		"--etcd-servers=http://127.0.0.1:2379", "--advertise-address", c.Hub.IP,
		"--service-cluster-ip-range", sandbox.ServiceCIDR, "--allow-privileged", "--authorization-mode=Node,RBAC",
		"--enable-admission-plugins=NodeRestriction", "--enable-bootstrap-token-auth", "--client-ca-file", c.pki("ca.crt"),
		"--tls-cert-file", c.pki("apiserver.crt"), "--tls-private-key-file", c.pki("apiserver.key"),
		"--kubelet-client-certificate", c.pki("kubelet-client.crt"), "--kubelet-client-key", c.pki("kubelet-client.key"),
		"--kubelet-preferred-address-types=InternalIP", strings.TrimSuffix("--feature-gates=ImageVolume=true,"+c.gates, ","),
		"--service-account-issuer=https://kubernetes.default.svc.cluster.local",
		"--service-account-key-file", c.pki("sa.key"), "--service-account-signing-key-file", c.pki("sa.key"),
		"--enable-aggregator-routing", "--requestheader-client-ca-file", c.pki("front-proxy-ca.crt"),
		"--requestheader-allowed-names=front-proxy-client", "--requestheader-username-headers=X-Remote-User",
		"--requestheader-group-headers=X-Remote-Group", "--requestheader-extra-headers-prefix=X-Remote-Extra-",
		"--proxy-client-cert-file", c.pki("front-proxy-client.crt"), "--proxy-client-key-file", c.pki("front-proxy-client.key"),
		"--audit-policy-file", c.auditPolicy(), "--audit-log-path", c.auditLog(),
	); err != nil {
		return err
	}
	return c.Hub.await(ctx, "the API server", []string{"etcd", "kube-apiserver"}, func(ctx context.Context) error {
		return c.Client.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
	})
}

// StopAPIServer kills the API server, for an outage.
func (c *Cluster) StopAPIServer(ctx context.Context) error {
	return c.Hub.StopDaemon(ctx, "kube-apiserver", syscall.SIGKILL)
}
