package volumes

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/downward"
)

// A payload is the files of a volume, by path.
type payload map[string]file

// A file holds either text or binary. Both share memory with the object that they come from.
type file struct {
	text   string
	binary []byte
	mode   fs.FileMode
	owner  *int64
}

func (f file) size() int { return len(f.text) + len(f.binary) }

const (
	// maxPodPayload is the most that all of a pod's projected files may hold. Without it, a
	// small spec could repeat one large key until the node's memory ran out.
	maxPodPayload = 512 << 20
	// entryCost is what each element of a path counts for, so that empty files are bounded too.
	entryCost = 1 << 10
	// maxDepth bounds the elements of a path, each of which costs system calls for every file beneath it.
	maxDepth = 128
)

// A payloadBuilder is a payload that is being gathered.
type payloadBuilder struct {
	files       payload
	size, limit int
	// limitName names the whole of which limit is a share.
	limitName string
	// fields has the pod's fields that were rendered, which many files may repeat.
	fields map[string]string
}

func newPayloadBuilder(limit int, shareOf string) *payloadBuilder {
	return &payloadBuilder{files: payload{}, limit: limit, limitName: shareOf, fields: map[string]string{}}
}

// reserve charges for a path and its contents. Even one byte takes a whole page.
func (d *payloadBuilder) reserve(path string, size int) error {
	depth, page := 1+strings.Count(path, "/"), os.Getpagesize()
	if depth > maxDepth {
		return fmt.Errorf("invalid path %q: it has more than %d elements", path, maxDepth)
	}
	if d.size += (size+page-1)/page*page + depth*entryCost; d.size > d.limit {
		return fmt.Errorf("file %q takes the volume past %d bytes, its share of %s", path, d.limit, d.limitName)
	}
	return nil
}

func (d *payloadBuilder) add(path string, f file) error {
	clean := filepath.Clean(path)
	// Names that begin with two dots are the volume's own.
	if clean == "." || filepath.IsAbs(path) || hasBackstep(path) || strings.HasPrefix(clean, "..") {
		return fmt.Errorf("invalid path %q: it must be relative, have no '..' element, and not start with '..'", path)
	}
	if err := d.reserve(clean, f.size()); err != nil {
		return err
	}
	d.files[clean] = f
	return nil
}

// files gathers a volume's files. Where two sources name one path, the later wins.
func (in *inputs) files() (_ payload, err error) {
	d := newPayloadBuilder(maxPodPayload/len(in.pod.Spec.Volumes), fmt.Sprintf("the %d MiB that a pod's projected files may hold", maxPodPayload>>20))
	namespace := in.pod.Namespace
	mode := modeOr(in.defaultMode, fs.FileMode(v1.ProjectedVolumeSourceDefaultMode))
	for i, got := range in.values {
		switch source := &in.sources[i]; {
		case got.configMap != nil:
			err = d.addKeys(objectData{got.configMap.Data, got.configMap.BinaryData}, source.ConfigMap.Items, source.ConfigMap.Optional, mode, func(key string, all objectData) error {
				return fmt.Errorf("ConfigMap %s/%s has no key %q (it has: %s)", namespace, source.ConfigMap.Name, key, all.summary())
			})
		case got.secret != nil:
			// The other keys go unnamed: more people may read events than Secrets.
			err = d.addKeys(objectData{binary: got.secret.Data}, source.Secret.Items, source.Secret.Optional, mode, func(key string, _ objectData) error {
				return fmt.Errorf("the Secret %s/%s has no key %q", namespace, source.Secret.Name, key)
			})
		case source.DownwardAPI != nil:
			err = d.addDownward(in, source.DownwardAPI, mode)
		case source.ServiceAccountToken != nil:
			err = d.add(source.ServiceAccountToken.Path, tokenFile(in.pod, in.name, got.token, mode))
		}
		if err != nil {
			return nil, err
		}
	}
	return d.files, nil
}

// objectData are the data of a ConfigMap or a Secret.
type objectData struct {
	text   map[string]string
	binary map[string][]byte
}

func (k objectData) keys() []string {
	return slices.AppendSeq(slices.Collect(maps.Keys(k.text)), maps.Keys(k.binary))
}

func (k objectData) summary() string {
	const shown = 10
	names := k.keys()
	if slices.Sort(names); len(names) == 0 {
		return "none"
	} else if len(names) > shown {
		names = append(names[:shown], fmt.Sprintf("and %d more", len(names)-shown))
	}
	return strings.Join(names, ", ")
}

// addKeys adds the keys that items choose, or all of them if there are no items.
func (d *payloadBuilder) addKeys(all objectData, items []v1.KeyToPath, optional *bool, mode fs.FileMode, missing func(key string, all objectData) error) error {
	if len(items) == 0 {
		for _, key := range all.keys() {
			items = append(items, v1.KeyToPath{Key: key, Path: key})
		}
	}
	for _, item := range items {
		text, isText := all.text[item.Key]
		binary, isBinary := all.binary[item.Key]
		if isText || isBinary {
			if err := d.add(item.Path, file{text: text, binary: binary, mode: modeOr(item.Mode, mode)}); err != nil {
				return err
			}
		} else if !ptr.Deref(optional, false) {
			return missing(item.Key, all)
		}
	}
	return nil
}

func (d *payloadBuilder) addDownward(in *inputs, source *v1.DownwardAPIProjection, mode fs.FileMode) error {
	for _, item := range source.Items {
		var text string
		var err error
		if field := item.FieldRef; field != nil {
			if text = d.fields[field.FieldPath]; text == "" {
				text, err = downward.Field(in.pod, field.FieldPath)
				d.fields[field.FieldPath] = text
			}
		} else if item.ResourceFieldRef != nil {
			text, err = downward.Resource(in.pod, "", item.ResourceFieldRef, in.allocatable)
		}
		if err != nil {
			return fmt.Errorf("file %q: %w", item.Path, err)
		}
		if err := d.add(item.Path, file{text: text, mode: modeOr(item.Mode, mode)}); err != nil {
			return err
		}
	}
	return nil
}

func modeOr(mode *int32, fallback fs.FileMode) fs.FileMode {
	if mode == nil {
		return fallback
	}
	return fs.FileMode(*mode).Perm()
}
