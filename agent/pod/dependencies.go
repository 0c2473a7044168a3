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
	"keelson/internal/gates"
	"keelson/network/pod/dns"
	"keelson/network/pod/policy"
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
	Images         Images
	UserNamespaces UserNamespaces
	Probes         Probes
	Logs           Logs
	Events         record.EventRecorder
	Metrics        *Metrics
	Manifests      Manifests
	Resources      Resources
	DeviceHealth   []DeviceHealth
	// PluginAbsent returns, without I/O, why a pod's device plugin cannot serve it, or nothing.
	PluginAbsent func(*v1.Pod) (reason, message string)
	// These are nil on a node that has none.
	Claims        Claims
	PullMeter     actions.PullMeter
	Tracer        Tracer
	SocketHook    actions.SocketHook
	NetworkPolicy NetworkPolicy
	Endpoints     actions.Endpoints
	// Observer, if set, is given each pod after each sync, and nil once no source has it. It must not block.
	Observer func(types.UID, *v1.Pod)
}

// Settings are the parts of the configuration that shape pods.
type Settings struct {
	RuntimeName string
	Gates       gates.Set
	// Standalone is true of a node that belongs to no cluster.
	Standalone bool
	// Spec lacks what only the Node knows: capacity and runtime handlers.
	Spec spec.Node
	// DNS lacks the node's addresses.
	DNS       dns.Settings
	Admission admission.Policy
	// LogLinksDir holds the links that log shippers read.
	LogLinksDir string
	// CallTimeout bounds a call to the runtime.
	CallTimeout time.Duration
	// EndpointTimeout bounds the time for which a terminating pod's signal waits for its removal from Services.
	EndpointTimeout time.Duration
	// MaxRestartBackOff caps the back-off of a container that keeps exiting.
	MaxRestartBackOff time.Duration
	Checkpoints       ResourceCheckpoints
}

// Node is the current state of this node.
type Node interface {
	IPs() []string
	NetworkError() error
	RuntimeHandlers() []*rt.RuntimeHandler
	ImagesChanged()
	Current() *v1.Node
	Refresh(ctx context.Context) *v1.Node
}

// Cluster is what pods need of the API server, apart from Objects.
type Cluster interface {
	// Services returns those that have a cluster IP. With wait, it blocks until they have been listed.
	Services(ctx context.Context, wait bool) ([]*v1.Service, error)
	RuntimeHandler(ctx context.Context, class string) (string, error)
	Pods(namespace string) publisher.API
}

// Objects watches the ConfigMaps and Secrets that pods name.
type Objects interface {
	spec.Objects
	Forget(uid types.UID)
	Track(pod *v1.Pod, wake func())
}

// Volumes owns what is mounted under each pod's folder.
type Volumes interface {
	Sync(ctx context.Context, pod *v1.Pod) (next time.Time, err error)
	Mounts(ctx context.Context, pod *v1.Pod, c *v1.Container, env map[string]string) ([]*rt.Mount, []*rt.Device, error)
	ReadFile(ctx context.Context, pod *v1.Pod, volume, path string, limit int64) ([]byte, error)
	SupplementalGroups(pod *v1.Pod) []int64
	TearDown(ctx context.Context, uid types.UID) error
	RemovePodDir(uid types.UID) error
	PodDirs() ([]types.UID, error)
}

// Cgroups owns each pod's cgroup.
type Cgroups interface {
	Parent(pod *v1.Pod) string
	Ensure(pod *v1.Pod) error
	Lost(pod *v1.Pod) bool
	MemoryUsage(pod *v1.Pod) (int64, error)
	Remove(uid types.UID) error
	WatchOOM(ctx context.Context, pod *v1.Pod, containerID string, killed func(count int64)) error
	Pods() ([]types.UID, error)
}

// Images pulls images according to their pull policy.
type Images interface {
	Ensure(ctx context.Context, pod *v1.Pod, c *v1.Container, ref *v1.ObjectReference, sandbox *rt.PodSandboxConfig, handler string) (image *rt.Image, pulled bool, err error)
	Forget(uid types.UID)
}

// UserNamespaces allocates ranges of host IDs.
type UserNamespaces interface {
	Get(pod *v1.Pod, handler *rt.RuntimeHandler) (*rt.UserNamespace, error)
	Release(uid types.UID)
	Adopt(uid types.UID, running *rt.UserNamespace) error
}

// Resources allocates devices, exclusive CPUs and pinned memory.
type Resources interface {
	// Needs reports, without I/O, whether Assign must be called for a pod.
	Needs(pod *v1.Pod) bool
	// Assign may be repeated. An error with a Refusal method rejects the pod; any other is retried.
	Assign(ctx context.Context, pod *v1.Pod) error
	// Rejected is told of a pod that did not pass admission, and so is never assigned anything.
	Rejected(pod *v1.Pod, reason string)
	// Apply completes the configuration of any container, and Adjust that of a resize.
	Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error
	Adjust(pod *v1.Pod, c *v1.Container, r *rt.LinuxContainerResources)
	// Started is called between the creation of a container and its start.
	Started(ctx context.Context, pod *v1.Pod, c *v1.Container, id string)
	Free(uid types.UID)
	Pods() []types.UID
}

// Claims prepares the ResourceClaims of pods.
type Claims interface {
	// Prepare's live is true if the pod has a sandbox, and so has seen no reboot since it was last prepared.
	Prepare(ctx context.Context, pod *v1.Pod, live bool) error
	Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error
	Unprepare(ctx context.Context, uid types.UID) error
	// Holds reports, without I/O, whether Unprepare has anything left to do.
	Holds(uid types.UID) bool
	Pods() []types.UID
}

// NetworkPolicy enforces network policies.
type NetworkPolicy interface {
	actions.NetworkPolicy
	// SetPod takes a nil pod for one that needs no more rules. It must not block.
	SetPod(uid types.UID, pod *v1.Pod, sandbox policy.Sandbox)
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

// resizesPodLevel reports whether the release in effect has resources at pod level in a pod's status and checkpoints.
func (d *Dependencies) resizesPodLevel() bool {
	return d.Gates.On("InPlacePodLevelResourcesVerticalScaling")
}
