// Package devices tests device plugins and DRA with upstream's sample plugin and
// test driver, which run as daemons on the node.
package devices

import (
	"context"
	"errors"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	resourceName = "example.com/resource"
	driverName   = "test-driver.cdi.k8s.io"
	driverConfig = "/etc/kubernetes/driver.conf"
	// The daemons' names.
	plugin = "sample-device-plugin"
	driver = "dra-test-driver"
)

const deviceClass = `
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: test}
`

var (
	cluster  *lab.Cluster
	commands map[string][]string
)

func keelson() lab.Agent { return lab.Agent{Kind: lab.Keelson, NoProxy: true} }

// stock reports a change of devices only as often as it looks at the node's status.
func stock() lab.Agent {
	return lab.Agent{Kind: lab.Stock, NoProxy: true, Config: "nodeStatusUpdateFrequency: 1s"}
}

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "devices", Nodes: []lab.Agent{keelson()}}, func(c *lab.Cluster) error {
		ctx, node := context.Background(), c.Nodes[0]
		pluginPath, pluginErr := c.Cache.KubernetesTool(ctx, plugin, "k8s.io/kubernetes/test/images/sample-device-plugin")
		driverPath, driverErr := c.Cache.KubernetesTool(ctx, driver, "k8s.io/kubernetes/test/e2e/dra/test-driver")
		kubeconfig, configErr := c.Kubeconfig("dra-driver", "system:masters")
		_, folderErr := node.Run(ctx, "mkdir", "-p", "/var/lib/kubelet/plugins/"+driverName, "/var/lib/kubelet/plugins_registry")
		cluster, commands = c, map[string][]string{
			plugin: {pluginPath},
			driver: {"env", "KUBECONFIG=" + driverConfig, driverPath, "kubelet-plugin", "--node-name", node.Name, "--num-devices", "16"},
		}
		return errors.Join(pluginErr, driverErr, configErr, folderErr,
			node.WriteFile(ctx, driverConfig, string(kubeconfig), 0o600), c.Apply(ctx, deviceClass))
	})
}
