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
	connection             *grpc.ClientConn
	endpoint               string
	hasPreferredAllocation bool
	// listed is true once the plugin has sent a device list. Devices.mu guards it.
	listed bool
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

// Register connects to a plugin, which takes the place of any other for the same resource.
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
		return fmt.Errorf("ask the device plugin for %s at %s for its options: %w", name, endpoint, err)
	}
	p.hasPreferredAllocation = options.GetPreferredAllocationAvailable

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stopped {
		p.close()
		return errors.New("the node agent is stopping")
	}
	r := d.ensureResource(name)
	if r.plugin != nil {
		go r.plugin.close()
	}
	r.plugin, r.preStart = p, options.PreStartRequired
	d.notify()
	slog.Info("A device plugin has registered", "resource", name, "socket", endpoint)
	go d.watch(context.WithoutCancel(ctx), name, p)
	return nil
}

// Deregister drops a plugin, unless another has taken its place.
func (d *Devices) Deregister(name, endpoint string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if r := d.resources[name]; r != nil && r.plugin != nil && r.plugin.endpoint == endpoint {
		go r.plugin.close()
	}
}

func (d *Devices) disconnectAll() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stopped = true
	for _, r := range d.resources {
		if r.plugin != nil {
			go r.plugin.close()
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
	if r.plugin != p || d.stopped {
		return
	}
	slog.Warn("A device plugin has gone; containers keep their devices", "resource", name, "err", err)
	r.plugin = nil
	if r.current() {
		r.staleSince = time.Now()
	}
	d.notify()
}

func (d *Devices) updateDevices(name string, p *plugin, devices inventory) {
	d.mu.Lock()
	defer d.mu.Unlock()
	r := d.resources[name]
	// Some plugins repeat their list every few seconds.
	if r.plugin != p || p.listed && maps.Equal(r.devices, devices) {
		return
	}
	r.devices, r.staleSince, p.listed = devices, time.Time{}, true
	for key, a := range d.allocated {
		if key.resource == name && len(devices.unhealthy(a.ids())) == 0 {
			a.confirmed = true
		}
	}
	d.notify()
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
