package volumes

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"keelson/internal/downward"
)

// A payload is the files of a volume, by path.
type payload map[string]file

// A file holds either text or binary. Both share memory with the object that they
// come from, so an unchanged payload costs no copy and compares at once.
type file struct {
	text   string
	binary []byte
	mode   fs.FileMode
	owner  *int64
}

func (f file) bytes() []byte {
	if f.binary != nil {
		return f.binary
	}
	return []byte(f.text)
}

func (f file) equal(other file) bool {
	return f.text == other.text && bytes.Equal(f.binary, other.binary)
}

// podBudget is the most that all of a pod's projected files may hold. Without it, a
// small spec could repeat one large key until the agent's memory ran out.
const podBudget = 512 << 20

// A draft is a payload that is being gathered.
type draft struct {
	files       payload
	size, limit int
}

func (d *draft) add(path string, f file) error {
	clean := filepath.Clean(path)
	// Names that begin with two dots are the volume's own.
	if clean == "." || filepath.IsAbs(path) || hasBackstep(path) || strings.HasPrefix(clean, "..") {
		return fmt.Errorf("invalid path %q: it must be relative, have no '..' element, and not start with '..'", path)
	}
	if d.size += len(f.text) + len(f.binary); d.size > d.limit {
		return fmt.Errorf("file %q takes the volume past %d bytes, its share of the %d MiB that a pod's projected files may hold", path, d.limit, podBudget>>20)
	}
	d.files[clean] = f
	return nil
}

// collect gathers a volume's files. Where two sources name one path, the later wins.
func (v *Volumes) collect(ctx context.Context, pod *v1.Pod, p projection) (_ payload, refreshAt time.Time, err error) {
	files := &draft{files: payload{}, limit: podBudget / len(pod.Spec.Volumes)}
	mode := modeOr(p.defaultMode, fs.FileMode(v1.ProjectedVolumeSourceDefaultMode))
	for i := range p.sources {
		switch source := &p.sources[i]; {
		case source.ConfigMap != nil:
			err = v.addConfigMap(ctx, files, pod.Namespace, source.ConfigMap, mode)
		case source.Secret != nil:
			err = v.addSecret(ctx, files, pod.Namespace, source.Secret, mode)
		case source.DownwardAPI != nil:
			err = v.addDownward(files, pod, source.DownwardAPI, mode)
		case source.ServiceAccountToken != nil:
			var due time.Time
			due, err = v.addToken(ctx, files, pod, source.ServiceAccountToken, mode)
			refreshAt = earliest(refreshAt, due)
		case *source != v1.VolumeProjection{}:
			err = unsupported(source)
		}
		if err != nil {
			return nil, time.Time{}, err
		}
	}
	return files.files, refreshAt, nil
}

func (v *Volumes) addConfigMap(ctx context.Context, files *draft, namespace string, source *v1.ConfigMapProjection, mode fs.FileMode) error {
	optional := ptr.Deref(source.Optional, false)
	object, err := v.objects.ConfigMap(ctx, namespace, source.Name)
	if apierrors.IsNotFound(err) && optional {
		return nil
	} else if err != nil {
		return err
	}
	keys := make(map[string]file, len(object.Data)+len(object.BinaryData))
	for key, data := range object.BinaryData {
		keys[key] = file{binary: data, mode: mode}
	}
	for key, text := range object.Data {
		keys[key] = file{text: text, mode: mode}
	}
	return files.addKeys(keys, source.Items, optional, func(key string) error {
		return fmt.Errorf("ConfigMap %s/%s has no key %q (it has: %s)", namespace, source.Name, key, someKeys(keys))
	})
}

func (v *Volumes) addSecret(ctx context.Context, files *draft, namespace string, source *v1.SecretProjection, mode fs.FileMode) error {
	optional := ptr.Deref(source.Optional, false)
	object, err := v.objects.Secret(ctx, namespace, source.Name)
	if apierrors.IsNotFound(err) && optional {
		return nil
	} else if err != nil {
		return err
	}
	keys := make(map[string]file, len(object.Data))
	for key, data := range object.Data {
		keys[key] = file{binary: data, mode: mode}
	}
	// The other keys go unnamed: more people may read events than Secrets.
	return files.addKeys(keys, source.Items, optional, func(key string) error {
		return fmt.Errorf("the Secret %s/%s has no key %q", namespace, source.Name, key)
	})
}

// addKeys adds the keys that items choose, or all of them if there are no items.
func (d *draft) addKeys(keys map[string]file, items []v1.KeyToPath, optional bool, missing func(key string) error) error {
	if len(items) == 0 {
		for key := range keys {
			items = append(items, v1.KeyToPath{Key: key, Path: key})
		}
	}
	for _, item := range items {
		f, ok := keys[item.Key]
		if !ok && optional {
			continue
		} else if !ok {
			return missing(item.Key)
		}
		f.mode = modeOr(item.Mode, f.mode)
		if err := d.add(item.Path, f); err != nil {
			return err
		}
	}
	return nil
}

func someKeys(keys map[string]file) string {
	const shown = 10
	names := slices.Sorted(maps.Keys(keys))
	if len(names) == 0 {
		return "none"
	} else if len(names) > shown {
		names = append(names[:shown], fmt.Sprintf("and %d more", len(keys)-shown))
	}
	return strings.Join(names, ", ")
}

func (v *Volumes) addDownward(files *draft, pod *v1.Pod, source *v1.DownwardAPIProjection, mode fs.FileMode) error {
	for _, item := range source.Items {
		var text string
		var err error
		if item.FieldRef != nil {
			text, err = downward.Field(pod, item.FieldRef.FieldPath)
		} else if item.ResourceFieldRef != nil {
			text, err = downward.Resource(pod, "", item.ResourceFieldRef, v.node().Status.Allocatable)
		}
		if err != nil {
			return fmt.Errorf("file %q: %w", item.Path, err)
		}
		if err := files.add(item.Path, file{text: text, mode: modeOr(item.Mode, mode)}); err != nil {
			return err
		}
	}
	return nil
}

func (v *Volumes) addToken(ctx context.Context, files *draft, pod *v1.Pod, source *v1.ServiceAccountTokenProjection, mode fs.FileMode) (time.Time, error) {
	var audiences []string
	if source.Audience != "" {
		audiences = []string{source.Audience}
	}
	token, refreshAt, err := v.objects.Token(ctx, pod, audiences, ptr.Deref(source.ExpirationSeconds, 0))
	if err != nil {
		return time.Time{}, err
	}
	// A token is private when it is known who has to read it.
	owner := soleUser(pod)
	if owner != nil || fsGroup(pod) != nil {
		mode = 0o600
	}
	return refreshAt, files.add(source.Path, file{text: token, mode: mode, owner: owner})
}

func modeOr(mode *int32, fallback fs.FileMode) fs.FileMode {
	if mode == nil {
		return fallback
	}
	return fs.FileMode(*mode).Perm()
}
