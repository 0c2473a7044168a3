package agent

import (
	"cmp"
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/node"
	"keelson/agent/plugins"
	"keelson/agent/pod"
	"keelson/agent/resources"
	"keelson/agent/resources/devices"
	"keelson/agent/resources/dra"
	"keelson/agent/resources/podresources"
	"keelson/agent/resources/topology"
	"keelson/internal/wake"
	"keelson/volumes/csi"
)

func (b *builder) devicePlugins(n *node.Node) (*devices.Devices, error) {
	// Plugins have this folder compiled in, so it does not move with the root folder.
	d, err := devices.New(devices.Options{
		Dir: pluginapi.DevicePluginPath, Nodes: numaNodes(), Pods: b.pool,
		Containers: b.allContainers, Node: n, PatchNodeResources: n.OverwriteResources, Metrics: b.metrics,
	})
	if err != nil {
		return nil, err
	}
	b.run(d.Run)
	return d, nil
}

// resourceClaims returns nil on a node without an API server.
func (b *builder) resourceClaims() (*dra.Claims, error) {
	if b.client == nil {
		return nil, nil
	}
	claims, err := dra.New(dra.Options{
		Dir: b.cfg.RootDir, NodeName: b.cfg.NodeName, Slices: b.client.ResourceSlices(),
		Claim: func(ctx context.Context, namespace, name string) (*resourcev1.ResourceClaim, error) {
			return b.client.ResourceClaims(namespace).Get(ctx, name, metav1.GetOptions{})
		},
		Containers: b.allContainers, Refresh: b.pool.Refresh, Metrics: b.metrics,
	})
	if err != nil {
		return nil, err
	}
	b.run(claims.Run)
	return claims, nil
}

// podClaims keeps a nil pointer from becoming an interface that is not nil.
func podClaims(claims *dra.Claims) pod.Claims {
	if claims == nil {
		return nil
	}
	return claims
}

// registerPlugins watches the folder where plugins register. claims and drivers are nil without an API server.
func (b *builder) registerPlugins(d *devices.Devices, claims *dra.Claims, drivers *csi.Volumes) {
	handlers := map[string]plugins.Handler{registration.DevicePlugin: d}
	if b.client != nil {
		handlers[registration.DRAPlugin], handlers[registration.CSIPlugin] = claims.Drivers, drivers
	}
	b.run(plugins.New(filepath.Join(b.cfg.RootDir, "plugins_registry"), handlers).Run)
}

func (b *builder) servePodResources(d *devices.Devices, claims *dra.Claims, pinned *resources.Resources) {
	sources := podresources.Sources{Pods: b.pool, Devices: d, Pinned: pinned}
	if claims != nil {
		sources.Claims = claims
	}
	b.run(podresources.New(filepath.Join(b.cfg.RootDir, "pod-resources", "kubelet.sock"), sources, b.metrics).Run)
}

// numaNodes returns the machine's NUMA nodes. A kernel built without NUMA lists none, and has one.
func numaNodes() topology.Mask {
	text, _ := os.ReadFile("/sys/devices/system/node/online")
	nodes, _ := cpuset.Parse(strings.TrimSpace(string(text)))
	return cmp.Or(topology.MaskOf(nodes.List()...), topology.MaskOf(0))
}

// allContainers asks the runtime until it answers.
func (b *builder) allContainers(ctx context.Context) ([]*rt.Container, error) {
	for backoff := wake.Backoff(50*time.Millisecond, time.Second); ; {
		reply, err := b.runtime.ListContainers(ctx, &rt.ListContainersRequest{})
		if err == nil {
			return reply.Containers, nil
		}
		slog.Debug("Cannot ask the runtime which containers have devices", "err", err)
		if !wake.Sleep(ctx, backoff.Step(), nil) {
			return nil, ctx.Err()
		}
	}
}
