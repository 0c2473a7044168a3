// Package pod owns the pods on the node. Each has a worker that observes it, asks
// package plan what to do, does that, and reports the status.
package pod

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/admission"
	"keelson/agent/pod/publisher"
	"keelson/cri/spec"
	"keelson/network/pod/dns"
	"keelson/probes"
)

// Dependencies are everything that workers read and change.
type Dependencies struct {
	Settings
	Runtime        rt.RuntimeServiceClient
	Node           Node
	Cluster        Cluster
	Objects        Objects
	Volumes        Volumes
	Cgroups        Cgroups
	Images         Images
	UserNamespaces UserNamespaces
	Probes         Probes
	Logs           Logs
	Events         record.EventRecorder
	Metrics        *Metrics
	Manifests      Manifests
	// These are nil on a node that has none.
	Resources  Resources
	Claims     Claims
	PullMeter  PullMeter
	Tracer     Tracer
	SocketHook SocketHook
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
	// MaxRestartDelay caps the back-off of a container that keeps exiting.
	MaxRestartDelay time.Duration
	// Sizes may be nil.
	Sizes Sizes
}

// Node is this node, as it is now.
type Node interface {
	Current() *v1.Node
	Refresh(ctx context.Context) *v1.Node
	IPs() []string
	NetworkError() error
	RuntimeHandlers() []*rt.RuntimeHandler
	ImagesChanged()
}

// Cluster is what pods need of the API server, apart from Objects.
type Cluster interface {
	Pods(namespace string) publisher.API
	// Services returns those that have a cluster IP, once they are known.
	Services(ctx context.Context, wait bool) ([]*v1.Service, error)
	RuntimeHandler(ctx context.Context, class string) (string, error)
}

// Objects follows the ConfigMaps and Secrets that pods name.
type Objects interface {
	spec.Objects
	Track(pod *v1.Pod, wake func())
	Forget(uid types.UID)
}

// Volumes owns what is mounted under each pod's folder.
type Volumes interface {
	Sync(ctx context.Context, pod *v1.Pod) (next time.Time, err error)
	Mounts(ctx context.Context, pod *v1.Pod, c *v1.Container, env map[string]string) ([]*rt.Mount, []*rt.Device, error)
	SupplementalGroups(pod *v1.Pod) []int64
	Release(ctx context.Context, uid types.UID) error
	RemovePodDir(uid types.UID) error
	PodDirs() ([]types.UID, error)
}

// Cgroups owns each pod's cgroup.
type Cgroups interface {
	Parent(pod *v1.Pod) string
	Ensure(pod *v1.Pod) error
	Lost(pod *v1.Pod) bool
	MemoryUsage(pod *v1.Pod) (int64, error)
	WatchOOM(ctx context.Context, pod *v1.Pod, containerID string, killed func(count int64)) error
	Remove(uid types.UID) error
	Pods() ([]types.UID, error)
}

// Images makes images ready by their pull policy.
type Images interface {
	Ensure(ctx context.Context, pod *v1.Pod, c *v1.Container, ref *v1.ObjectReference, sandbox *rt.PodSandboxConfig, handler string) (image *rt.Image, pulled bool, err error)
	Forget(uid types.UID)
}

// UserNamespaces hands out ranges of host IDs.
type UserNamespaces interface {
	Get(pod *v1.Pod, handler *rt.RuntimeHandler) (*rt.UserNamespace, error)
	Adopt(uid types.UID, running *rt.UserNamespace) error
	Release(uid types.UID)
}

// Probes checks running containers.
type Probes interface {
	Sync(uid types.UID, targets []probes.Target, terminating bool, wake func())
	Result(containerID string) (probes.Result, bool)
	Finding(containerID string) string
}

// Logs rotates the logs of running containers.
type Logs interface {
	Track(containerID, logPath string)
	Forget(containerID string)
}

// specNode returns the node's part of a runtime configuration.
func (m *Dependencies) specNode() spec.Node {
	node, current := m.Spec, m.Node.Current()
	node.Capacity, node.Allocatable = current.Status.Capacity, current.Status.Allocatable
	node.Handlers = m.Node.RuntimeHandlers()
	return node
}
