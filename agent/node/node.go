// Package node owns this machine's Node object: its registration, its status
// and its lease.
//
// A few loops each keep some facts up to date. One pure function, describe,
// turns the facts into a Node, and the publisher writes the difference.
package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/config"
	"keelson/internal/kube"
	"keelson/internal/wake"
)

// A Node keeps the API's view of this machine true, and answers for it locally.
type Node struct {
	settings
	host    host
	api     *api // nil without an API server
	runtime Runtime
	events  record.EventRecorder

	proxySynced <-chan struct{}
	onChange    func()

	synced, runtimeTried, runtimeSeen *latch
	publish, askRuntime, listImages   wake.Signal

	mu    sync.Mutex
	facts facts
	// watched is the Node as the watch last showed it, and gone says that it
	// has since been deleted.
	watched *v1.Node
	gone    bool
	current *v1.Node
	// written is the reply to the last write, and writing is true during the next.
	written *v1.Node
	writing bool
	// storedChanged is closed, and replaced, when watched, written or writing changes.
	storedChanged chan struct{}
}

// settings are the configuration with its quantities parsed.
type settings struct {
	cfg        *config.Config
	reserved   v1.ResourceList
	thresholds map[string]config.Threshold
}

// facts are what the node knows first-hand. Their maps and slices are replaced, never changed.
type facts struct {
	reports
	machine machine
	// ips is empty while no usable address is known.
	ips     []string
	runtime runtimeState
	// images is nil until they have been listed.
	images []v1.ContainerImage
	// awaitProxy holds back the first Ready of this boot.
	awaitProxy bool
}

// Options are what a Node needs.
type Options struct {
	Config *config.Config
	// Client is nil without an API server.
	Client  *kube.Client
	Runtime Runtime
	Events  record.EventRecorder
	// ProxySynced is closed after the proxy half's first sync, and nil without that half.
	ProxySynced <-chan struct{}
	// OnChange is called when NetworkError, IPs or PodCIDRs change.
	OnChange func()
	// ExplainNetwork finds the faults behind the runtime's message, at each poll while the network is not ready.
	ExplainNetwork func(ctx context.Context, message string) []string
}

// New measures the machine, and fails if it cannot run with this configuration.
func New(o Options) (*Node, error) {
	if err := os.MkdirAll(o.Config.RootDir, 0o750); err != nil {
		return nil, fmt.Errorf("--root-dir: %w", err)
	}
	var server *api
	if o.Client != nil {
		var err error
		if server, err = newAPI(o.Client); err != nil {
			return nil, err
		}
	}
	o.Runtime = explained{o.Runtime, o.ExplainNetwork}
	return assemble(o, realHost(), server)
}

func assemble(o Options, h host, server *api) (*Node, error) {
	cfg := o.Config
	reserved, badReserved := cfg.Reserved()
	thresholds, badThreshold := cfg.HardThresholds()
	m, unreadable := h.readMachine(cfg.RootDir)
	if err := errors.Join(badReserved, badThreshold, unreadable); err != nil {
		return nil, err
	}
	n := &Node{
		settings: settings{cfg, reserved, thresholds},
		host:     h, api: server, runtime: o.Runtime, events: o.Events,
		proxySynced: o.ProxySynced, onChange: o.OnChange,
		synced: newLatch(), runtimeTried: newLatch(), runtimeSeen: newLatch(),
		publish: wake.New(), askRuntime: wake.New(), listImages: wake.New(),
		storedChanged: make(chan struct{}),
	}
	if err := n.checkMachine(m); err != nil {
		return nil, err
	}
	// measureHost tries again, and says why if it fails too.
	ips, _ := h.findIPs(context.Background(), cfg, nil)
	n.facts = facts{
		machine: m, ips: ips, awaitProxy: o.ProxySynced != nil,
		runtime: runtimeState{network: errNotAsked},
	}
	n.current = n.describe(n.newNode(), n.facts, time.Now())
	if server == nil {
		n.synced.open()
	}
	return n, nil
}

// Run keeps the Node and its lease up to date until ctx ends. It waits out an
// API server or a runtime that is away.
func (n *Node) Run(ctx context.Context) error {
	loops := []func(context.Context){n.followRuntime, n.measureHost}
	if n.api != nil {
		n.event(v1.EventTypeNormal, "Starting", "Starting Keelson.")
		loops = append(loops, n.watch, n.followImages, n.awaitProxy, n.publishStatus, n.renewLease)
	}
	var group sync.WaitGroup
	for _, loop := range loops {
		group.Go(func() { loop(ctx) })
	}
	group.Wait()
	return nil
}

// Current returns the watched Node with its status as computed here or, before
// the first sync, the Node as it would be registered. Callers must not change it.
func (n *Node) Current() *v1.Node {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.current
}

// Synced is closed once the watch has shown the Node, or at once with no API server.
func (n *Node) Synced() <-chan struct{} { return n.synced.done }

// RuntimeSeen is closed once the runtime has answered, from when RuntimeHandlers
// and RuntimeFeatures can be relied on.
func (n *Node) RuntimeSeen() <-chan struct{} { return n.runtimeSeen.done }

// Refresh is Current with the Node read from the API server now, since the watch
// can lag a label that the scheduler has already seen. On error it is Current.
func (n *Node) Refresh(ctx context.Context) *v1.Node {
	if n.api == nil {
		return n.Current()
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	live, err := n.api.reader.Get(ctx, n.cfg.NodeName, metav1.GetOptions{})
	if err != nil {
		slog.Debug("Cannot refresh the Node", "err", err)
		return n.Current()
	}
	return n.describe(live, n.known(), time.Now())
}

// IPs returns the node's addresses: the primary first, and at most one of each family.
func (n *Node) IPs() []string { return hostIPs(n.Current().Status.Addresses) }

// PodCIDRs returns the ranges that pods' addresses come from, if the node has any.
func (n *Node) PodCIDRs() []string {
	if n.api == nil && n.cfg.PodCIDR != "" {
		return strings.Split(n.cfg.PodCIDR, ",")
	}
	return n.Current().Spec.PodCIDRs
}

// NetworkError says why the runtime cannot give pods a network, or is nil if it can.
func (n *Node) NetworkError() error { return n.known().runtime.network }

// RuntimeHandlers returns the handlers that the runtime last reported.
func (n *Node) RuntimeHandlers() []*rt.RuntimeHandler { return n.known().runtime.handlers }

// RuntimeFeatures returns the features that the runtime last reported, or nil.
func (n *Node) RuntimeFeatures() *rt.RuntimeFeatures { return n.known().runtime.features }

// ImagesChanged asks for the Node's list of images to be brought up to date.
func (n *Node) ImagesChanged() { n.listImages.Send() }

// CgroupLimit returns what all pods together may use: the capacity less the kube
// and system reservations. It has "pid" only if PIDs are reserved.
func (n *Node) CgroupLimit() v1.ResourceList { return n.cgroupLimit(n.known().machine) }

func (n *Node) known() facts {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.facts
}

// update makes one change under the lock, and wakes whoever it concerns.
func (n *Node) update(change func(*facts)) {
	n.mu.Lock()
	before, networkBefore := n.current, n.facts.runtime.network
	change(&n.facts)
	base := n.watched
	if base == nil {
		base = n.newNode()
	}
	n.current = n.describe(base, n.facts, time.Now())
	after, networkAfter := n.current, n.facts.runtime.network
	n.mu.Unlock()

	n.publish.Send()
	newCIDRs := !slices.Equal(before.Spec.PodCIDRs, after.Spec.PodCIDRs)
	if newCIDRs {
		n.askRuntime.Send()
	}
	if newCIDRs || message(networkBefore) != message(networkAfter) || !slices.Equal(before.Status.Addresses, after.Status.Addresses) {
		n.onChange()
	}
}

func (n *Node) awaitProxy(ctx context.Context) {
	select {
	case <-n.proxySynced:
		n.update(func(f *facts) { f.awaitProxy = false })
	case <-ctx.Done():
	}
}

func (n *Node) event(kind, reason, text string) {
	n.events.Event(kube.NodeReference(n.cfg.NodeName), kind, reason, text)
}

func message(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
