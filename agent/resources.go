package agent

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/api/resource"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	"k8s.io/utils/cpuset"

	"keelson/agent/plugins"
	"keelson/agent/pod"
	"keelson/agent/resources"
	"keelson/agent/resources/cpus"
	"keelson/agent/resources/devices"
	"keelson/agent/resources/dra"
	"keelson/agent/resources/memory"
	"keelson/agent/resources/podresources"
	"keelson/agent/resources/topology"
	"keelson/cri/spec"
	"keelson/internal/selinux"
	"keelson/internal/wake"
	"keelson/volumes/csi"
)

func (b *builder) devicePlugins() (*devices.Devices, error) {
	// Plugins have this folder compiled in, so it does not move with the root folder.
	d, err := devices.New(devices.Options{
		Dir: pluginapi.DevicePluginPath, Nodes: topology.OnlineNodes(), Pods: b.pool,
		Containers: b.allContainers, Node: b.node, PatchNodeResources: b.node.OverwriteResources, Metrics: b.metrics,
		StatusChanged: b.pool.StatusChanged, PluginTimeout: b.cfg.DevicePluginTimeout.Duration, Gates: b.cfg.Gates,
	})
	if err != nil {
		return nil, err
	}
	if selinux.Enabled() {
		if err := selinux.Share(d.Dir); err != nil {
			slog.Warn("Cannot label a folder for unprivileged plugins", "folder", d.Dir, "err", err)
		}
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
		Dir: b.cfg.RootDir, NodeName: b.cfg.NodeName, Slices: b.client.ResourceSlices(), Claim: b.objects.ResourceClaim,
		Containers: b.allContainers, Refresh: b.pool.Refresh, StatusChanged: b.pool.StatusChanged, Gates: b.cfg.Gates, Metrics: b.metrics,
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

func deviceHealth(plugins *devices.Devices, claims *dra.Claims) []pod.DeviceHealth {
	if claims == nil {
		return []pod.DeviceHealth{plugins}
	}
	return []pod.DeviceHealth{plugins, claims}
}

// servePlugins watches the folder where plugins register, and serves them the pod-resources API. claims and drivers are
// nil without an API server.
func (b *builder) servePlugins(d *devices.Devices, claims *dra.Claims, drivers *csi.Volumes, pinned *resources.Resources) {
	handlers := map[string]plugins.Handler{registration.DevicePlugin: d}
	sources := podresources.Sources{Pods: b.pool, Devices: d, Pinned: pinned}
	if b.client != nil {
		handlers[registration.DRAPlugin], handlers[registration.CSIPlugin] = claims.Drivers, drivers
		sources.Claims = claims
	}
	b.run(plugins.New(filepath.Join(b.cfg.RootDir, "plugins_registry"), handlers).Run)
	b.run(podresources.New(filepath.Join(b.cfg.RootDir, "pod-resources", "kubelet.sock"), sources, b.metrics).Run)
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

// resourcePolicies composes the CPU, memory and topology policies and the devices. podLoop runs the result.
func (b *builder) resourcePolicies(settings spec.Node, plugins *devices.Devices) (*resources.Resources, error) {
	cfg := b.cfg
	o := resources.Options{Devices: plugins, PodScope: cfg.TopologyManagerScope == "pod", RootDir: cfg.RootDir, Runtime: b.runtime, Pods: b.pool, Metrics: b.metrics}
	if aligns := cfg.TopologyManagerPolicy != topology.None; aligns || settings.StaticCPUs || settings.StaticMemory {
		machine, err := topology.Read(os.DirFS("/sys"))
		if err != nil {
			return nil, err
		}
		o.Machine = machine
		var badCPUs, badMemory error
		nonAllocatable := b.node.NonAllocatable()
		if settings.StaticCPUs {
			o.CPUs, badCPUs = b.cpuPolicy(machine, nonAllocatable.Cpu())
		}
		if settings.StaticMemory {
			o.Memory, badMemory = memory.New(machine, cfg.ReservedMemory, uint64(nonAllocatable.Memory().Value()))
		}
		if aligns {
			options, _ := topology.ParseOptions(cfg.TopologyManagerPolicyOptions) // validated
			o.Topology, err = topology.NewPolicy(cfg.TopologyManagerPolicy, options, machine)
		}
		if err := errors.Join(badCPUs, badMemory, err); err != nil {
			return nil, err
		}
	}
	return resources.New(o), nil
}

func (b *builder) cpuPolicy(machine *topology.Machine, reserved *resource.Quantity) (*cpus.Policy, error) {
	// config.Load has validated both.
	options, _ := cpus.ParseOptions(b.cfg.CPUManagerPolicyOptions)
	listed, _ := cpuset.Parse(b.cfg.ReservedSystemCPUs)
	// Value rounds up, so a fraction reserves a whole CPU.
	policy, err := cpus.New(machine, cpus.Settings{Options: options, Reserved: listed, ReservedCount: int(reserved.Value())})
	if err != nil {
		return nil, err
	}
	shared := func() int { return policy.Shared().Intersection(policy.Allocatable()).Size() }
	b.metrics.MustRegister(
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_cpu_manager_shared_pool_size_millicores", Help: "The shared CPUs that are not reserved."},
			func() float64 { return float64(1000 * shared()) }),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_cpu_manager_exclusive_cpu_allocation_count", Help: "The CPUs that containers have to themselves."},
			func() float64 { return float64(policy.Allocatable().Size() - shared()) }))
	return policy, nil
}
