package volumes

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
)

// inputs are all that the files of a projection are made from. They are kept in place of
// the files, since all pods share the objects, however many keys those have.
type inputs struct {
	projection
	pod         *v1.Pod
	allocatable v1.ResourceList
	// values has an entry for each source.
	values []fetched
}

// A fetched is what the API has for one source. It is empty for an optional object that does not exist.
type fetched struct {
	configMap *v1.ConfigMap
	secret    *v1.Secret
	token     string
}

func (v fetched) immutable() bool {
	return v.configMap != nil && ptr.Deref(v.configMap.Immutable, false) || v.secret != nil && ptr.Deref(v.secret.Immutable, false)
}

// fetch reads a projection's sources. Those that were immutable before, which may be nil, stay as
// they were: an object that has since been made under the same name is for new pods.
func (v *Volumes) fetch(ctx context.Context, pod *v1.Pod, p projection, before *inputs) (_ *inputs, refreshAt time.Time, err error) {
	in := &inputs{projection: p, pod: pod, allocatable: v.node().Status.Allocatable, values: make([]fetched, len(p.sources))}
	for i := range p.sources {
		var got fetched
		var optional *bool
		switch source := &p.sources[i]; {
		case before != nil && before.values[i].immutable():
			got = before.values[i]
		case source.ConfigMap != nil:
			optional = source.ConfigMap.Optional
			got.configMap, err = v.objects.ConfigMap(ctx, pod.Namespace, source.ConfigMap.Name)
		case source.Secret != nil:
			optional = source.Secret.Optional
			got.secret, err = v.objects.Secret(ctx, pod.Namespace, source.Secret.Name)
		case source.ServiceAccountToken != nil:
			var due time.Time
			got.token, due, err = v.token(ctx, pod, source.ServiceAccountToken)
			refreshAt = earliest(refreshAt, due)
		case source.DownwardAPI == nil && *source != v1.VolumeProjection{}:
			err = unsupported(source)
		}
		if err == nil {
			in.values[i] = got
		} else if !apierrors.IsNotFound(err) || !ptr.Deref(optional, false) {
			return nil, time.Time{}, err
		}
	}
	return in, refreshAt, nil
}

func (v *Volumes) token(ctx context.Context, pod *v1.Pod, source *v1.ServiceAccountTokenProjection) (token string, refreshAt time.Time, err error) {
	var audiences []string
	if source.Audience != "" {
		audiences = []string{source.Audience}
	}
	return v.objects.Token(ctx, pod, audiences, ptr.Deref(source.ExpirationSeconds, 0))
}
