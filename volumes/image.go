package volumes

import (
	"context"
	"errors"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A FindImage returns the runtime's reference to the image of an image volume. It is called each
// time a container that mounts the volume starts; the image is pulled along with that container's
// own. The runtime mounts the image, so the volume leaves nothing in the pod's directory.
type FindImage func(ctx context.Context, pod *v1.Pod, source *v1.ImageVolumeSource) (*rt.ImageSpec, error)

func (v *Volumes) setUpImage(_ context.Context, r request) (*mountedVolume, error) {
	if v.options.FindImage == nil {
		return nil, unsupportedError("image")
	}
	if v.options.Gates.TurnedOff("ImageVolume") {
		return nil, errors.New("this node's featureGates turn ImageVolume off")
	}
	return &mountedVolume{Name: r.volume.Name, image: r.volume.Image, ReadOnly: true}, nil
}
