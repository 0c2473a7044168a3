package volumes

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
	"keelson/internal/safepath"
)

// A volume that already has files waits little for the API, since the pod is woken
// when an answer comes. Files found on disk may be old, or cut short by a power
// failure, so they wait as long as a request may take: after a boot, all pods ask at once.
const (
	adoptionWait = 15 * time.Second
	refreshWait  = 50 * time.Millisecond
	// staleRetry is when a refresh that failed is tried again.
	staleRetry = 10 * time.Second
)

// contents is what is known of the files in a projected volume.
type contents struct {
	// files were last written. They are nil if the files were only found on disk.
	files       payload
	mountPoints []string
	refreshAt   time.Time
	// trouble is the reason last reported for the files being out of date.
	trouble string
}

// A projection is the common form of ConfigMap, Secret, downwardAPI and projected volumes.
type projection struct {
	kind        kind
	medium      v1.StorageMedium
	sources     []v1.VolumeProjection
	defaultMode *int32
}

func projectionOf(volume *v1.Volume) projection {
	switch {
	case volume.ConfigMap != nil:
		c := volume.ConfigMap
		source := &v1.ConfigMapProjection{LocalObjectReference: c.LocalObjectReference, Items: c.Items, Optional: c.Optional}
		return projection{kindConfigMap, v1.StorageMediumDefault, []v1.VolumeProjection{{ConfigMap: source}}, c.DefaultMode}
	case volume.Secret != nil:
		s := volume.Secret
		source := &v1.SecretProjection{LocalObjectReference: v1.LocalObjectReference{Name: s.SecretName}, Items: s.Items, Optional: s.Optional}
		return projection{kindSecret, v1.StorageMediumMemory, []v1.VolumeProjection{{Secret: source}}, s.DefaultMode}
	case volume.DownwardAPI != nil:
		source := &v1.DownwardAPIProjection{Items: volume.DownwardAPI.Items}
		return projection{kindDownwardAPI, v1.StorageMediumMemory, []v1.VolumeProjection{{DownwardAPI: source}}, volume.DownwardAPI.DefaultMode}
	default:
		return projection{kindProjected, v1.StorageMediumMemory, volume.Projected.Sources, volume.Projected.DefaultMode}
	}
}

// setUpProjection fails only while a volume has no files. After that, a source that
// is gone or out of reach leaves them as they are, and containers can still start.
func (v *Volumes) setUpProjection(ctx context.Context, r request) (*prepared, error) {
	p := projectionOf(r.volume)
	dir := v.layout.volume(r.pod.UID, p.kind, r.volume.Name)
	var before contents
	var wait time.Duration
	if r.before != nil {
		before, wait = *r.before.contents, refreshWait
	} else if exists(filepath.Join(dir, dataLink)) {
		wait = adoptionWait
	}
	hasFiles := wait > 0

	after, err := v.refresh(ctx, r, p, dir, before, wait)
	if err != nil && !hasFiles {
		return nil, err
	} else if err != nil {
		after = before
		after.refreshAt = time.Now().Add(staleRetry)
		if !errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil && err.Error() != before.trouble {
			after.trouble = err.Error()
			v.warn(r.pod, "FailedMount", fmt.Sprintf("refresh volume %q, which keeps its files: %v", r.volume.Name, err))
		}
	}
	ready := scratch(r.volume.Name, dir, p.medium)
	ready.readOnly, ready.contents = true, &after
	return ready, nil
}

func (v *Volumes) refresh(ctx context.Context, r request, p projection, dir string, before contents, wait time.Duration) (contents, error) {
	reading := ctx
	if wait > 0 {
		var cancel context.CancelFunc
		reading, cancel = context.WithTimeout(ctx, wait)
		defer cancel()
	}
	files, refreshAt, err := v.collect(reading, r.pod, p)
	if err != nil {
		return contents{}, err
	}
	after := contents{files: files, mountPoints: nestedMountPoints(r.pod, r.volume.Name), refreshAt: refreshAt}
	if before.files != nil && maps.EqualFunc(before.files, files, file.equal) && slices.Equal(before.mountPoints, after.mountPoints) {
		return after, nil
	}
	if err := v.makeScratch(ctx, r.pod, dir, "wrapped_"+r.volume.Name, &v1.EmptyDirVolumeSource{Medium: p.medium}); err != nil {
		return contents{}, err
	}
	if err := makeMountPoints(dir, after.mountPoints); err != nil {
		return contents{}, err
	}
	return after, publish(ctx, dir, files, func(version string) error { return v.applyFSGroup(ctx, r.pod, version, readOnly) })
}

// nestedMountPoints returns the paths in a volume at which containers mount other
// volumes. The runtime cannot make them itself, since the volume is read-only.
func nestedMountPoints(pod *v1.Pod, name string) []string {
	var nested []string
	for c := range podspec.Containers(pod) {
		for _, outer := range c.VolumeMounts {
			if outer.Name != name || outer.SubPath != "" || outer.SubPathExpr != "" {
				continue
			}
			for _, inner := range c.VolumeMounts {
				if path, ok := strings.CutPrefix(filepath.Join("/", inner.MountPath), filepath.Join("/", outer.MountPath)+"/"); ok {
					nested = append(nested, path)
				}
			}
		}
	}
	return nested
}

func makeMountPoints(dir string, paths []string) error {
	root, err := safepath.Pin(dir)
	if err != nil {
		return err
	}
	defer discard(root)
	for _, path := range paths {
		if err := safepath.MkdirAll(root, path, 0o755); err != nil {
			return fmt.Errorf("make the mount point of a nested volume: %w", err)
		}
	}
	return nil
}

// discard closes a file that nothing was written to.
func discard(file *os.File) { _ = file.Close() }
