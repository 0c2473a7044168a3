// Package progress measures the progress of an image pull. CRI has no call for that, so it uses containerd's
// content API.
package progress

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	content "github.com/containerd/containerd/api/services/content/v1"
	"github.com/distribution/reference"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// maxManifest is the manifest size that the OCI distribution spec expects registries to accept.
const maxManifest = 4 << 20

// A Reader reads pull progress from containerd's content store.
type Reader struct{ store content.ContentClient }

// New takes the connection to the runtime's image service.
func New(connection grpc.ClientConnInterface) *Reader {
	return &Reader{content.NewContentClient(connection)}
}

type blob struct {
	Digest string
	Size   int64
}

// Measure returns the bytes of an image's layers that the node has, and their total.
// The total is zero if none of them is being downloaded.
func (m *Reader) Measure(ctx context.Context, image string) (have, total int64, _ error) {
	name, err := reference.ParseNormalizedNamed(image)
	if err != nil {
		return 0, 0, err
	}
	ctx, cancel := context.WithCancel(metadata.AppendToOutgoingContext(ctx, "containerd-namespace", "k8s.io"))
	defer cancel()
	active, err := m.store.ListStatuses(ctx, &content.ListStatusesRequest{})
	if err != nil || len(active.GetStatuses()) == 0 {
		return 0, 0, err
	}
	// A download is named for its kind and digest, as in layer-sha256:1234.
	written := map[string]int64{}
	for _, status := range active.GetStatuses() {
		_, digest, _ := strings.Cut(status.GetRef(), "-")
		written[digest] = status.GetOffset()
	}
	downloading := func(layer blob) bool { _, is := written[layer.Digest]; return is }

	manifests, err := m.manifests(ctx, name)
	if err != nil {
		return 0, 0, err
	}
	for _, manifest := range manifests {
		layers, err := m.layers(ctx, manifest.GetDigest())
		if err != nil {
			return 0, 0, err
		} else if !slices.ContainsFunc(layers, downloading) {
			continue
		}
		for _, layer := range layers {
			total += layer.Size
			if _, err := m.store.Info(ctx, &content.InfoRequest{Digest: layer.Digest}); err == nil {
				have += layer.Size
			} else {
				have += min(written[layer.Digest], layer.Size)
			}
		}
		break
	}
	return have, total, nil
}

// manifests returns the stored manifests that came from an image's repository, newest first.
func (m *Reader) manifests(ctx context.Context, name reference.Named) ([]*content.Info, error) {
	host, _, _ := strings.Cut(reference.Domain(name), ":")
	source := "containerd.io/distribution.source." + host
	stream, err := m.store.List(ctx, &content.ListContentRequest{Filters: []string{
		fmt.Sprintf(`labels.%q,labels."containerd.io/gc.ref.content.config"`, source),
	}})
	var found []*content.Info
	for err == nil {
		var page *content.ListContentResponse
		page, err = stream.Recv()
		for _, info := range page.GetInfo() {
			if info.GetSize() <= maxManifest && slices.Contains(strings.Split(info.GetLabels()[source], ","), reference.Path(name)) {
				found = append(found, info)
			}
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	slices.SortFunc(found, func(a, b *content.Info) int { return b.GetCreatedAt().AsTime().Compare(a.GetCreatedAt().AsTime()) })
	return found, nil
}

func (m *Reader) layers(ctx context.Context, digest string) ([]blob, error) {
	stream, err := m.store.Read(ctx, &content.ReadContentRequest{Digest: digest})
	var text []byte
	for err == nil {
		var part *content.ReadContentResponse
		part, err = stream.Recv()
		text = append(text, part.GetData()...)
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	var manifest struct{ Layers []blob }
	err = json.Unmarshal(text, &manifest)
	return manifest.Layers, err
}
