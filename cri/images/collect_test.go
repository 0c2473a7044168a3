package images

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A fakeImageStore is a disk of 100 bytes, with images of 10 whose tag is their ID.
type fakeImageStore struct {
	Runtime
	mu       sync.Mutex
	ids      []string
	warnings []string
}

func (s *fakeImageStore) list() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.ids)
}

func (s *fakeImageStore) ListImages(context.Context, *rt.ListImagesRequest, ...grpc.CallOption) (*rt.ListImagesResponse, error) {
	reply := &rt.ListImagesResponse{}
	for _, id := range s.list() {
		reply.Images = append(reply.Images, &rt.Image{Id: id, Size: 10, Pinned: id == "pinned", RepoDigests: []string{id + "@digest"}})
	}
	return reply, nil
}

func (s *fakeImageStore) ImageStatus(_ context.Context, r *rt.ImageStatusRequest, _ ...grpc.CallOption) (*rt.ImageStatusResponse, error) {
	if id := strings.TrimSuffix(r.Image.Image, ":latest"); slices.Contains(s.list(), id) {
		return &rt.ImageStatusResponse{Image: &rt.Image{Id: id}}, nil
	}
	return &rt.ImageStatusResponse{}, nil
}

func (s *fakeImageStore) RemoveImage(_ context.Context, r *rt.RemoveImageRequest, _ ...grpc.CallOption) (*rt.RemoveImageResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ids = slices.DeleteFunc(s.ids, func(id string) bool { return id == r.Image.Image })
	return &rt.RemoveImageResponse{}, nil
}

func (*fakeImageStore) ListContainers(context.Context, *rt.ListContainersRequest, ...grpc.CallOption) (*rt.ListContainersResponse, error) {
	return &rt.ListContainersResponse{Containers: []*rt.Container{{ImageRef: "held@digest", Labels: map[string]string{"io.kubernetes.pod.uid": "mounting"}}}}, nil
}

func (*fakeImageStore) ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error) {
	return &rt.ContainerStatusResponse{Status: &rt.ContainerStatus{Mounts: []*rt.Mount{{}, {Image: &rt.ImageSpec{Image: "mounted"}}}}}, nil
}

func (*fakeImageStore) Status(context.Context, *rt.StatusRequest, ...grpc.CallOption) (*rt.StatusResponse, error) {
	return &rt.StatusResponse{Info: map[string]string{"config": `{"sandboxImage": "pause"}`}}, nil
}

func TestCollection(t *testing.T) {
	const needed = "pinned held pause named volume"
	pod := &v1.Pod{Spec: v1.PodSpec{
		InitContainers: []v1.Container{{Image: "named"}, {Image: "not a name"}, {Image: "absent"}},
		Volumes:        []v1.Volume{{VolumeSource: v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: "volume"}}}},
	}}
	for name, test := range map[string]struct {
		GCOptions
		after          time.Duration
		pressure       bool
		left, warnings string
	}{
		"below the high mark":       {GCOptions{HighPercent: 81}, time.Hour, false, " a b c", ""},
		"least recently used first": {GCOptions{HighPercent: 80, LowPercent: 60}, 3 * time.Minute, false, " a", ""},
		"too young":                 {GCOptions{HighPercent: 80}, time.Minute, true, " a b c", ""},
		"not enough":                {GCOptions{HighPercent: 50}, 8 * time.Minute, false, "", "FreeDiskSpaceFailed FreeDiskSpaceFailed ImageGCFailed"},
		"by age":                    {GCOptions{HighPercent: 100, MaxAge: 10 * time.Minute}, 11 * time.Minute, false, " a", ""},
		"under pressure":            {GCOptions{HighPercent: 100}, 3 * time.Minute, true, "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, puller := &fakeImageStore{ids: strings.Fields(needed + " a b c")}, newNode(t, Options{}).Puller
				test.MinAge, test.Runtime, test.Changed = 2*time.Minute, s, func() {}
				test.Active = func() []*v1.Pod { return []*v1.Pod{pod} }
				test.Warn = func(reason, _ string) { s.warnings = append(s.warnings, reason) }
				test.Disk = func(context.Context) (int64, int64, error) { return int64(100 - 10*len(s.list())), 100, nil }
				c, err := NewCollector(puller, test.GCOptions, prometheus.NewRegistry())
				if err != nil {
					t.Fatal(err)
				}
				go func() { _ = c.Run(t.Context()) }()
				time.Sleep(time.Second)
				puller.usage.observe("a", true, time.Now())
				time.Sleep(test.after)
				synctest.Wait()
				if test.pressure {
					if err := c.RemoveUnused(t.Context()); err != nil {
						t.Fatal(err)
					}
				}
				if left, warnings := strings.Join(s.list(), " "), strings.Join(s.warnings, " "); left != needed+test.left || warnings != test.warnings {
					t.Errorf("left %q with warnings %q", left, warnings)
				}
			})
		})
	}
}

// A faultyImageStore fails or hangs for each name or image that says so.
type faultyImageStore struct{ *fakeImageStore }

func fault(ctx context.Context, image, call string) error {
	if strings.Contains(image, call+"-hangs") {
		select {
		case <-ctx.Done():
		case <-time.After(2 * time.Minute):
		}
	} else if !strings.Contains(image, call+"-fails") {
		return nil
	}
	return errors.New("broken")
}

func (s faultyImageStore) ListImages(ctx context.Context, r *rt.ListImagesRequest, _ ...grpc.CallOption) (*rt.ListImagesResponse, error) {
	reply, err := s.fakeImageStore.ListImages(ctx, r)
	for _, image := range reply.Images {
		image.RepoTags = []string{"docker.io/library/" + image.Id + ":latest"}
	}
	return reply, err
}

func (s faultyImageStore) ImageStatus(ctx context.Context, r *rt.ImageStatusRequest, _ ...grpc.CallOption) (*rt.ImageStatusResponse, error) {
	if err := fault(ctx, r.Image.Image, "status"); err != nil {
		return nil, err
	}
	return s.fakeImageStore.ImageStatus(ctx, r)
}

func (s faultyImageStore) RemoveImage(ctx context.Context, r *rt.RemoveImageRequest, _ ...grpc.CallOption) (*rt.RemoveImageResponse, error) {
	if err := fault(ctx, r.Image.Image, "remove"); err != nil {
		return nil, err
	}
	return s.fakeImageStore.RemoveImage(ctx, r)
}

func TestOneBadNameOrImageDoesNotBlockCollection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const stay = "remove-fails remove-hangs status-fails status-hangs"
		s := faultyImageStore{&fakeImageStore{ids: strings.Fields("a " + stay + " z")}}
		pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Image: "status-fails"}, {Image: "status-hangs"}, {Image: "absent-status-fails"}, {Image: "not a name"}}}}
		c, err := NewCollector(newNode(t, Options{}).Puller, GCOptions{Runtime: s, Changed: func() {}, Active: func() []*v1.Pod { return []*v1.Pod{pod} }}, prometheus.NewRegistry())
		if err != nil {
			t.Fatal(err)
		}
		done := make(chan error)
		go func() { done <- c.RemoveUnused(t.Context()) }()
		time.Sleep(3 * imageCallTimeout)
		expect(t, "left", strings.Join(s.list(), " "), stay)
		if err := <-done; err == nil || strings.Count(err.Error(), "remove image") != 2 {
			t.Errorf("got %v, want both removals named", err)
		}
		time.Sleep(2 * time.Minute)
	})
}

func TestAMountedImageIsKeptAfterItsTagHasMoved(t *testing.T) {
	store, pod := &fakeImageStore{ids: []string{"mounted", "volume", "unused"}}, podWith("mounting")
	pod.Spec.Volumes = []v1.Volume{{VolumeSource: v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: "volume"}}}}
	options := GCOptions{Runtime: store, Active: func() []*v1.Pod { return []*v1.Pod{pod} }, Changed: func() {}}
	c, err := NewCollector(newNode(t, Options{}).Puller, options, prometheus.NewRegistry())
	expect(t, "the collector", err, nil)
	expect(t, "the pass", c.RemoveUnused(t.Context()), nil)
	expect(t, "the images left", strings.Join(store.list(), " "), "mounted volume")
}
