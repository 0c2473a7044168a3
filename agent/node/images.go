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
	// imagePollInterval bounds the time to notice an image that another program has pulled or removed.
	imagePollInterval = time.Minute
	// minImageListInterval coalesces a burst of pulls into one Node update.
	minImageListInterval = 2 * time.Second
)

// pollImages keeps the list for status.images up to date.
func (n *Node) pollImages(ctx context.Context) {
	if !n.runtimeSeen.Wait(ctx) {
		return
	}
	for {
		call, cancel := context.WithTimeout(ctx, n.cfg.RuntimeRequestTimeout.Duration)
		reply, err := n.runtime.ListImages(call, &rt.ListImagesRequest{})
		cancel()
		if err == nil {
			images := largestImages(reply.Images, int(*n.cfg.NodeStatusMaxImages))
			n.update(func(local *localState) { local.images = images })
		} else {
			slog.Debug("Cannot list images for the Node's status", "err", err)
		}
		if !wake.Sleep(ctx, minImageListInterval, nil) || !wake.Sleep(ctx, imagePollInterval, n.wakeImages) {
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
