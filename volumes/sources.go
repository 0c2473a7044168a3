package volumes

import (
	"context"
	"fmt"
	"io/fs"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"keelson/internal/downward"
)

// A source is one entry in the sources of a projected volume.
type source interface {
	// fetch reads the source from the API. The result is empty for an optional object that does not exist.
	fetch(ctx context.Context, objects Objects, pod *v1.Pod) (fetched, error)
	// addFiles adds the source's files to a payload. mode is the volume's default mode.
	addFiles(b *payloadBuilder, in *inputs, got fetched, mode fs.FileMode) error
	// requiredPaths returns the files that the source has whatever the API's objects hold.
	requiredPaths() []string
	// unsupportedField returns the JSON path of a field that is set and is not implemented, or "".
	unsupportedField() string
}

// sourceOf is the one list of the supported sources.
func sourceOf(p *v1.VolumeProjection) source {
	switch {
	case p.ConfigMap != nil:
		return configMapSource{p.ConfigMap}
	case p.Secret != nil:
		return secretSource{p.Secret}
	case p.DownwardAPI != nil:
		return downwardSource{p.DownwardAPI}
	case p.ServiceAccountToken != nil:
		return tokenSource{p.ServiceAccountToken}
	default:
		return unknownSource(fieldOf(p))
	}
}

// fetched is what the API returned for one source.
type fetched struct {
	configMap *v1.ConfigMap
	secret    *v1.Secret
	token     string
	// refreshAt is when to fetch the source again, or zero if a watch reports its changes.
	refreshAt time.Time
}

func (f fetched) immutable() bool {
	return f.configMap != nil && ptr.Deref(f.configMap.Immutable, false) || f.secret != nil && ptr.Deref(f.secret.Immutable, false)
}

type configMapSource struct{ *v1.ConfigMapProjection }

func (s configMapSource) fetch(ctx context.Context, objects Objects, pod *v1.Pod) (fetched, error) {
	configMap, err := objects.ConfigMap(ctx, pod.Namespace, s.Name)
	if apierrors.IsNotFound(err) && ptr.Deref(s.Optional, false) {
		return fetched{}, nil
	}
	return fetched{configMap: configMap}, err
}

func (s configMapSource) addFiles(b *payloadBuilder, in *inputs, got fetched, mode fs.FileMode) error {
	if got.configMap == nil {
		return nil
	}
	data := objectData{got.configMap.Data, got.configMap.BinaryData}
	return b.addKeys(data, s.Items, s.Optional, mode, func(key string) error {
		return fmt.Errorf("ConfigMap %s/%s has no key %q (it has: %s)", in.pod.Namespace, s.Name, key, data.summary())
	})
}

func (s configMapSource) requiredPaths() []string { return requiredItems(s.Items, s.Optional) }

func (s configMapSource) unsupportedField() string {
	return fieldIf(setsUser(s.Items), "configMap.items.user")
}

type secretSource struct{ *v1.SecretProjection }

func (s secretSource) fetch(ctx context.Context, objects Objects, pod *v1.Pod) (fetched, error) {
	secret, err := objects.Secret(ctx, pod.Namespace, s.Name)
	if apierrors.IsNotFound(err) && ptr.Deref(s.Optional, false) {
		return fetched{}, nil
	}
	return fetched{secret: secret}, err
}

func (s secretSource) addFiles(b *payloadBuilder, in *inputs, got fetched, mode fs.FileMode) error {
	if got.secret == nil {
		return nil
	}
	// The error does not list the other keys, because more users may read events than Secrets.
	return b.addKeys(objectData{binary: got.secret.Data}, s.Items, s.Optional, mode, func(key string) error {
		return fmt.Errorf("the Secret %s/%s has no key %q", in.pod.Namespace, s.Name, key)
	})
}

func (s secretSource) requiredPaths() []string { return requiredItems(s.Items, s.Optional) }

func (s secretSource) unsupportedField() string {
	return fieldIf(setsUser(s.Items), "secret.items.user")
}

func requiredItems(items []v1.KeyToPath, optional *bool) (paths []string) {
	if !ptr.Deref(optional, false) {
		for _, item := range items {
			paths = append(paths, item.Path)
		}
	}
	return paths
}

func setsUser(items []v1.KeyToPath) bool {
	return slices.ContainsFunc(items, func(item v1.KeyToPath) bool { return item.User != nil })
}

type downwardSource struct{ *v1.DownwardAPIProjection }

func (downwardSource) fetch(context.Context, Objects, *v1.Pod) (fetched, error) {
	return fetched{}, nil
}

func (s downwardSource) addFiles(b *payloadBuilder, in *inputs, _ fetched, mode fs.FileMode) error {
	for _, item := range s.Items {
		var text string
		var err error
		if field := item.FieldRef; field != nil {
			if text = b.fields[field.FieldPath]; text == "" {
				text, err = downward.Field(in.pod, field.FieldPath)
				b.fields[field.FieldPath] = text
			}
		} else if item.ResourceFieldRef != nil {
			text, err = downward.Resource(in.pod, "", item.ResourceFieldRef, in.allocatable)
		}
		if err != nil {
			return fmt.Errorf("file %q: %w", item.Path, err)
		}
		if err := b.add(item.Path, file{text: text, mode: modeOr(item.Mode, mode)}); err != nil {
			return err
		}
	}
	return nil
}

func (s downwardSource) requiredPaths() (paths []string) {
	for _, item := range s.Items {
		paths = append(paths, item.Path)
	}
	return paths
}

func (s downwardSource) unsupportedField() string {
	return fieldIf(slices.ContainsFunc(s.Items, func(item v1.DownwardAPIVolumeFile) bool { return item.User != nil }), "downwardAPI.items.user")
}

type tokenSource struct {
	*v1.ServiceAccountTokenProjection
}

func (s tokenSource) fetch(ctx context.Context, objects Objects, pod *v1.Pod) (got fetched, err error) {
	var audiences []string
	if s.Audience != "" {
		audiences = []string{s.Audience}
	}
	got.token, got.refreshAt, err = objects.Token(ctx, pod, audiences, ptr.Deref(s.ExpirationSeconds, 0))
	return got, err
}

func (s tokenSource) addFiles(b *payloadBuilder, in *inputs, got fetched, mode fs.FileMode) error {
	return b.add(s.Path, tokenFile(in.pod, in.name, got.token, mode))
}

func (s tokenSource) requiredPaths() []string { return []string{s.Path} }

func (s tokenSource) unsupportedField() string {
	return fieldIf(s.User != nil, "serviceAccountToken.user")
}

// An unknownSource is the JSON name of an unsupported source. It is "" for an entry with no field set, which is ignored.
type unknownSource string

func (s unknownSource) fetch(context.Context, Objects, *v1.Pod) (fetched, error) {
	if s == "" {
		return fetched{}, nil
	}
	return fetched{}, unsupportedError(string(s))
}

func (unknownSource) addFiles(*payloadBuilder, *inputs, fetched, fs.FileMode) error { return nil }

func (unknownSource) requiredPaths() []string { return nil }

func (s unknownSource) unsupportedField() string { return string(s) }
