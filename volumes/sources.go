package volumes

import (
	"context"
	"io/fs"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
)

// A source is one entry in the sources of a projected volume.
type source struct {
	fetch func(context.Context, *Volumes, request) (fetched, error)
	// prefetch, if set, starts slow work for fetch, so that it overlaps that of the volume's other sources.
	prefetch func(context.Context, *Volumes, request)
	// requiredPaths are the files that the source has whatever the API's objects hold.
	requiredPaths []string
	// unsupportedField is the JSON path of a field that is set and is not implemented, or "".
	unsupportedField string
}

// fetched is what the API returned for one source.
type fetched struct {
	// addFiles adds the source's files to a payload. mode is the volume's default mode.
	// It is nil if there are none, as for an optional object that does not exist.
	addFiles  func(b *payloadBuilder, mode fs.FileMode) error
	immutable bool
	// refreshAt is when to fetch the source again, or zero if a watch reports its changes.
	refreshAt time.Time
}

// sourceOf is the one list of the supported sources. An entry with no field set has no files.
func sourceOf(p *v1.VolumeProjection) source {
	switch {
	case p.ConfigMap != nil:
		return configMapSource(p.ConfigMap)
	case p.Secret != nil:
		return secretSource(p.Secret)
	case p.DownwardAPI != nil:
		return downwardSource(p.DownwardAPI)
	case p.ServiceAccountToken != nil:
		return tokenSource(p.ServiceAccountToken)
	case p.ClusterTrustBundle != nil:
		return trustBundleSource(p.ClusterTrustBundle)
	case p.PodCertificate != nil:
		return podCertificateSource(p.PodCertificate)
	}
	field := fieldOf(p)
	return source{unsupportedField: field, fetch: func(context.Context, *Volumes, request) (fetched, error) {
		if field == "" {
			return fetched{}, nil
		}
		return fetched{}, unsupportedError(field)
	}}
}

func configMapSource(p *v1.ConfigMapProjection) source {
	return objectSource("configMap", p.Items, ptr.Deref(p.Optional, false), func(ctx context.Context, objects Objects, namespace string) (objectData, error) {
		configMap, err := objects.ConfigMap(ctx, namespace, p.Name)
		if err != nil {
			return objectData{}, err
		}
		return objectData{name: namespace + "/" + p.Name, text: configMap.Data, binary: configMap.BinaryData, immutable: ptr.Deref(configMap.Immutable, false)}, nil
	})
}

func secretSource(p *v1.SecretProjection) source {
	return objectSource("secret", p.Items, ptr.Deref(p.Optional, false), func(ctx context.Context, objects Objects, namespace string) (objectData, error) {
		secret, err := objects.Secret(ctx, namespace, p.Name)
		if err != nil {
			return objectData{}, err
		}
		return objectData{name: namespace + "/" + p.Name, binary: secret.Data, secret: true, immutable: ptr.Deref(secret.Immutable, false)}, nil
	})
}

// objectSource returns the source of a ConfigMap or a Secret, which get reads.
func objectSource(field string, items []v1.KeyToPath, optional bool, get func(ctx context.Context, objects Objects, namespace string) (objectData, error)) (s source) {
	for _, item := range items {
		if !optional {
			s.requiredPaths = append(s.requiredPaths, item.Path)
		}
		if item.User != nil {
			s.unsupportedField = field + ".items.user"
		}
	}
	s.fetch = func(ctx context.Context, v *Volumes, r request) (fetched, error) {
		data, err := get(ctx, v.options.Objects, r.pod.Namespace)
		if optional && apierrors.IsNotFound(err) {
			return fetched{}, nil
		}
		return fetched{immutable: data.immutable, addFiles: func(b *payloadBuilder, mode fs.FileMode) error { return b.addKeys(data, items, optional, mode) }}, err
	}
	return s
}

func downwardSource(p *v1.DownwardAPIProjection) (s source) {
	for _, item := range p.Items {
		if s.requiredPaths = append(s.requiredPaths, item.Path); item.User != nil {
			s.unsupportedField = "downwardAPI.items.user"
		}
	}
	s.fetch = func(_ context.Context, v *Volumes, r request) (fetched, error) {
		// Capturing r would keep every earlier version of the volume in memory, through r.previous.
		pod, allocatable := r.pod, v.options.Node().Status.Allocatable
		return fetched{addFiles: func(b *payloadBuilder, mode fs.FileMode) error { return b.addDownward(pod, allocatable, p.Items, mode) }}, nil
	}
	return s
}

func tokenSource(p *v1.ServiceAccountTokenProjection) source {
	s := source{requiredPaths: []string{p.Path}, unsupportedField: fieldIf(p.User != nil, "serviceAccountToken.user")}
	s.fetch = func(ctx context.Context, v *Volumes, r request) (fetched, error) {
		var audiences []string
		if p.Audience != "" {
			audiences = []string{p.Audience}
		}
		token, refreshAt, err := v.options.Objects.Token(ctx, r.pod, audiences, ptr.Deref(p.ExpirationSeconds, 0))
		pod, volume := r.pod, r.volume.Name
		return fetched{refreshAt: refreshAt, addFiles: func(b *payloadBuilder, mode fs.FileMode) error {
			return b.add(p.Path, tokenFile(pod, volume, token, mode))
		}}, err
	}
	return s
}
