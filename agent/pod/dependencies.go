package pod

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/admission"
	"keelson/agent/pod/actions"
	"keelson/agent/pod/publisher"
	"keelson/cri/spec"
	"keelson/network/pod/dns"
	"keelson/probes"
)

// Dependencies are the other parts of the agent that a Pool uses.
type Dependencies struct {
	Settings
	Runtime        rt.RuntimeServiceClient
	Node           Node
	Cluster        Cluster
	Objects        Objects
	Volumes        Volumes
	Cgroups        Cgroups
	Images         actions.Images
	UserNamespaces UserNamespaces
	Probes         Probes
	Logs           Logs
	Events         record.EventRecorder
	Metrics        *Metrics
	Manifests      Manifests
	// These are nil on a node that has none.
	Resources  Resources
	Claims     Claims
	PullMeter  actions.PullMeter
	Tracer     Tracer
	SocketHook actions.SocketHook
}

// Settings are the parts of the configuration that shape pods.
type Settings struct {
	RuntimeName string
	// Spec lacks what only the Node knows: capacity and runtime handlers.
	Spec spec.Node
	// DNS lacks the node's addresses.
	DNS       dns.Settings
	Admission admission.Policy
	// LogLinksDir holds the links that log shippers read.
	LogLinksDir string
	// CallTimeout bounds a call to the runtime.
	CallTimeout time.Duration
	// MaxRestartBackOff caps the back-off of a container that keeps exiting.
	MaxRestartBackOff time.Duration
	// Checkpoints may be nil.
	Checkpoints ResourceCheckpoints
}

// Each of the next interfaces adds, to what the actions need, what the pool and the workers need.

// Node is the current state of this node.
type Node interface {
	actions.Node
	Current() *v1.Node
	Refresh(ctx context.Context) *v1.Node
}

// Cluster is what pods need of the API server, apart from Objects.
type Cluster interface {
	actions.Cluster
	Pods(namespace string) publisher.API
}

// Objects watches the ConfigMaps and Secrets that pods name.
type Objects interface {
	actions.Objects
	Track(pod *v1.Pod, wake func())
}

// Volumes owns what is mounted under each pod's folder.
type Volumes interface {
	actions.Volumes
	PodDirs() ([]types.UID, error)
}

// Cgroups owns each pod's cgroup.
type Cgroups interface {
	actions.Cgroups
	WatchOOM(ctx context.Context, pod *v1.Pod, containerID string, killed func(count int64)) error
	Pods() ([]types.UID, error)
}

// UserNamespaces allocates ranges of host IDs.
type UserNamespaces interface {
	actions.UserNamespaces
	Adopt(uid types.UID, running *rt.UserNamespace) error
}

// Resources allocates devices, exclusive CPUs and pinned memory.
type Resources interface {
	actions.Resources
	Pods() []types.UID
}

// Claims prepares the ResourceClaims of pods.
type Claims interface {
	actions.Claims
	Pods() []types.UID
}

// Probes checks running containers.
type Probes interface {
	Sync(uid types.UID, targets []probes.Target, terminating bool, wake func())
	Result(containerID string) (probes.Result, bool)
	FailureMessage(containerID string) string
}

// Logs rotates the logs of running containers.
type Logs interface {
	Track(containerID, logPath string)
	Forget(containerID string)
}

// Manifests is the source of static pods, and keeps their mirror pods.
type Manifests interface {
	// Holds reports whether a static pod must be left alone although it has no spec.
	Holds(namespace, name string) bool
	// Mirror says which static pods there are, and which mirror pods the API has.
	Mirror(static, mirrors []*v1.Pod)
}

// nodeSpec returns the node's part of a runtime configuration.
func (d *Dependencies) nodeSpec() spec.Node {
	node, current := d.Spec, d.Node.Current()
	node.Capacity, node.Allocatable = current.Status.Capacity, current.Status.Allocatable
	node.Handlers = d.Node.RuntimeHandlers()
	return node
}
