package volumes

import (
	"context"
	"errors"
	"path/filepath"
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/safepath"
)

// ReadFile reads a file of at most limit bytes, which a pod has written to one of its emptyDir volumes.
// Sync must have set the volumes up. An absolute path starts at the volume.
func (v *Volumes) ReadFile(ctx context.Context, pod *v1.Pod, volume, path string, limit int64) ([]byte, error) {
	s, ready := v.find(pod.UID, volume)
	if ready == nil || !slices.ContainsFunc(pod.Spec.Volumes, func(own v1.Volume) bool { return own.Name == volume && own.EmptyDir != nil }) {
		return nil, errors.New("the volume is not an emptyDir that a container of the pod mounts")
	}
	var data []byte
	if err := s.run(ctx, func() (err error) {
		data, err = safepath.ReadFile(ready.Path, filepath.Join(".", path), limit)
		return err
	}); err != nil {
		return nil, err
	}
	return data, nil
}
