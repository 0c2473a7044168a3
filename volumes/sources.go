package volumes

import (
	"context"
	"fmt"
	"io/fs"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
)

// A source is one entry in the sources of a projected volume.
type source struct {
	fetch func(context.Context, Objects, *v1.Pod) (fetched, error)
	// requiredPaths are the files that the source has whatever the API's objects hold.
	requiredPaths []string
	// unsupportedField is the JSON path of a field that is set and is not implemented, or "".
	unsupportedField string
}

// fetched is what the API returned for one source.
type fetched struct {
	// addFiles adds the source's files to a payload. mode is the volume's default mode.
	// It is nil if there are none, as for an optional object that does not exist.
	addFiles  func(b *payloadBuilder, in *inputs, mode fs.FileMode) error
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
	}
	field := fieldOf(p)
	return source{unsupportedField: field, fetch: func(context.Context, Objects, *v1.Pod) (fetched, error) {
		if field == "" {
			return fetched{}, nil
		}
		return fetched{}, unsupportedError(field)
	}}
}

func configMapSource(p *v1.ConfigMapProjection) source {
	s := itemsSource("configMap", p.Items, p.Optional)
	s.fetch = func(ctx context.Context, objects Objects, pod *v1.Pod) (fetched, error) {
		configMap, err := objects.ConfigMap(ctx, pod.Namespace, p.Name)
		if err != nil {
			return fetched{}, ignoreIfOptional(err, p.Optional)
		}
		data := objectData{configMap.Data, configMap.BinaryData}
		return fetched{immutable: ptr.Deref(configMap.Immutable, false), addFiles: func(b *payloadBuilder, in *inputs, mode fs.FileMode) error {
			return b.addKeys(data, p.Items, p.Optional, mode, func(key string) error {
				return fmt.Errorf("ConfigMap %s/%s has no key %q (it has: %s)", in.pod.Namespace, p.Name, key, data.summary())
			})
		}}, nil
	}
	return s
}

func secretSource(p *v1.SecretProjection) source {
	s := itemsSource("secret", p.Items, p.Optional)
	s.fetch = func(ctx context.Context, objects Objects, pod *v1.Pod) (fetched, error) {
		secret, err := objects.Secret(ctx, pod.Namespace, p.Name)
		if err != nil {
			return fetched{}, ignoreIfOptional(err, p.Optional)
		}
		return fetched{immutable: ptr.Deref(secret.Immutable, false), addFiles: func(b *payloadBuilder, in *inputs, mode fs.FileMode) error {
			// The error does not list the other keys, because more users may read events than Secrets.
			return b.addKeys(objectData{binary: secret.Data}, p.Items, p.Optional, mode, func(key string) error {
				return fmt.Errorf("the Secret %s/%s has no key %q", in.pod.Namespace, p.Name, key)
			})
		}}, nil
	}
	return s
}

// itemsSource returns the source of a ConfigMap or a Secret, without its fetch.
func itemsSource(field string, items []v1.KeyToPath, optional *bool) (s source) {
	for _, item := range items {
		if !ptr.Deref(optional, false) {
			s.requiredPaths = append(s.requiredPaths, item.Path)
		}
		if item.User != nil {
			s.unsupportedField = field + ".items.user"
		}
	}
	return s
}

func ignoreIfOptional(err error, optional *bool) error {
	if apierrors.IsNotFound(err) && ptr.Deref(optional, false) {
		return nil
	}
	return err
}

func downwardSource(p *v1.DownwardAPIProjection) (s source) {
	for _, item := range p.Items {
		if s.requiredPaths = append(s.requiredPaths, item.Path); item.User != nil {
			s.unsupportedField = "downwardAPI.items.user"
		}
	}
	s.fetch = func(context.Context, Objects, *v1.Pod) (fetched, error) {
		return fetched{addFiles: func(b *payloadBuilder, in *inputs, mode fs.FileMode) error { return b.addDownward(in, p.Items, mode) }}, nil
	}
	return s
}

func tokenSource(p *v1.ServiceAccountTokenProjection) source {
	s := source{requiredPaths: []string{p.Path}, unsupportedField: fieldIf(p.User != nil, "serviceAccountToken.user")}
	s.fetch = func(ctx context.Context, objects Objects, pod *v1.Pod) (fetched, error) {
		var audiences []string
		if p.Audience != "" {
			audiences = []string{p.Audience}
		}
		token, refreshAt, err := objects.Token(ctx, pod, audiences, ptr.Deref(p.ExpirationSeconds, 0))
		return fetched{refreshAt: refreshAt, addFiles: func(b *payloadBuilder, in *inputs, mode fs.FileMode) error {
			return b.add(p.Path, tokenFile(in.pod, in.name, token, mode))
		}}, err
	}
	return s
}
