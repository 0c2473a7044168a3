package progress

import (
	"context"
	"errors"
	"io"
	"testing"

	content "github.com/containerd/containerd/api/services/content/v1"
	"google.golang.org/grpc"
)

// store has the manifest of library/app, all of its layer a, and what is being written.
type store struct {
	content.ContentClient
	writing []*content.Status
}

type once[T any] struct {
	grpc.ClientStream
	message *T
}

func (o *once[T]) Recv() (message *T, _ error) {
	if message, o.message = o.message, nil; message == nil {
		return nil, io.EOF
	}
	return message, nil
}

func (s store) ListStatuses(context.Context, *content.ListStatusesRequest, ...grpc.CallOption) (*content.ListStatusesResponse, error) {
	return &content.ListStatusesResponse{Statuses: s.writing}, nil
}

func (store) List(context.Context, *content.ListContentRequest, ...grpc.CallOption) (content.Content_ListClient, error) {
	return &once[content.ListContentResponse]{message: &content.ListContentResponse{Info: []*content.Info{
		{Labels: map[string]string{"containerd.io/distribution.source.docker.io": "library/old,library/app"}},
	}}}, nil
}

func (store) Read(context.Context, *content.ReadContentRequest, ...grpc.CallOption) (content.Content_ReadClient, error) {
	return &once[content.ReadContentResponse]{message: &content.ReadContentResponse{
		Data: []byte(`{"layers": [{"digest": "sha256:a", "size": 100}, {"digest": "sha256:b", "size": 50}, {"digest": "sha256:c", "size": 10}]}`),
	}}, nil
}

func (store) Info(_ context.Context, r *content.InfoRequest, _ ...grpc.CallOption) (*content.InfoResponse, error) {
	if r.GetDigest() != "sha256:a" {
		return nil, errors.New("not found")
	}
	return &content.InfoResponse{}, nil
}

func TestOnlyAnImagesOwnLayersCount(t *testing.T) {
	for _, c := range []struct {
		image, download string
		have, total     int64
	}{{"app:1", "layer-sha256:b", 120, 160}, {"app:1", "layer-sha256:z", 0, 0}, {"other", "layer-sha256:b", 0, 0}} {
		meter := &Reader{store{writing: []*content.Status{{Ref: c.download, Offset: 20}}}}
		if have, total, err := meter.Measure(t.Context(), c.image); err != nil || have != c.have || total != c.total {
			t.Errorf("%+v: got %d of %d, and %v", c, have, total, err)
		}
	}
}
