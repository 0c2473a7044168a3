package actions

import (
	"context"
	"errors"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri/images"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// pullErrorShown is how long ErrImagePull stays in the status before ImagePullBackOff follows.
const pullErrorShown = 2 * time.Second

// Pull makes a container's image, and the images of its volumes, present on the node.
type Pull struct {
	Images  Images
	Sandbox *SandboxConfig
	Node    Node
	Events  Events
	// Meter is nil if the runtime cannot tell how far a pull has come.
	Meter PullMeter
}

// Run implements Action.
func (a *Pull) Run(ctx context.Context, r Request) (Update, error) {
	c := r.container()
	pod, _, err := a.Sandbox.resolve(ctx, r, 0)
	if err != nil {
		return nil, err
	}
	sandbox, err := spec.Sandbox(a.Sandbox.NodeSpec(), pod)
	if err != nil {
		return nil, err
	}
	pulling, stop := context.WithCancel(ctx)
	defer stop()
	go a.reportProgress(pulling, r.Pod, c)
	var image *rt.Image
	for _, wanted := range append(volumeImages(r.Pod, c), c) {
		var pulled bool
		image, pulled, err = a.Images.Ensure(ctx, r.Pod, wanted, podspec.Reference(r.Pod, c.Name), sandbox, pod.Handler)
		if failed, ok := errors.AsType[*images.Error](err); ok {
			a.Events.Warning(r.Pod, c.Name, "Failed", "Error: %s", failed.Reason)
			waiting := &WaitingError{failed.Reason, failed.Message, failed.RetryAt}
			if failed.Reason == "ErrImagePull" {
				waiting.RetryAt = time.Now().Add(pullErrorShown)
			}
			return nil, waiting
		} else if err != nil {
			return nil, err
		}
		if pulled {
			a.Node.ImagesChanged()
		}
	}
	return func(m *plan.Memory) { m.Images[c.Name] = plan.Image{Name: r.Image, Info: image} }, nil
}

// volumeImages returns the image volumes that a container mounts, each in the form of a container to pull for.
func volumeImages(pod *v1.Pod, c *v1.Container) (all []*v1.Container) {
	for _, volume := range pod.Spec.Volumes {
		if volume.Image != nil && slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return m.Name == volume.Name }) {
			all = append(all, &v1.Container{Name: c.Name, Image: volume.Image.Reference, ImagePullPolicy: volume.Image.PullPolicy})
		}
	}
	return all
}
