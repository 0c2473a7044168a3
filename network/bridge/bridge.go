// Package bridge owns the built-in pod network: a CNI configuration made from the
// node's pod CIDRs, masquerade of what leaves the cluster, and a route to each
// other node's pods. Stopping leaves all of it in place.
package bridge

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/kube"
	"keelson/internal/wake"
	"keelson/network/cni"
)

const (
	// repairPeriod is how long damage by others may last. The kernel announces no
	// IPv4 route that goes with its link, so events would not do.
	repairPeriod = 10 * time.Second
	retryPeriod  = time.Second
)

var errNoCIDR = errors.New("the Node has no pod CIDR yet: the controller manager gives one with --allocate-node-cidrs (kubeadm init --pod-network-cidr)")

// Node is what is known of this machine.
type Node interface {
	PodCIDRs() []string
	IPs() []string
}

// A Network keeps the pod network in place.
type Network struct {
	name    string
	node    Node
	runtime cni.Runtime
	// nodes is nil without an API server.
	nodes   *kube.Mirror[*v1.Node]
	changed wake.Signal
	// obstacle is why there is no configuration.
	obstacle atomic.Pointer[error]

	layout cni.Layout
	uplink uplink
	table  table
	// reported holds the last failure that was logged for each part.
	reported map[string]string
}

// New prepares the network of the named node. client is nil without an API server.
func New(name string, node Node, runtime cni.Runtime, client *kube.Client) *Network {
	n := &Network{name: name, node: node, runtime: runtime, changed: wake.New(), reported: map[string]string{}}
	if client != nil {
		n.nodes = mirrorNodes(client.Nodes(), n.changed)
	}
	return n
}

// NodeChanged says that the node's pod CIDRs or addresses may be new.
func (n *Network) NodeChanged() { n.changed.Send() }

// Obstacle says why the CNI configuration cannot be written, or is nil.
func (n *Network) Obstacle() error {
	if err := n.obstacle.Load(); err != nil {
		return *err
	}
	return nil
}

// Run works until ctx ends. Failures are logged and retried.
func (n *Network) Run(ctx context.Context) error {
	defer n.table.conn.Close()
	var (
		group  sync.WaitGroup
		synced <-chan struct{}
	)
	defer group.Wait()
	if n.nodes != nil {
		synced = n.nodes.Synced()
		group.Go(func() { _ = n.nodes.Run(ctx) }) // its failures go to OnError
	}
	for {
		pause := repairPeriod
		err := n.ensure(ctx, synced == nil)
		if n.obstacle.Store(&err); err != nil {
			pause = retryPeriod
		}
		select {
		case <-ctx.Done():
			return nil
		case <-synced:
			synced = nil
		case <-n.changed:
		case <-time.After(pause):
		}
	}
}

// ensure makes the machine match, and returns what keeps pods from having a network at all.
func (n *Network) ensure(ctx context.Context, nodesListed bool) error {
	own, ips := parseAll(n.node.PodCIDRs(), parsePrefix), parseAll(n.node.IPs(), netip.ParseAddr)
	if len(own) == 0 {
		return errNoCIDR
	}
	link, noUplink := n.uplink.find(ips)
	n.report(ctx, "forwarding", forward(ctx, own, link.Name))

	installed, err := installedRoutes()
	// Until the Nodes are listed, the routes of the last run stand for them.
	peers := installed
	if err == nil && nodesListed && n.nodes != nil {
		peers = peersOf(n.nodes.List(), n.name, own, ips)
		n.report(ctx, "routes", setRoutes(installed, peers))
	} else {
		n.report(ctx, "routes", err)
	}
	if err == nil {
		cluster := slices.Clone(own)
		for _, p := range peers {
			cluster = append(cluster, p.pods)
		}
		n.report(ctx, "masquerade", n.table.ensure(ctx, own, cluster))
	}

	// The configuration comes last, since it lets pods start.
	if err = noUplink; err == nil {
		err = n.configure(ctx, own, link.MTU)
	}
	n.report(ctx, "CNI configuration", err)
	return err
}

func (n *Network) report(ctx context.Context, part string, err error) {
	if err == nil {
		delete(n.reported, part)
	} else if text := fmt.Sprintf("%.1000v", err); ctx.Err() == nil && text != n.reported[part] {
		n.reported[part] = text
		slog.Warn("A part of the pod network is not in place; will retry", "part", part, "err", text)
	}
}

func parsePrefix(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	return prefix.Masked(), err
}

// parseAll leaves out what does not parse.
func parseAll[T any](texts []string, parse func(string) (T, error)) (values []T) {
	for _, text := range texts {
		if value, err := parse(text); err == nil {
			values = append(values, value)
		}
	}
	return values
}
