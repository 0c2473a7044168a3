package node

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/wake"
)

const (
	maxNamesPerImage = 5
	// imagePoll finds images that came or went without Keelson's help.
	imagePoll = time.Minute
	// imageSpacing makes one Node update of a burst of pulls.
	imageSpacing = 2 * time.Second
)

func (n *Node) followImages(ctx context.Context) {
	if !n.runtimeSeen.wait(ctx) {
		return
	}
	for {
		call, cancel := context.WithTimeout(ctx, n.cfg.RuntimeRequestTimeout.Duration)
		reply, err := n.runtime.ListImages(call, &rt.ListImagesRequest{})
		cancel()
		if err == nil {
			images := largestImages(reply.Images, int(*n.cfg.NodeStatusMaxImages))
			n.update(func(f *facts) { f.images = images })
		} else {
			slog.Debug("Cannot list images for the Node's status", "err", err)
		}
		if !wake.Sleep(ctx, imageSpacing, nil) || !wake.Sleep(ctx, imagePoll, n.listImages) {
			return
		}
	}
}

// largestImages returns up to limit images, or all if it is negative, in an order
// that does not depend on the runtime's. The result is never nil.
func largestImages(listed []*rt.Image, limit int) []v1.ContainerImage {
	listed = slices.SortedFunc(slices.Values(listed), func(a, b *rt.Image) int {
		return cmp.Or(cmp.Compare(b.Size, a.Size), strings.Compare(a.Id, b.Id))
	})
	if limit >= 0 {
		listed = listed[:min(limit, len(listed))]
	}
	images := make([]v1.ContainerImage, 0, len(listed))
	for _, image := range listed {
		names := slices.Concat(slices.Sorted(slices.Values(image.RepoDigests)), slices.Sorted(slices.Values(image.RepoTags)))
		images = append(images, v1.ContainerImage{Names: names[:min(maxNamesPerImage, len(names))], SizeBytes: int64(image.Size)})
	}
	return images
}
