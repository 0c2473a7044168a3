package actions

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// Runtime is the CRI runtime service.
type Runtime struct {
	rt.RuntimeServiceClient
	// CallTimeout bounds one call.
	CallTimeout time.Duration
}

// Events records events about a pod, or about one of its containers if container is not empty.
type Events struct{ record.EventRecorder }

// Normal records an event of the type Normal.
func (e Events) Normal(pod *v1.Pod, container, reason, format string, args ...any) {
	e.Eventf(podspec.Reference(pod, container), v1.EventTypeNormal, reason, format, args...)
}

// Warning records an event of the type Warning.
func (e Events) Warning(pod *v1.Pod, container, reason, format string, args ...any) {
	e.Eventf(podspec.Reference(pod, container), v1.EventTypeWarning, reason, format, args...)
}

// Node is the current state of this node.
type Node interface {
	IPs() []string
	NetworkError() error
	RuntimeHandlers() []*rt.RuntimeHandler
	ImagesChanged()
}

// Cluster reads Services and RuntimeClasses.
type Cluster interface {
	// Services returns those that have a cluster IP. With wait, it blocks until they have been listed.
	Services(ctx context.Context, wait bool) ([]*v1.Service, error)
	RuntimeHandler(ctx context.Context, class string) (string, error)
}

// Objects reads the ConfigMaps and Secrets that pods name.
type Objects interface {
	spec.Objects
	Forget(uid types.UID)
}

// Volumes owns what is mounted under each pod's folder.
type Volumes interface {
	Sync(ctx context.Context, pod *v1.Pod) (next time.Time, err error)
	Mounts(ctx context.Context, pod *v1.Pod, c *v1.Container, env map[string]string) ([]*rt.Mount, []*rt.Device, error)
	SupplementalGroups(pod *v1.Pod) []int64
	TearDown(ctx context.Context, uid types.UID) error
	RemovePodDir(uid types.UID) error
}

// Cgroups owns each pod's cgroup.
type Cgroups interface {
	Parent(pod *v1.Pod) string
	Ensure(pod *v1.Pod) error
	Lost(pod *v1.Pod) bool
	MemoryUsage(pod *v1.Pod) (int64, error)
	Remove(uid types.UID) error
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
}

// Resources allocates devices, exclusive CPUs and pinned memory. It is nil on a node that has none.
type Resources interface {
	// Needs reports, without I/O, whether Assign must be called for a pod.
	Needs(pod *v1.Pod) bool
	// Assign may be repeated. An error with a Refusal method rejects the pod; any other is retried.
	Assign(ctx context.Context, pod *v1.Pod) error
	// Apply completes the configuration of any container, and Adjust that of a resize.
	Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error
	Adjust(pod *v1.Pod, c *v1.Container, r *rt.LinuxContainerResources)
	// Started is called between the creation of a container and its start.
	Started(ctx context.Context, pod *v1.Pod, c *v1.Container, id string)
	Free(uid types.UID)
}

// Claims prepares the ResourceClaims of pods. It is nil on a node without an API server.
type Claims interface {
	// Prepare's live is true if the pod has a sandbox, and so has seen no reboot since it was last prepared.
	Prepare(ctx context.Context, pod *v1.Pod, live bool) error
	Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error
	Unprepare(ctx context.Context, uid types.UID) error
}
