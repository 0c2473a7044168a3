// Package rig puts the loop driver into a lab cluster. The driver runs as a daemon of the hub and of
// each node, and the calling process plays its attacher, provisioner and resizer.
package rig

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/test/harness/csi/attach"
	"keelson/test/harness/csi/loop"
	"keelson/test/harness/lab"
)

const (
	// Daemon is the name under which a host runs the driver.
	Daemon = "loopcsi"
	// Class is the StorageClass of the rig's claims.
	Class       = "loop"
	waitTimeout = 2 * time.Minute
)

const manifest = `
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: ` + loop.Name + `}
spec: {attachRequired: true, podInfoOnMount: true}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: ` + Class + `}
provisioner: ` + loop.Name + `
allowVolumeExpansion: true
`

// A Rig is the driver in one cluster.
type Rig struct {
	Store loop.Store

	cluster    *lab.Cluster
	program    string
	conn       *grpc.ClientConn
	controller csi.ControllerClient
	stop       context.CancelFunc
}

// Start starts the driver everywhere, and waits until every node's agent has registered it.
func Start(ctx context.Context, c *lab.Cluster) (*Rig, error) {
	r := &Rig{Store: loop.Store(filepath.Join(c.Dir, "volumes")), cluster: c}
	var err error
	if r.program, err = c.Cache.LocalTool(ctx, "loopcsi"); err != nil {
		return nil, err
	}
	socket := filepath.Join(c.Dir, "csi.sock")
	if r.conn, err = attach.Dial(socket); err != nil {
		return nil, err
	}
	r.controller = csi.NewControllerClient(r.conn)
	var running context.Context
	running, r.stop = context.WithCancel(context.WithoutCancel(ctx))
	go attach.Attacher{Client: c.Client, Driver: loop.Name, Controller: r.controller}.Run(running)

	err = errors.Join(c.Apply(ctx, manifest), c.Hub.StartDaemon(ctx, Daemon, r.program, "-store", string(r.Store), "-node", "hub", "-socket", socket))
	for _, node := range c.Nodes {
		err = errors.Join(err, r.StartDriver(ctx, node))
	}
	for _, node := range c.Nodes {
		if err == nil {
			err = r.AwaitRegistered(ctx, node, true)
		}
	}
	if err != nil {
		return nil, errors.Join(err, r.Stop(ctx))
	}
	return r, nil
}

// Stop ends the driver everywhere. Its volumes stay.
func (r *Rig) Stop(ctx context.Context) error {
	r.stop()
	err := errors.Join(r.conn.Close(), r.cluster.Hub.StopDaemon(ctx, Daemon, syscall.SIGTERM))
	for _, node := range r.cluster.Nodes {
		err = errors.Join(err, node.StopDaemon(ctx, Daemon, syscall.SIGTERM))
	}
	return err
}

// StartDriver starts the driver on a node where it was stopped. Its ID for the node is not the node's
// name, so attaching works only if the agent publishes it.
func (r *Rig) StartDriver(ctx context.Context, node *lab.Node) error {
	return node.StartDaemon(ctx, Daemon, r.program, "-store", string(r.Store), "-node", NodeID(node),
		"-socket", "/var/lib/kubelet/plugins/"+loop.Name+"/csi.sock", "-registry", "/var/lib/kubelet/plugins_registry")
}

// NodeID returns the driver's ID for a node.
func NodeID(node *lab.Node) string { return "id-" + node.Name }

// AwaitRegistered waits until the node's CSINode lists the driver, or until it does not.
func (r *Rig) AwaitRegistered(ctx context.Context, node *lab.Node, wanted bool) error {
	return await(ctx, fmt.Sprintf("the driver's presence in CSINode %s to be %t", node.Name, wanted), func(ctx context.Context) bool {
		stored, err := r.cluster.Client.StorageV1().CSINodes().Get(ctx, node.Name, metav1.GetOptions{})
		return err == nil && wanted == slices.ContainsFunc(stored.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == loop.Name })
	})
}

func await(ctx context.Context, what string, met func(context.Context) bool) error {
	err := wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, waitTimeout, true, func(ctx context.Context) (bool, error) { return met(ctx), nil })
	if err != nil {
		return fmt.Errorf("wait for %s: %w", what, err)
	}
	return nil
}
