package volumes

import (
	"context"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/steps"
)

// A Pull makes sure, by the source's pull policy, that the runtime has an image, and returns its name there.
type Pull func(ctx context.Context, pod *v1.Pod, source *v1.ImageVolumeSource) (*rt.ImageSpec, error)

// WithImages turns image volumes on, before the first Sync.
func (v *Volumes) WithImages(pull Pull) { v.pull = pull }

// setUpImage leaves nothing on disk: the runtime mounts the image for each container.
func (v *Volumes) setUpImage(ctx context.Context, r request) (*prepared, error) {
	steps.Report(ctx, "pulling image %q", r.volume.Image.Reference)
	image, err := v.pull(ctx, r.pod, r.volume.Image)
	if err != nil {
		return nil, err
	}
	return &prepared{name: r.volume.Name, image: image, readOnly: true}, nil
}
