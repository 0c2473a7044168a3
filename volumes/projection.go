package volumes

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

const (
	// reconstructWait is how long to wait for the API before using files that an earlier run left. They may be old,
	// or truncated by a power failure, so this is a whole request timeout: after a boot, all pods ask at once.
	reconstructWait = 15 * time.Second
	// refreshWait is how long a refresh waits for the API. It is short, because a late answer wakes the pod's worker.
	refreshWait = 50 * time.Millisecond
	// staleRetry is when a refresh that failed is tried again.
	staleRetry = 10 * time.Second
)

// contents describes the files in a projection.
type contents struct {
	// files generates the files. They are not kept in memory, because all pods share the API objects
	// that they come from, however many keys those have.
	files func() (payload, error)
	// fetched has one entry for each source. It is nil until they have been read in this run.
	fetched     []fetched
	mountPoints []string
	group       *int64
	refreshAt   time.Time
	// lastWarning is the last error reported in an event, so that it is not repeated.
	lastWarning string
}

func (c *contents) tree() (fileTree, error) {
	files, err := c.files()
	return fileTree{files, c.mountPoints, c.group}, err
}

// A projection is the common form of configMap, secret, downwardAPI and projected volumes.
type projection struct {
	plugin pluginName
	medium v1.StorageMedium
	// sourcesPath prefixes the JSON path of a source's field, to make it relative to the volume.
	sourcesPath string
	sources     []v1.VolumeProjection
	defaultMode *int32
	defaultUser *int64
}

// projectionOf returns the zero projection for a volume whose files are not generated from API objects.
func projectionOf(volume *v1.Volume) (p projection) {
	if k := kindOf(&volume.VolumeSource); k.projection != nil {
		p = k.projection(volume)
		p.plugin = k.plugin
	}
	return p
}

func configMapProjection(volume *v1.Volume) projection {
	c := volume.ConfigMap
	source := &v1.ConfigMapProjection{LocalObjectReference: c.LocalObjectReference, Items: c.Items, Optional: c.Optional}
	return projection{sources: []v1.VolumeProjection{{ConfigMap: source}}, defaultMode: c.DefaultMode, defaultUser: c.DefaultUser}
}

func secretProjection(volume *v1.Volume) projection {
	s := volume.Secret
	source := &v1.SecretProjection{LocalObjectReference: v1.LocalObjectReference{Name: s.SecretName}, Items: s.Items, Optional: s.Optional}
	return projection{medium: v1.StorageMediumMemory, sources: []v1.VolumeProjection{{Secret: source}}, defaultMode: s.DefaultMode, defaultUser: s.DefaultUser}
}

func downwardProjection(volume *v1.Volume) projection {
	d := volume.DownwardAPI
	source := &v1.DownwardAPIProjection{Items: d.Items}
	return projection{medium: v1.StorageMediumMemory, sources: []v1.VolumeProjection{{DownwardAPI: source}}, defaultMode: d.DefaultMode, defaultUser: d.DefaultUser}
}

func combinedProjection(volume *v1.Volume) projection {
	p := volume.Projected
	return projection{medium: v1.StorageMediumMemory, sourcesPath: "projected.sources.", sources: p.Sources, defaultMode: p.DefaultMode, defaultUser: p.DefaultUser}
}

// setUpProjection writes a projection's files. If a source is deleted or cannot be read, the volume keeps the
// files that it has, so containers can still start. It fails only if there are no such files, or a write fails.
func (v *Volumes) setUpProjection(ctx context.Context, r request) (*mountedVolume, error) {
	p := projectionOf(r.volume)
	dir := v.layout.volume(r.pod.UID, p.plugin, r.volume.Name)
	var previous contents
	var wait time.Duration
	if r.previous != nil {
		previous, wait = *r.previous.contents, refreshWait
	} else if exists(filepath.Join(dir, dataLink)) {
		wait = reconstructWait
	}
	fetchCtx := ctx
	if wait > 0 {
		var cancel context.CancelFunc
		fetchCtx, cancel = context.WithTimeout(ctx, wait)
		defer cancel()
	}
	fresh, err := v.fetchContents(fetchCtx, r, p, previous.fetched)
	var ready *mountedVolume
	if err == nil {
		ready, err = v.writeProjection(ctx, r, p, fresh)
	}
	if err == nil || wait == 0 || ctx.Err() != nil {
		return ready, err
	}

	kept := previous
	kept.refreshAt = time.Now().Add(staleRetry)
	var unusable error
	if r.previous == nil {
		kept.files, unusable = readExistingFiles(dir, p)
	}
	if unusable == nil {
		ready, unusable = v.writeProjection(ctx, r, p, kept)
	}
	if unusable != nil {
		return nil, fmt.Errorf("%w; and its earlier files cannot be used: %w", err, unusable)
	}
	if !errors.Is(err, context.DeadlineExceeded) && err.Error() != previous.lastWarning {
		ready.contents.lastWarning = err.Error()
		v.warn(r.pod, "FailedMount", fmt.Sprintf("refresh volume %q, which keeps its files: %v", r.volume.Name, err))
	}
	return ready, nil
}

// writeProjection makes a volume hold these contents. It writes nothing if the volume already does.
func (v *Volumes) writeProjection(ctx context.Context, r request, p projection, c contents) (*mountedVolume, error) {
	defer r.state.acquireDisk()()
	c.mountPoints, c.group = nestedMountPoints(r.pod, r.volume.Name), fsGroup(r.pod)
	t, err := c.tree()
	if err != nil {
		return nil, err
	}
	ready, err := v.ensureEmptyDir(ctx, r, p.plugin, &v1.EmptyDirVolumeSource{Medium: p.medium})
	if err != nil {
		return nil, err
	}
	ready.ReadOnly, ready.contents = true, &c
	if !t.matches(ready.Path, noWatch) {
		// The next check adds watches for the new version directory.
		defer v.checkSoon(r.state)
		err := writeTree(ctx, ready.Path, t, func(version string) error { return v.applyFSGroup(ctx, r.pod, version, readOnly) })
		if err != nil || !t.matches(ready.Path, noWatch) {
			r.state.failedWrites.Add(1)
			return ready, err
		}
	}
	r.state.failedWrites.Store(0)
	return ready, nil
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
