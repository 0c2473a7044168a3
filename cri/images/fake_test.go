package images

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/crio"
)

// A node is a Puller with a fake runtime and API server. In its registry an
// image with "private" in its name needs the password "right", and one with
// "stalled" never arrives.
type node struct {
	Runtime
	*Puller
	root     string
	recorder *record.FakeRecorder
	stored   map[string]*v1.Secret
	pullTime time.Duration
	crio     *crio.Config
	// ids gives several names one image. Any other name is its own ID. An ID that maps to itself is no tag.
	ids        map[string]string
	containers map[string][]*rt.Container // by pod

	mu                  sync.Mutex
	present             map[string]bool
	broken              error
	passwords           []string // one for each pull
	inspections, active int
}

func newNode(t *testing.T, options Options) *node {
	t.Helper()
	n := &node{root: t.TempDir(), recorder: record.NewFakeRecorder(1000), stored: map[string]*v1.Secret{}, present: map[string]bool{}}
	options.Accounts, options.RootDir = n, n.root
	var err error
	if n.Puller, err = New(n, n, n.recorder, options); err != nil {
		t.Fatal(err)
	}
	n.nodeFiles = []string{filepath.Join(n.root, "config.json"), filepath.Join(n.root, legacyFile)}
	return n
}

func (n *node) CRIO(context.Context) *crio.Config { return n.crio }

func (n *node) ImageStatus(_ context.Context, r *rt.ImageStatusRequest, _ ...grpc.CallOption) (*rt.ImageStatusResponse, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.inspections++
	image := &rt.Image{Id: cmp.Or(n.ids[r.Image.Image], r.Image.Image)}
	for name := range n.present {
		if cmp.Or(n.ids[name], name) == image.Id && n.ids[name] != name {
			image.RepoTags = append(image.RepoTags, name)
		}
	}
	if !n.present[r.Image.Image] && (image.Id != r.Image.Image || image.RepoTags == nil) {
		return &rt.ImageStatusResponse{}, n.broken
	}
	return &rt.ImageStatusResponse{Image: image}, nil
}

func (n *node) ListImages(context.Context, *rt.ListImagesRequest, ...grpc.CallOption) (*rt.ListImagesResponse, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	names := map[string][]string{}
	for name := range n.present {
		id := cmp.Or(n.ids[name], name)
		names[id] = append(names[id], name)
	}
	reply := &rt.ListImagesResponse{}
	for id, tags := range names {
		reply.Images = append(reply.Images, &rt.Image{Id: id, RepoTags: slices.DeleteFunc(tags, func(tag string) bool { return n.ids[tag] == tag })})
	}
	return reply, nil
}

func (n *node) PullImage(ctx context.Context, r *rt.PullImageRequest, _ ...grpc.CallOption) (*rt.PullImageResponse, error) {
	image, password := r.Image.Image, r.Auth.GetPassword()
	n.mu.Lock()
	n.passwords = append(n.passwords, password)
	n.active++
	n.mu.Unlock()
	var arrived <-chan time.Time
	if !strings.Contains(image, "stalled") {
		arrived = time.After(n.pullTime)
	}
	select {
	case <-arrived:
	case <-ctx.Done():
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.active--
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case n.broken != nil:
		return nil, n.broken
	case strings.Contains(image, "private") && password != "right":
		return nil, status.Error(codes.Unknown, "unauthorized")
	}
	n.present[image] = true
	return &rt.PullImageResponse{ImageRef: image}, nil
}

func (n *node) ListContainers(_ context.Context, r *rt.ListContainersRequest, _ ...grpc.CallOption) (*rt.ListContainersResponse, error) {
	return &rt.ListContainersResponse{Containers: n.containers[r.Filter.LabelSelector["io.kubernetes.pod.uid"]]}, nil
}

// ContainerStatus has each container mount the image that it is named for.
func (*node) ContainerStatus(_ context.Context, r *rt.ContainerStatusRequest, _ ...grpc.CallOption) (*rt.ContainerStatusResponse, error) {
	return &rt.ContainerStatusResponse{Status: &rt.ContainerStatus{Mounts: []*rt.Mount{{Image: &rt.ImageSpec{Image: r.ContainerId}}}}}, nil
}

func (n *node) Secret(_ context.Context, _, name string) (*v1.Secret, error) {
	if secret := n.stored[name]; secret != nil {
		return secret, nil
	}
	return nil, apierrors.NewNotFound(v1.Resource("secret"), name)
}

func (n *node) Token(_ context.Context, pod *v1.Pod, audiences []string, _ int64) (string, time.Time, error) {
	return audiences[0] + "-" + string(pod.UID), time.Time{}, nil
}

// ServiceAccount annotates every account but "plain" with a role.
func (n *node) ServiceAccount(_ context.Context, _, name string) (*v1.ServiceAccount, error) {
	account := &v1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}
	if name != "plain" {
		account.Annotations = map[string]string{"role": "reader", "other": "unasked"}
	}
	return account, nil
}

// addSecret stores a pull secret for registry.test, named for its password.
func (n *node) addSecret(password string) {
	config := fmt.Appendf(nil, `{"auths": {"registry.test": {"username": "u", "password": %q}}}`, password)
	n.stored[password] = &v1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: password, UID: types.UID("id-" + password)}, Type: v1.SecretTypeDockerConfigJson, Data: map[string][]byte{v1.DockerConfigJsonKey: config}}
}

func (n *node) ensure(ctx context.Context, pod *v1.Pod, image string, policy v1.PullPolicy) *Error {
	_, _, err := n.Ensure(ctx, pod, &v1.Container{Image: image, ImagePullPolicy: policy}, &v1.ObjectReference{}, nil, "")
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	if err != nil {
		return &Error{Reason: err.Error()}
	}
	return &Error{}
}

// reasons returns those of the events since the last call.
func (n *node) reasons() string {
	var reasons []string
	for len(n.recorder.Events) > 0 {
		reasons = append(reasons, strings.Fields(<-n.recorder.Events)[1])
	}
	return strings.Join(reasons, " ")
}

func (n *node) pullCounts() (started, active int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.passwords), n.active
}

func podWith(uid string, secrets ...string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: uid, UID: types.UID(uid)}}
	for _, name := range secrets {
		pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, v1.LocalObjectReference{Name: name})
	}
	return pod
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
