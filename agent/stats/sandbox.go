package stats

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/crio"
)

// crioSandboxName is the container name that CRI-O gives to a sandbox.
const crioSandboxName = "POD"

// sandboxInfo is what the runtime says of a sandbox. CRI promises neither Image nor PID, and CRI-O has neither for a
// sandbox with no process.
type sandboxInfo struct {
	Image   string
	PID     uint64
	attempt uint32
}

// sandboxInfo asks the runtime once for each sandbox. It returns nil if there is no answer.
func (s *Stats) sandboxInfo(ctx context.Context, pod *podCgroups) *sandboxInfo {
	if info := pod.sandboxInfo.Load(); info != nil || pod.sandbox.id == "" {
		return info
	}
	reply, err := s.options.Runtime.PodSandboxStatus(ctx, &rt.PodSandboxStatusRequest{PodSandboxId: pod.sandbox.id, Verbose: true})
	if err != nil {
		return nil
	}
	info := &sandboxInfo{attempt: reply.GetStatus().GetMetadata().GetAttempt()}
	_ = json.Unmarshal([]byte(reply.GetInfo()["info"]), info) // Another runtime may return a different format, or nothing.
	pod.sandboxInfo.Store(info)
	return info
}

// sandboxImage returns the image of all sandboxes. It is never empty, because queries tell a sandbox's series from its
// pod's by this label.
func (s *Stats) sandboxImage(ctx context.Context, pod *podCgroups) string {
	const unnamed = "pause"
	if image := s.pauseImage.Load(); image != nil {
		return *image
	}
	info := s.sandboxInfo(ctx, pod)
	if info == nil {
		return unnamed
	}
	image := cmp.Or(info.Image, unnamed)
	s.pauseImage.Store(&image)
	return image
}

// A namer gives sandboxes and containers the labels that cAdvisor takes from the runtime.
type namer struct {
	*Stats
	isCRIO bool
}

func (s *Stats) namer() namer {
	return namer{s, strings.HasPrefix(s.options.Node().Status.NodeInfo.ContainerRuntimeVersion, crio.Name+"://")}
}

// sandbox returns a pod's sandbox with its name label, which is "" if the sandbox is not to be reported. CRI-O makes a
// cgroup even for a sandbox with no process, to carry the pod's network figures.
func (n namer) sandbox(ctx context.Context, pod *podCgroups, usage *sample) (c containerCgroup, name string) {
	c = pod.sandbox
	if !n.isCRIO && !usage.empty() {
		c.image = n.sandboxImage(ctx, pod)
		return c, c.id
	}
	if !n.isCRIO || usage.Time.IsZero() {
		return c, ""
	}
	info := n.sandboxInfo(ctx, pod)
	if info == nil {
		return c, ""
	}
	c.name, c.image = crioSandboxName, info.Image
	return c, crioName(c.name, pod.pod, info.attempt)
}

// container returns the name label of a running container.
func (n namer) container(pod *podCgroups, c containerCgroup) string {
	if !n.isCRIO {
		return c.id
	}
	return crioName(c.name, pod.pod, uint32(runningInstance(pod.instances, c.name).RestartCount))
}

func crioName(container string, pod *v1.Pod, attempt uint32) string {
	return fmt.Sprintf("k8s_%s_%s_%s_%s_%d", container, pod.Name, pod.Namespace, pod.UID, attempt)
}
