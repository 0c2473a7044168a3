package images

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

// A spare is an image that is not pinned, and that no container has.
type spare struct {
	*rt.Image
	use
}

// idleSince is when the image was last needed, or else first seen.
func (s spare) idleSince() time.Time { return cmp.Or(s.lastUsed, s.firstSeen) }

// spares returns those images, the least recently used first.
func (c *Collector) spares(ctx context.Context) ([]spare, error) {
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
	held := map[string]bool{}
	for _, container := range containers.GetContainers() {
		for _, ref := range imageRefs(container) {
			held[ref] = true
		}
	}
	var spares []spare
	present := map[string]bool{}
	for _, image := range images.GetImages() {
		id := image.GetId()
		present[id] = true
		needed := held[id] || slices.ContainsFunc(image.GetRepoDigests(), func(digest string) bool { return held[digest] })
		if record := c.uses.note(id, needed, now); !needed && !image.GetPinned() {
			spares = append(spares, spare{image, record})
		}
	}
	c.uses.forget(func(id string, record use) bool { return !present[id] && record.firstSeen.Before(now) })
	slices.SortFunc(spares, func(a, b spare) int {
		return cmp.Or(a.lastUsed.Compare(b.lastUsed), a.firstSeen.Compare(b.firstSeen), cmp.Compare(a.GetId(), b.GetId()))
	})
	return spares, nil
}

// wanted holds, for one pass, the IDs of the images that pods and sandboxes name.
type wanted struct {
	asked, ids map[string]bool
	// unresolved are the names for which the runtime had an error, or no answer in time.
	unresolved []name
}

// isWanted is asked just before each removal, so that it knows of a pod that has only now arrived.
// The runtime resolves the names, since only it knows what a short one means.
func (c *Collector) isWanted(ctx context.Context, w *wanted, image *rt.Image) (bool, error) {
	var names []string
	if w.asked == nil {
		status, err := c.Runtime.Status(ctx, &rt.StatusRequest{Verbose: true})
		if err != nil {
			return false, fmt.Errorf("ask the runtime for its sandbox image: %w", err)
		}
		// A runtime that does not say so here pins the image.
		var config struct{ SandboxImage string }
		_ = json.Unmarshal([]byte(status.GetInfo()["config"]), &config)
		w.asked, w.ids, names = map[string]bool{}, map[string]bool{}, []string{config.SandboxImage}
	}
	for _, pod := range c.Active() {
		names = append(names, namedBy(pod)...)
	}
	slices.Sort(names)
	names = slices.DeleteFunc(slices.Compact(names), func(text string) bool { return w.asked[text] })
	c.resolve(ctx, w, names)
	// An unresolved name keeps only the images that are listed under it.
	return w.ids[image.GetId()] || slices.ContainsFunc(w.unresolved, func(n name) bool {
		return slices.ContainsFunc(namesOf(image), n.mayBe) || n.isID() && strings.HasPrefix(image.GetId(), n.tagged)
	}), ctx.Err()
}

// resolve asks for the names side by side and under one deadline, so that those which hang cost no more than one does.
func (c *Collector) resolve(ctx context.Context, w *wanted, names []string) {
	ctx, cancel := context.WithTimeout(ctx, callPatience)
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
			// One that is absent is being pulled, and may yet turn out to be an image that is here under another name.
			if image := reply.GetImage(); image != nil {
				w.asked[text], w.ids[image.GetId()] = true, true
			} else if err != nil {
				w.asked[text], w.unresolved = true, append(w.unresolved, name)
				return fmt.Errorf("inspect image %q: %w", text, err)
			}
			return nil
		})
	}
	if err := calls.Wait(); err != nil {
		slog.Warn("Image collection goes on without the runtime's word on some names", "err", err)
	}
}

func namedBy(pod *v1.Pod) (names []string) {
	for container := range podspec.Containers(pod) {
		names = append(names, container.Image)
	}
	for _, volume := range pod.Spec.Volumes {
		if volume.Image != nil {
			names = append(names, volume.Image.Reference)
		}
	}
	return names
}
