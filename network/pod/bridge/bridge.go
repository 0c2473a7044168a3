// Package bridge owns the built-in pod network: a CNI configuration made from the
// node's pod CIDRs, masquerade of what leaves the cluster, and a route to each
// other node's pods. Stopping leaves all of it in place.
package bridge

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/kube"
	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/network/pod/cni"
)

const (
	// repairPeriod is the time between two syncs, which repair changes made by others. Netlink events would not do: the
	// kernel sends none for an IPv4 route that is removed with its link.
	repairPeriod = 10 * time.Second
	retryPeriod  = time.Second
)

var errNoCIDR = errors.New("the Node has no pod CIDR yet: the controller manager gives one with --allocate-node-cidrs (kubeadm init --pod-network-cidr)")

// Node gives this node's current pod CIDRs and addresses.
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
	nodes   *kube.Cache[*v1.Node]
	changed wake.Signal
	// lastErr is the result of the last sync.
	lastErr atomic.Pointer[error]

	onOther func(error)

	layout cni.Layout
	uplink uplink
	table  table
}

// New returns the network of the named node. client is nil without an API server. At each sync, onOther is called with
// an error that describes another CNI configuration, or with nil if there is none.
func New(name string, node Node, runtime cni.Runtime, client *kube.Client, onOther func(error)) *Network {
	n := &Network{name: name, node: node, runtime: runtime, changed: wake.New(), onOther: onOther}
	if client != nil {
		n.nodes = newNodeCache(client.Nodes(), n.changed)
	}
	return n
}

// NodeChanged requests a sync, since the node's pod CIDRs or addresses may have changed.
func (n *Network) NodeChanged() { n.changed.Send() }

// ConfigError returns why the CNI configuration cannot be written, or nil. The presence of another network does not count.
func (n *Network) ConfigError() error {
	if err := n.lastErr.Load(); err != nil && !isOther(*err) {
		return *err
	}
	return nil
}

// Run works until ctx ends. Failures are reported and retried.
func (n *Network) Run(ctx context.Context) error {
	defer n.table.conn.Close()
	var group sync.WaitGroup
	defer group.Wait()
	var synced <-chan struct{}
	if n.nodes != nil {
		synced = n.nodes.Synced()
		group.Go(func() { _ = n.nodes.Run(ctx) }) // its failures go to OnError
	}
	for wasOther := false; ; {
		pause := repairPeriod
		err := n.sync(ctx, synced == nil)
		// With another network, no pod waits for the bridge, so only the first retry is early. That one is needed because
		// writes.Report logs a failure only when it repeats.
		other := isOther(err)
		if n.lastErr.Store(&err); err != nil && (!other || !wasOther) {
			pause = retryPeriod
		}
		wasOther = other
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

// sync sets up the sysctls, routes, masquerade and CNI configuration. It returns why the bridge is not the pods' only
// network, or nil.
func (n *Network) sync(ctx context.Context, nodesListed bool) (err error) {
	own, ips := parseAll(n.node.PodCIDRs(), parsePrefix), parseAll(n.node.IPs(), netip.ParseAddr)
	defer func() {
		if !errors.Is(err, errNoCIDR) { // waiting for a CIDR is not a failure
			report(ctx, "CNI configuration", err)
		}
	}()
	// After an error, the operator may have changed the runtime's CNI directories, so they are read again.
	if n.layout.ConfDir == "" || n.ConfigError() != nil {
		layout, err := cni.Locate(ctx, n.runtime)
		if err != nil {
			return err
		}
		n.layout = layout
	}
	other, err := n.findOther(ctx)
	if err != nil {
		return err
	} else if other == nil {
		n.onOther(nil)
	} else if n.onOther(other); !other.ignored && !other.hasPods {
		return errors.Join(other, n.tearDown(ctx))
	}
	if len(own) == 0 {
		return errNoCIDR
	}
	link, err := n.uplink.find(ips)
	report(ctx, "forwarding", enableForwarding(ctx, own, link.Name))
	n.syncRoutes(ctx, own, ips, nodesListed)
	if other != nil && !other.ignored {
		return other
	} else if err != nil {
		return err
	}
	// The configuration comes last, since it lets pods start.
	if err := writeConfig(n.layout, own, link.MTU); err != nil || other == nil {
		return err
	}
	return other
}

// syncRoutes syncs the routes to other nodes' pods, and the masquerade of traffic to anywhere else.
func (n *Network) syncRoutes(ctx context.Context, own []netip.Prefix, ips []netip.Addr, nodesListed bool) {
	installed, err := installedRoutes()
	if err != nil {
		report(ctx, "routes", err)
		return
	}
	// Until the Nodes are listed, the last run's routes are taken as the list of peers.
	peers := installed
	if nodesListed && n.nodes != nil {
		peers = peersOf(n.nodes.List(), n.name, own, ips)
		err = setRoutes(installed, peers)
	}
	report(ctx, "routes", err)
	cluster := slices.Clone(own)
	for _, p := range peers {
		cluster = append(cluster, p.pods)
	}
	report(ctx, "masquerade", n.table.ensure(ctx, own, cluster))
}

func report(ctx context.Context, part string, err error) {
	if err != nil && ctx.Err() != nil {
		return
	} else if err != nil {
		err = fmt.Errorf("%.1000v", err) // each of thousands of routes may have failed
	}
	writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "pod network", Object: part}, err)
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
