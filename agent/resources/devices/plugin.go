package devices

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"keelson/agent/resources/socket"
	"keelson/agent/resources/topology"
	"keelson/internal/podspec"
)

const (
	connectTimeout = 10 * time.Second
	// callTimeout is long because some plugins reset or flash a device when asked for it.
	callTimeout     = 5 * time.Minute
	preStartTimeout = api.KubeletPreStartContainerRPCTimeoutInSecs * time.Second
)

// A plugin is the connection to one instance of a device plugin.
type plugin struct {
	api.DevicePluginClient
	connection                       *grpc.ClientConn
	endpoint                         string
	hasPreferredAllocation, preStart bool
	// devices is the latest list, and nil before the first. Devices.mu guards it.
	devices inventory
}

// close also ends ListAndWatch. Its only error is for a connection that is already closed.
func (p *plugin) close() { _ = p.connection.Close() }

// serve removes the plugins' sockets, which makes them register again, and then serves kubelet.sock.
func (d *Devices) serve(ctx context.Context) error {
	entries, err := os.ReadDir(d.Dir)
	if err != nil {
		return fmt.Errorf("look for device plugins: %w", err)
	}
	for _, entry := range entries {
		if entry.Type()&fs.ModeSocket == 0 {
			continue
		}
		if err := os.Remove(filepath.Join(d.Dir, entry.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("tell a device plugin to register again: %w", err)
		}
	}
	server := grpc.NewServer()
	api.RegisterRegistrationServer(server, registrar{devices: d})
	return socket.Serve(ctx, server, filepath.Join(d.Dir, "kubelet.sock"))
}

type registrar struct {
	api.UnimplementedRegistrationServer
	devices *Devices
}

func (r registrar) Register(ctx context.Context, request *api.RegisterRequest) (*api.Empty, error) {
	err := r.devices.Register(ctx, request.ResourceName, filepath.Join(r.devices.Dir, request.Endpoint), []string{request.Version})
	if err != nil {
		slog.Warn("A device plugin cannot register", "err", err)
	}
	return &api.Empty{}, err
}

// Register connects to a plugin, which is called in place of any other for the same resource for as long as it stays.
func (d *Devices) Register(ctx context.Context, name, endpoint string, versions []string) error {
	if !podspec.IsExtended(v1.ResourceName(name)) {
		return fmt.Errorf("the ResourceName %q is invalid: want a name such as example.com/gpu", name)
	}
	d.registrations.WithLabelValues(name).Inc()
	if !slices.Contains(versions, api.Version) {
		return fmt.Errorf("the device plugin for %s speaks %q, and only %s is supported", name, versions, api.Version)
	}
	connection, err := socket.Dial(endpoint)
	if err != nil {
		return err
	}
	p := &plugin{DevicePluginClient: api.NewDevicePluginClient(connection), connection: connection, endpoint: endpoint}
	call, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	options, err := p.GetDevicePluginOptions(call, &api.Empty{}, grpc.WaitForReady(true))
	if err != nil {
		p.close()
		return fmt.Errorf("failed to get device plugin options for %s at %s: %w", name, endpoint, err)
	}
	p.hasPreferredAllocation, p.preStart = options.GetPreferredAllocationAvailable, options.PreStartRequired

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stopped {
		p.close()
		return errors.New("the node agent is stopping")
	}
	r := d.ensureResource(name)
	r.disconnect(endpoint)
	r.plugins = append(r.plugins, p)
	d.useNewest(name)
	slog.Info("A device plugin has registered", "resource", name, "socket", endpoint)
	go d.watch(context.WithoutCancel(ctx), name, p)
	return nil
}

// Deregister drops one instance of a plugin, and leaves the others.
func (d *Devices) Deregister(name, endpoint string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if r := d.resources[name]; r != nil {
		r.disconnect(endpoint)
	}
}

// disconnect closes the connection to a socket, whose watch then removes the plugin. The caller holds the lock.
func (r *resource) disconnect(endpoint string) {
	for _, p := range r.plugins {
		if p.endpoint == endpoint {
			go p.close()
		}
	}
}

func (d *Devices) disconnectAll() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stopped = true
	for _, r := range d.resources {
		for _, p := range r.plugins {
			go p.close()
		}
	}
}

// watch runs ListAndWatch until either side closes the connection.
func (d *Devices) watch(ctx context.Context, name string, p *plugin) {
	defer p.close()
	stream, err := p.ListAndWatch(ctx, &api.Empty{})
	for err == nil {
		var list *api.ListAndWatchResponse
		if list, err = stream.Recv(); err == nil {
			d.updateDevices(name, p, inventoryOf(list.Devices))
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	r := d.resources[name]
	r.plugins = slices.DeleteFunc(r.plugins, func(other *plugin) bool { return other == p })
	if r.plugin == p && !d.stopped {
		slog.Warn("A device plugin has gone; containers keep their devices", "resource", name, "instancesLeft", len(r.plugins), "err", err)
		d.useNewest(name)
	}
}

func (d *Devices) updateDevices(name string, p *plugin, devices inventory) {
	d.mu.Lock()
	defer d.mu.Unlock()
	// Some plugins repeat their list every few seconds.
	if p.devices != nil && maps.Equal(p.devices, devices) {
		return
	}
	if p.devices = devices; d.resources[name].plugin == p {
		d.useNewest(name)
	}
}

// useNewest gives a resource the options and the devices of its newest plugin. The caller holds the lock.
func (d *Devices) useNewest(name string) {
	defer d.notify()
	r := d.resources[name]
	if len(r.plugins) == 0 {
		if r.plugin = nil; r.current() {
			r.staleSince = time.Now()
		}
		return
	}
	r.plugin = r.plugins[len(r.plugins)-1]
	if r.preStart = r.plugin.preStart; !r.ready() {
		return
	}
	r.devices, r.staleSince, r.listed = r.plugin.devices, time.Time{}, true
	for key, a := range d.allocated {
		if key.resource == name && len(r.devices.unhealthy(a.ids())) == 0 {
			a.confirmed = true
		}
	}
}

func inventoryOf(list []*api.Device) inventory {
	devices := make(inventory, len(list))
	for _, listed := range list {
		var nodes topology.Mask
		for _, node := range listed.GetTopology().GetNodes() {
			nodes |= topology.MaskOf(int(node.GetID()))
		}
		devices[listed.GetID()] = device{healthy: listed.GetHealth() == api.Healthy, nodes: nodes}
	}
	return devices
}
