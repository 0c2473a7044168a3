// Package node owns this machine's Node object: its registration, its status and its Lease. It is the counterpart of
// the kubelet's node status setters and lease controller.
//
// A few polling loops and the Set methods keep a localState up to date. The pure function desiredNode applies that
// state to a Node, and the statusSyncer patches the difference.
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

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/config"
	"keelson/internal/follower"
	"keelson/internal/kube"
	"keelson/internal/wake"
)

// A Node keeps the Node object in the API server up to date, and serves a local copy to the rest of the agent.
type Node struct {
	settings
	host    host
	api     *api // nil without an API server
	options Options
	startup *startupMetrics

	// runtimePolled opens after the first CRI Status call, and runtimeSeen after the first that succeeds.
	synced, runtimePolled, runtimeSeen  *wake.Latch
	wakeStatus, wakeRuntime, wakeImages wake.Signal

	mu    sync.Mutex
	state localState
	// watched is the last Node from the watch, and deleted is true if it has since been deleted.
	watched *v1.Node
	deleted bool
	// current is watched with state applied.
	current *v1.Node
	// written is the response to the last status patch, and writing is true while a status sync runs.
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

// localState holds the inputs of the Node's status. Its maps and slices are replaced and never modified, so a shallow
// copy is safe to read without the lock.
type localState struct {
	machine machineInfo
	// ips is empty while no usable address is known.
	ips     []string
	runtime runtimeState
	// images is nil until they have been listed.
	images []v1.ContainerImage
	// awaitProxy delays the first Ready of this boot until the proxy half has synced.
	awaitProxy bool
	// version and features are those of the release in effect.
	version  string
	features []string

	// The Set methods supply the rest. Until a field is first set, the Node keeps what the agent's previous run wrote.
	pressure                          map[v1.NodeConditionType]bool
	deviceCapacity, deviceAllocatable v1.ResourceList
	volumesInUse                      []v1.UniqueVolumeName
	shuttingDown                      bool
	networkNote                       string
}

type Options struct {
	Config *config.Config
	// Client and Follower are nil without an API server.
	Client   *kube.Client
	Follower *follower.Follower
	Runtime  Runtime
	Events   record.EventRecorder
	Metrics  prometheus.Registerer
	// ProxySynced is closed after the proxy half's first sync, and nil without that half.
	ProxySynced <-chan struct{}
	// OnChange is called when NetworkError, IPs or PodCIDRs change.
	OnChange func()
	// ExplainNetwork returns likely causes for the runtime's message. It is called at each poll while the runtime's
	// NetworkReady condition is false.
	ExplainNetwork func(ctx context.Context, message string) []string
}

// New reads the machine info, and fails if the configuration cannot work on this machine.
func New(o Options) (*Node, error) {
	if err := os.MkdirAll(o.Config.RootDir, 0o750); err != nil {
		return nil, fmt.Errorf("--root-dir: %w", err)
	}
	return newWithHost(o, realHost(), newAPI(o.Client))
}

func newWithHost(o Options, h host, server *api) (*Node, error) {
	cfg := o.Config
	reserved, reservedErr := cfg.Reserved()
	thresholds, thresholdErr := cfg.HardThresholds()
	m, machineErr := h.readMachine(cfg.RootDir)
	if err := errors.Join(reservedErr, thresholdErr, machineErr); err != nil {
		return nil, err
	}
	n := &Node{
		settings: settings{cfg, reserved, thresholds},
		host:     h, api: server, options: o, startup: newStartupMetrics(o.Metrics, uptime()),
		synced: wake.NewLatch(), runtimePolled: wake.NewLatch(), runtimeSeen: wake.NewLatch(),
		wakeStatus: wake.New(), wakeRuntime: wake.New(), wakeImages: wake.New(),
		storedChanged: make(chan struct{}),
	}
	if err := n.checkMachine(m); err != nil {
		return nil, err
	}
	registerCgroupVersion(o.Metrics, m)
	// On error, pollHost tries again and logs the cause.
	ips, _ := h.findIPs(context.Background(), cfg, nil)
	n.state = localState{
		machine: m, ips: ips, awaitProxy: o.ProxySynced != nil,
		runtime: runtimeState{network: errNotPolled},
	}
	n.readRelease(&n.state)
	n.current = n.desiredNode(n.newNode(), n.state, time.Now())
	if server == nil {
		n.synced.Open()
	}
	return n, nil
}

// Run keeps the Node and its Lease up to date until ctx ends. It retries while the API server or the runtime is down.
func (n *Node) Run(ctx context.Context) error {
	loops := []func(context.Context){n.pollRuntime, n.pollHost}
	if n.api != nil {
		n.Event(v1.EventTypeNormal, "Starting", "Starting Keelson.")
		loops = append(loops, n.watch, n.pollImages, n.awaitProxy, n.followRelease, n.runStatus, n.runLease)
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

// Synced is closed once the watch has delivered the Node, or from the start if there is no API server.
func (n *Node) Synced() <-chan struct{} { return n.synced.Done() }

// RuntimeSeen is closed once the runtime has answered. RuntimeHandlers and RuntimeFeatures are valid from then on.
func (n *Node) RuntimeSeen() <-chan struct{} { return n.runtimeSeen.Done() }

// Refresh is like Current, but gets the Node from the API server, because the watch can lag behind a label that the
// scheduler has already seen. On error it returns Current.
func (n *Node) Refresh(ctx context.Context) *v1.Node {
	if n.api == nil {
		return n.Current()
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	live, err := n.api.shared.Get(ctx, n.cfg.NodeName, metav1.GetOptions{})
	if err != nil {
		slog.Debug("Cannot refresh the Node", "err", err)
		return n.Current()
	}
	return n.desiredNode(live, n.snapshot(), time.Now())
}

// IPs returns the node's addresses: the primary first, and at most one of each family.
func (n *Node) IPs() []string { return HostIPs(n.Current().Status.Addresses) }

// PodCIDRs returns the ranges that pods' addresses come from, if the node has any.
func (n *Node) PodCIDRs() []string {
	if n.api == nil && n.cfg.PodCIDR != "" {
		return strings.Split(n.cfg.PodCIDR, ",")
	}
	return n.Current().Spec.PodCIDRs
}

// NetworkError returns an error unless the runtime's NetworkReady condition is true.
func (n *Node) NetworkError() error { return n.snapshot().runtime.network }

// RuntimeHandlers returns the handlers that the runtime last reported.
func (n *Node) RuntimeHandlers() []*rt.RuntimeHandler { return n.snapshot().runtime.handlers }

// RuntimeFeatures returns the features that the runtime last reported, or nil.
func (n *Node) RuntimeFeatures() *rt.RuntimeFeatures { return n.snapshot().runtime.features }

// ImagesChanged triggers an update of status.images.
func (n *Node) ImagesChanged() { n.wakeImages.Send() }

// CgroupLimit returns what all pods together may use: the capacity minus the kube and system reservations.
// It includes "pid" only if PIDs are reserved.
func (n *Node) CgroupLimit() v1.ResourceList {
	m := n.snapshot().machine
	capacity := n.capacity(m, nil)
	if _, ok := n.reserved[config.ResourcePID]; ok {
		capacity[config.ResourcePID] = count(m.maxProcessIDs)
	}
	return subtract(capacity, n.reserved)
}

// NonAllocatable returns what the reservations and the hard eviction thresholds keep back from pods.
func (n *Node) NonAllocatable() v1.ResourceList { return n.nonAllocatable(n.Current().Status.Capacity) }

func (n *Node) snapshot() localState {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.state
}

// update changes the local state under the lock, recomputes the current Node, and wakes the loops that depend on it.
func (n *Node) update(change func(*localState)) {
	n.mu.Lock()
	before, networkBefore := n.current, n.state.runtime.network
	change(&n.state)
	base := n.watched
	if base == nil {
		base = n.newNode()
	}
	n.current = n.desiredNode(base, n.state, time.Now())
	after, networkAfter := n.current, n.state.runtime.network
	n.mu.Unlock()

	n.wakeStatus.Send()
	newCIDRs := !slices.Equal(before.Spec.PodCIDRs, after.Spec.PodCIDRs)
	if newCIDRs {
		n.wakeRuntime.Send()
	}
	if newCIDRs || errorText(networkBefore) != errorText(networkAfter) || !slices.Equal(before.Status.Addresses, after.Status.Addresses) {
		n.options.OnChange()
	}
}

func (n *Node) awaitProxy(ctx context.Context) {
	if wake.Await(ctx, n.options.ProxySynced) {
		n.update(func(local *localState) { local.awaitProxy = false })
	}
}

// Event records an event about the Node.
func (n *Node) Event(kind, reason, text string) {
	reference := kube.NodeReference(n.cfg.NodeName)
	if uid := n.Current().UID; uid != "" {
		reference.UID = uid
	}
	n.options.Events.Event(reference, kind, reason, text)
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
