package programs

import "context"

// InstallNodeSuite makes sure of upstream's node suite. It holds an API server, which must report its release.
func (c Cache) InstallNodeSuite(ctx context.Context) error {
	return c.buildKubernetes(ctx, "e2e_node.test", "test", "-c", "-vet=off", c.versionFlags(), "k8s.io/kubernetes/test/e2e_node")
}

// FakeSystemd returns the path of the stand-in for systemd, and makes sure of the bus that it runs.
func (c Cache) FakeSystemd(ctx context.Context) (string, error) {
	if err := c.apt(ctx, "dbus-daemon"); err != nil {
		return "", err
	}
	return c.LocalTool(ctx, "fakesystemd")
}
