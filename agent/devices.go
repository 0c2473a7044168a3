package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/devices"
	"keelson/agent/resources/dra"
	"keelson/agent/resources/podresources"
	"keelson/agent/resources/topology"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

type deviceParts struct {
	devices *devices.Devices
}

// wireDevices precedes wirePolicies, which aligns the devices with CPUs and memory.
func (a *Agent) wireDevices() (err error) {
	pool := a.pods.pool
	// Plugins have this folder compiled in, so it does not move with the root folder.
	a.devices, err = devices.New(devices.Options{
		Dir: pluginapi.DevicePluginPath, Nodes: numaNodes(), Pods: pool,
		Containers: a.allContainers, Node: a.node, Overwrite: a.overwriteResources, Metrics: a.metrics,
	})
	if err != nil {
		return err
	}
	a.handlePlugins(registration.DevicePlugin, a.devices)
	sources := podresources.Sources{Pods: pool, Devices: a.devices}

	if a.client != nil {
		claims, err := dra.New(dra.Options{
			Dir: a.cfg.RootDir, NodeName: a.cfg.NodeName, Slices: a.client.ResourceSlices(),
			Claim: func(ctx context.Context, namespace, name string) (*resourcev1.ResourceClaim, error) {
				return a.client.ResourceClaims(namespace).Get(ctx, name, metav1.GetOptions{})
			},
			Containers: a.allContainers, Refresh: pool.Refresh, Metrics: a.metrics,
		})
		if err != nil {
			return err
		}
		a.handlePlugins(registration.DRAPlugin, claims.Drivers)
		a.pods.machine.Claims, sources.Claims = claims, claims
		a.parts = append(a.parts, claims.Run)
	}

	a.parts = append(a.parts, a.devices.Run, func(ctx context.Context) error {
		sources.Pinned = a.resources
		return podresources.New(filepath.Join(a.cfg.RootDir, "pod-resources", "kubelet.sock"), sources, a.metrics).Run(ctx)
	})
	return nil
}

// overwriteResources changes resources of the Node that the agent otherwise leaves to others.
func (a *Agent) overwriteResources(ctx context.Context, amounts v1.ResourceList) error {
	patch, err := json.Marshal(map[string]map[string]v1.ResourceList{"status": {"capacity": amounts, "allocatable": amounts}})
	if err != nil || a.client == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	_, err = a.client.Nodes().Patch(ctx, a.cfg.NodeName, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	writes.Report(ctx, writes.Write{Target: writes.API, Kind: "Node resources"}, err)
	return err
}

// numaNodes returns the machine's NUMA nodes. A kernel built without NUMA lists none, and has one.
func numaNodes() topology.Mask {
	text, _ := os.ReadFile("/sys/devices/system/node/online")
	nodes, _ := cpuset.Parse(strings.TrimSpace(string(text)))
	return cmp.Or(topology.MaskOf(nodes.List()...), topology.MaskOf(0))
}

// allContainers asks the runtime until it answers.
func (a *Agent) allContainers(ctx context.Context) ([]*rt.Container, error) {
	for pause := 50 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		reply, err := a.runtime.ListContainers(ctx, &rt.ListContainersRequest{})
		if err == nil {
			return reply.Containers, nil
		}
		slog.Debug("Cannot ask the runtime which containers have devices", "err", err)
		if !wake.Sleep(ctx, pause, nil) {
			return nil, ctx.Err()
		}
	}
}
