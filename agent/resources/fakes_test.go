package resources

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"keelson/agent/resources/cpus"
	"keelson/agent/resources/memory"
	"keelson/agent/resources/topology"
	"keelson/cri/spec"
)

const gib = 1 << 30

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func recorded(t *testing.T, name string) *topology.Machine {
	t.Helper()
	text, err := os.ReadFile("testdata/" + name + ".txt")
	must(t, err)
	sys := fstest.MapFS{}
	for line := range strings.Lines(string(text)) {
		path, data, _ := strings.Cut(line, "=")
		sys["devices/system/"+path] = &fstest.MapFile{Data: []byte(data)}
	}
	m, err := topology.Read(sys)
	must(t, err)
	return m
}

// regular returns a machine with two threads to a core, numbered as Linux does on x86.
// Each NUMA node has 10Gi, of which 2Gi are huge pages.
func regular(sockets, nodes, caches, cores int) *topology.Machine {
	m := &topology.Machine{}
	for id := range 2 * cores {
		core := id % cores
		m.CPUs = append(m.CPUs, topology.CPU{ID: id, Core: core, Cache: core * caches / cores, Node: core * nodes / cores, Socket: core * sockets / cores})
	}
	for id := range nodes {
		m.Nodes = append(m.Nodes, topology.Node{ID: id, Memory: 10 * gib, HugePages: map[uint64]uint64{gib: 2}})
	}
	return m
}

// podOf makes a Guaranteed pod from containers such as "app 2 1Gi". The names init* and side* give the role.
func podOf(uid string, containers ...string) *v1.Pod {
	pod := &v1.Pod{}
	pod.UID = types.UID(uid)
	for _, text := range containers {
		words := append(strings.Fields(text), "1Mi")
		size := v1.ResourceList{"cpu": resource.MustParse(words[1]), "memory": resource.MustParse(words[2])}
		c := v1.Container{Name: words[0], Resources: v1.ResourceRequirements{Requests: size, Limits: size}}
		switch {
		case strings.HasPrefix(c.Name, "side"):
			c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
			fallthrough
		case strings.HasPrefix(c.Name, "init"):
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		default:
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		}
	}
	return pod
}

// A node fakes the runtime and the pool of pods for a Resources.
type node struct {
	*Resources
	t   *testing.T
	dir string

	mu         sync.Mutex
	containers []*rt.ContainerStatus
	active     []*v1.Pod
	refreshed  []types.UID
}

type setup struct {
	cpus.Settings
	policy   string
	podScope bool
	memory   bool
	devices  Devices
}

func newNode(t *testing.T, m *topology.Machine, s setup) *node {
	t.Helper()
	n := &node{t: t, dir: t.TempDir()}
	n.boot(m, s)
	return n
}

// boot replaces the agent, and keeps the disk and the containers.
func (n *node) boot(m *topology.Machine, s setup) {
	n.t.Helper()
	o := Options{Machine: m, RootDir: n.dir, Runtime: n, Pods: n, PodScope: s.podScope, Devices: cmp.Or[Devices](s.devices, fakeDevice{})}
	s.ReservedCount = max(s.ReservedCount, 1)
	var err error
	o.CPUs, err = cpus.New(m, s.Settings)
	must(n.t, err)
	if s.memory {
		o.Memory, err = memory.New(m, []kubeletv1beta1.MemoryReservation{{Limits: v1.ResourceList{"memory": resource.MustParse("1Gi")}}}, gib)
		must(n.t, err)
	}
	if s.policy != "" {
		o.Topology, err = topology.NewPolicy(s.policy, topology.Options{MaxNodes: 8}, m)
		must(n.t, err)
	}
	n.Resources = New(o)
	must(n.t, n.Restore(n.t.Context()))
}

// run starts the agent's loop. The returned function ends it.
func (n *node) run() (stop func()) {
	ctx, cancel := context.WithCancel(n.t.Context())
	done := make(chan error)
	go func() { done <- n.Run(ctx) }()
	return func() { cancel(); must(n.t, <-done) }
}

// admit returns the reason of an admission error, or the text of any other error.
func (n *node) admit(pod *v1.Pod) string {
	n.mu.Lock()
	n.active = append(n.active, pod)
	n.mu.Unlock()
	switch err := n.Assign(n.t.Context(), pod).(type) {
	case nil:
		return ""
	case *topology.AdmissionError:
		return err.Reason
	default:
		return err.Error()
	}
}

func (n *node) held(uid, container string) string {
	return n.options.CPUs.Assigned(types.UID(uid), container).String()
}

func (n *node) memory(uid types.UID, container string) []*podresourcesapi.ContainerMemory {
	_, pinned := n.Held(uid, container)
	return pinned
}

// create makes a pod's first app container, and leaves it to be started.
func (n *node) create(pod *v1.Pod) *rt.ContainerStatus {
	n.t.Helper()
	c := &pod.Spec.Containers[0]
	config := &rt.ContainerConfig{Linux: &rt.LinuxContainerConfig{Resources: spec.Resources(spec.Node{CPUCFSQuota: true}, pod, c)}}
	must(n.t, n.Apply(n.t.Context(), pod, c, config))
	return &rt.ContainerStatus{
		Id: string(pod.UID), Metadata: &rt.ContainerMetadata{Name: c.Name}, Labels: map[string]string{spec.LabelPodUID: string(pod.UID)},
		Resources: &rt.ContainerResources{Linux: config.GetLinux().GetResources()},
	}
}

func (n *node) add(c *rt.ContainerStatus, state rt.ContainerState) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if c.State = state; !slices.Contains(n.containers, c) {
		n.containers = append(n.containers, c)
	}
}

func (n *node) start(pod *v1.Pod) *rt.ContainerStatus {
	n.t.Helper()
	same(n.t, "admission of "+string(pod.UID), n.admit(pod), "")
	c := n.create(pod)
	n.add(c, rt.ContainerState_CONTAINER_RUNNING)
	return c
}

func (n *node) cpusOf(c *rt.ContainerStatus) string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return c.GetResources().GetLinux().GetCpusetCpus()
}

func (n *node) Active() []*v1.Pod {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.active)
}

func (n *node) Refresh(uid types.UID) { n.refreshed = append(n.refreshed, uid) }

func (n *node) ListContainers(context.Context, *rt.ListContainersRequest, ...grpc.CallOption) (*rt.ListContainersResponse, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	reply := &rt.ListContainersResponse{}
	for _, c := range n.containers {
		reply.Containers = append(reply.Containers, &rt.Container{Id: c.GetId(), Metadata: c.GetMetadata(), Labels: c.GetLabels(), State: c.GetState()})
	}
	return reply, nil
}

func (n *node) ContainerStatus(_ context.Context, r *rt.ContainerStatusRequest, _ ...grpc.CallOption) (*rt.ContainerStatusResponse, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, c := range n.containers {
		if c.GetId() == r.GetContainerId() {
			return &rt.ContainerStatusResponse{Status: c}, nil
		}
	}
	return nil, fmt.Errorf("no container %s", r.GetContainerId())
}

func (n *node) UpdateContainerResources(ctx context.Context, r *rt.UpdateContainerResourcesRequest, _ ...grpc.CallOption) (*rt.UpdateContainerResourcesResponse, error) {
	reply, err := n.ContainerStatus(ctx, &rt.ContainerStatusRequest{ContainerId: r.GetContainerId()})
	if err == nil {
		n.mu.Lock()
		defer n.mu.Unlock()
		reply.Status.Resources.Linux.CpusetCpus = r.GetLinux().GetCpusetCpus()
	}
	return &rt.UpdateContainerResourcesResponse{}, err
}

// A fakeDevice is a device on NUMA node 1, for pods whose UID begins with gpu. Its plugin answers when answer is closed.
type fakeDevice struct {
	answer chan struct{}
}

func (fakeDevice) Needs(pod *v1.Pod) bool { return strings.HasPrefix(string(pod.UID), "gpu") }
func (fakeDevice) Ready(*v1.Pod) error    { return nil }
func (fakeDevice) Free(types.UID)         {}
func (fakeDevice) Pods() []types.UID      { return nil }
func (fakeDevice) Hints(*v1.Pod, *v1.Container) map[string][]topology.Hint {
	return map[string][]topology.Hint{"example.com/gpu": {{Nodes: 2, Preferred: true}, {Nodes: 3}}}
}

func (fakeDevice) Apply(context.Context, *v1.Pod, *v1.Container, *rt.ContainerConfig) error {
	return nil
}

func (c fakeDevice) Allocate(context.Context, *v1.Pod, *v1.Container, topology.Hint) error {
	<-c.answer
	return nil
}

// An unavailableDevice cannot be allocated: a pod holds it, or its plugin disconnects during the call.
type unavailableDevice struct {
	fakeDevice
	holders      []types.UID
	leaves, left bool
}

func (l *unavailableDevice) Pods() []types.UID { return l.holders }

func (l *unavailableDevice) Ready(*v1.Pod) error {
	if l.left {
		return errors.New("waiting for the plugin")
	}
	return nil
}

func (l *unavailableDevice) Hints(*v1.Pod, *v1.Container) map[string][]topology.Hint {
	l.left = l.leaves
	return map[string][]topology.Hint{"example.com/gpu": {}}
}
