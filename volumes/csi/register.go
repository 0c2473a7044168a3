package csi

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/version"

	"keelson/internal/steps"
)

// Register adds a driver, and writes it to the Node and the CSINode. It supersedes any other
// registration of the name, which is used again if this one is removed first.
func (v *Volumes) Register(ctx context.Context, name, endpoint string, versions []string) error {
	if err := checkDriverName(name); err != nil {
		return err
	}
	if _, err := version.HighestSupportedVersion(versions); err != nil {
		return fmt.Errorf("none of the versions %q is CSI 1.x: %w", versions, err)
	}
	d := &driver{name: name, endpoint: endpoint, calls: v.calls, capabilities: sets.New[spec.NodeServiceCapability_RPC_Type]()}
	client := spec.NewNodeClient(call{driver: d})
	var err error
	if d.info, err = client.NodeGetInfo(ctx, &spec.NodeGetInfoRequest{}); err != nil {
		return err
	} else if d.info.GetNodeId() == "" {
		return fmt.Errorf("NodeGetInfo of driver %s gave no node ID", name)
	}
	d.limit.Store(&limit{d.info.GetMaxVolumesPerNode(), time.Now()})
	reply, err := client.NodeGetCapabilities(ctx, &spec.NodeGetCapabilitiesRequest{})
	if err != nil {
		return err
	}
	for _, capability := range reply.GetCapabilities() {
		d.capabilities.Insert(capability.GetRpc().GetType())
	}
	var labels map[string]string
	if err := v.options.Node.Await(ctx, func(stored *v1.Node) bool { labels = maps.Clone(stored.Labels); return true }); err != nil {
		return fmt.Errorf("wait for the node to be registered: %w", err)
	}
	for key, value := range d.info.GetAccessibleTopology().GetSegments() {
		if label, ok := labels[key]; ok && label != value {
			return fmt.Errorf("detected topology value collision: driver %s reports %s=%s, but the node has the label %s=%s", name, key, value, key, label)
		}
	}

	v.mu.Lock()
	v.drivers[name] = append(v.drivers[name], d)
	close(v.registered)
	v.registered = make(chan struct{})
	v.mu.Unlock()
	if err := v.syncNodeInfo(ctx); err != nil {
		v.Deregister(name, endpoint)
		return err
	}
	v.unstageNeeded.Send()
	return nil
}

// Deregister undoes one Register. Volumes stay as they are.
func (v *Volumes) Deregister(name, endpoint string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if i := slices.IndexFunc(v.drivers[name], func(d *driver) bool { return d.endpoint == endpoint }); i >= 0 {
		v.drivers[name] = slices.Delete(v.drivers[name], i, i+1)
		v.nodeInfoStale.Send()
	}
}

// lookup returns a driver, or nil and a channel that is closed at the next registration.
func (v *Volumes) lookup(name string) (*driver, <-chan struct{}) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if all := v.drivers[name]; len(all) > 0 {
		return all[len(all)-1], nil
	}
	return nil, v.registered
}

// newestDrivers returns the registration in use for each name, which is nil if the driver has deregistered, and a
// channel that is closed at the next registration.
func (v *Volumes) newestDrivers() (map[string]*driver, <-chan struct{}) {
	v.mu.Lock()
	defer v.mu.Unlock()
	drivers := map[string]*driver{}
	for name, all := range v.drivers {
		if drivers[name] = nil; len(all) > 0 {
			drivers[name] = all[len(all)-1]
		}
	}
	return drivers, v.registered
}

// awaitDriver waits up to timeout until a driver has registered.
func (v *Volumes) awaitDriver(ctx context.Context, name string, timeout time.Duration) (*driver, error) {
	for limit := time.After(timeout); ; {
		d, registered := v.lookup(name)
		if d != nil {
			return d, nil
		}
		steps.Report(ctx, "waiting for CSI driver %s to register on this node", name)
		select {
		case <-registered:
		case <-limit:
			return nil, fmt.Errorf("driver name %s not found in the list of registered CSI drivers", name)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
