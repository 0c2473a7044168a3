package images

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// An unusedImage is neither pinned nor referenced by a container.
type unusedImage struct {
	*rt.Image
	imageUsage
}

// unusedImages lists the unused images, least recently used first. It also updates the usage and pull records.
func (c *Collector) unusedImages(ctx context.Context) ([]unusedImage, error) {
	now := time.Now()
	images, err := c.Runtime.ListImages(ctx, &rt.ListImagesRequest{})
	if err != nil {
		return nil, fmt.Errorf("list images: %w", err)
	}
	containers, err := c.Runtime.ListContainers(ctx, &rt.ListContainersRequest{})
	if err != nil {
		return nil, fmt.Errorf("list containers: %w", err)
	}
	c.records.prune(images.GetImages(), now)
	referenced, mounting := sets.New[string](), map[string]bool{}
	for _, pod := range c.Active() {
		mounting[string(pod.UID)] = hasImageVolume(pod)
	}
	for _, container := range containers.GetContainers() {
		referenced.Insert(imageRefs(container)...)
		// A volume's name does not protect the image that it has mounted, once its tag has moved to another.
		if mounting[container.GetLabels()[spec.LabelPodUID]] {
			mounted, err := mountedImages(ctx, c.Runtime, container)
			if err != nil {
				slog.Warn("Image collection goes on without knowing a container's image volumes", "container", container.GetId(), "err", err)
			}
			referenced.Insert(mounted...)
		}
	}
	var unused []unusedImage
	present := map[string]bool{}
	for _, image := range images.GetImages() {
		id := image.GetId()
		present[id] = true
		inUse := referenced.Has(id) || referenced.HasAny(image.GetRepoDigests()...)
		if record := c.usage.observe(id, inUse, now); !inUse && !image.GetPinned() {
			unused = append(unused, unusedImage{image, record})
		}
	}
	c.usage.forget(func(id string, record imageUsage) bool { return !present[id] && record.firstSeen.Before(now) })
	slices.SortFunc(unused, func(a, b unusedImage) int {
		return cmp.Or(a.lastUsed.Compare(b.lastUsed), a.firstSeen.Compare(b.firstSeen), cmp.Compare(a.GetId(), b.GetId()))
	})
	return unused, nil
}

func hasImageVolume(pod *v1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(v v1.Volume) bool { return v.Image != nil })
}

// mountedImages returns the references of the images that a container has as volumes.
func mountedImages(ctx context.Context, runtime Runtime, c *rt.Container) (refs []string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, imageCallTimeout)
	defer cancel()
	reply, err := runtime.ContainerStatus(ctx, &rt.ContainerStatusRequest{ContainerId: c.GetId()})
	for _, mount := range reply.GetStatus().GetMounts() {
		if ref := mount.GetImage().GetImage(); ref != "" {
			refs = append(refs, ref)
		}
	}
	return refs, err
}

// requiredImages caches, for one pass, the IDs of the sandbox image and of the images in active pods' specs.
type requiredImages struct {
	resolved, ids map[string]bool
	// unresolved are the names for which ImageStatus failed or timed out.
	unresolved []name
}

// isRequired reports whether an active pod or the sandbox needs an image. It is called just before each
// removal, to see pods that have only just arrived. The runtime resolves the names, since only it knows the
// registry of a short name.
func (c *Collector) isRequired(ctx context.Context, required *requiredImages, image *rt.Image) (bool, error) {
	var names []string
	if required.resolved == nil {
		status, err := c.Runtime.Status(ctx, &rt.StatusRequest{Verbose: true})
		if err != nil {
			return false, fmt.Errorf("ask the runtime for its sandbox image: %w", err)
		}
		// A runtime that does not report its sandbox image here pins it instead.
		var config struct{ SandboxImage string }
		_ = json.Unmarshal([]byte(status.GetInfo()["config"]), &config)
		required.resolved, required.ids, names = map[string]bool{}, map[string]bool{}, []string{config.SandboxImage}
	}
	for _, pod := range c.Active() {
		for container := range podspec.Containers(pod) {
			names = append(names, container.Image)
		}
		for _, volume := range pod.Spec.Volumes {
			if volume.Image != nil {
				names = append(names, volume.Image.Reference)
			}
		}
	}
	slices.Sort(names)
	names = slices.DeleteFunc(slices.Compact(names), func(text string) bool { return required.resolved[text] })
	c.resolve(ctx, required, names)
	// An unresolved name keeps only the images that are listed under it.
	return required.ids[image.GetId()] || slices.ContainsFunc(required.unresolved, func(n name) bool {
		return slices.ContainsFunc(namesOf(image), n.mayResolveTo) || n.isID() && strings.HasPrefix(image.GetId(), n.tagged)
	}), ctx.Err()
}

// resolve inspects the names concurrently under one deadline, so that many hung calls cost no more time than one.
func (c *Collector) resolve(ctx context.Context, required *requiredImages, names []string) {
	ctx, cancel := context.WithTimeout(ctx, imageCallTimeout)
	defer cancel()
	var mu sync.Mutex
	var calls errgroup.Group
	calls.SetLimit(maxInspections)
	for _, text := range names {
		name, invalid := parseName(text)
		if invalid != nil {
			continue
		}
		calls.Go(func() error {
			reply, err := c.Runtime.ImageStatus(ctx, &rt.ImageStatusRequest{Image: &rt.ImageSpec{Image: name.tagged}})
			mu.Lock()
			defer mu.Unlock()
			// An absent image is inspected again next time: its pull may resolve to an image that is present under another name.
			if image := reply.GetImage(); image != nil {
				required.resolved[text], required.ids[image.GetId()] = true, true
			} else if err != nil {
				required.resolved[text], required.unresolved = true, append(required.unresolved, name)
				return fmt.Errorf("inspect image %q: %w", text, err)
			}
			return nil
		})
	}
	if err := calls.Wait(); err != nil {
		slog.Warn("Image collection goes on without the runtime's word on some names", "err", err)
	}
}

// A usageTracker holds, by image ID, when each image was first seen and last used. It is not checkpointed.
type usageTracker struct {
	mu     sync.Mutex
	images map[string]imageUsage
}

type imageUsage struct {
	firstSeen time.Time
	// lastUsed is zero for an image that has not been used.
	lastUsed time.Time
}

// observe records that an image exists and, if inUse, that it is used now.
func (u *usageTracker) observe(id string, inUse bool, now time.Time) imageUsage {
	u.mu.Lock()
	defer u.mu.Unlock()
	record, known := u.images[id]
	if !known {
		record.firstSeen = now
	}
	if inUse {
		record.lastUsed = now
	}
	u.images[id] = record
	return record
}

func (u *usageTracker) forget(gone func(id string, record imageUsage) bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	maps.DeleteFunc(u.images, gone)
}
