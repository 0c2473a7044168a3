// Package loop is a CSI driver for tests, whose volumes are files on loop devices. Its instances share
// one folder, as the nodes of a cloud share its disks.
//
// It is strict: a call that breaks the order of the CSI spec fails with FailedPrecondition. Each call
// about a volume is logged, and a test can hold one before or after it takes effect.
package loop

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

// Name is the driver's name.
const Name = "loop.keelson.test"

// A Driver serves the identity, controller and node services.
type Driver struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedControllerServer
	csi.UnimplementedNodeServer

	Store    Store
	Node     string // the ID of the node it runs on
	Socket   string
	Registry string // the node agent's plugins_registry; if empty, the driver does not register

	locks sync.Map // a *sync.Mutex for each volume
}

// Run serves until ctx ends, and then removes its sockets.
func (d *Driver) Run(ctx context.Context) error {
	if err := errors.Join(os.MkdirAll(string(d.Store), 0o755), os.WriteFile(d.Store.file(d.Node, "host"), nil, 0o644)); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	serve := func(server *grpc.Server, socket string) error {
		_ = os.Remove(socket) // left by an instance that was killed
		if err := os.MkdirAll(filepath.Dir(socket), 0o750); err != nil {
			return err
		}
		listener, err := net.Listen("unix", socket)
		if err != nil {
			return err
		}
		context.AfterFunc(ctx, server.Stop)
		group.Go(func() error { return server.Serve(listener) })
		return nil
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(d.intercept))
	csi.RegisterIdentityServer(server, d)
	csi.RegisterControllerServer(server, d)
	csi.RegisterNodeServer(server, d)
	if err := serve(server, d.Socket); err != nil {
		return err
	}
	if d.Registry != "" {
		server := grpc.NewServer()
		registration.RegisterRegistrationServer(server, registrar{endpoint: d.Socket})
		if err := serve(server, filepath.Join(d.Registry, Name+"-reg.sock")); err != nil {
			return err
		}
	}
	return group.Wait()
}

// GetPluginInfo names the driver.
func (*Driver) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: Name, VendorVersion: "1"}, nil
}

// GetPluginCapabilities offers a controller and online expansion.
func (*Driver) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	return &csi.GetPluginCapabilitiesResponse{Capabilities: []*csi.PluginCapability{
		{Type: &csi.PluginCapability_Service_{Service: &csi.PluginCapability_Service{Type: csi.PluginCapability_Service_CONTROLLER_SERVICE}}},
		{Type: &csi.PluginCapability_VolumeExpansion_{VolumeExpansion: &csi.PluginCapability_VolumeExpansion{Type: csi.PluginCapability_VolumeExpansion_ONLINE}}},
	}}, nil
}

// Probe always succeeds.
func (*Driver) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{}, nil
}
