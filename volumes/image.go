package volumes

import (
	"context"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A FindImage returns the runtime's name for the image of a volume, which is pulled with
// the images of the containers that mount it. It is asked at each start of one.
// Image volumes leave nothing on disk: the runtime mounts them.
type FindImage func(ctx context.Context, pod *v1.Pod, source *v1.ImageVolumeSource) (*rt.ImageSpec, error)

func (v *Volumes) setUpImage(_ context.Context, r request) (*mountedVolume, error) {
	if v.findImage == nil {
		return nil, unsupportedError("image")
	}
	return &mountedVolume{name: r.volume.Name, image: r.volume.Image, readOnly: true}, nil
}
