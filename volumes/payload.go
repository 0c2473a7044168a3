package volumes

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unique"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/downward"
)

// A payload is the files of a volume, by path.
type payload map[string]file

// A file holds either text or binary. Either shares memory with the API object that it comes from.
type file struct {
	text   string
	binary []byte
	mode   fs.FileMode
	owner  *int64
	// interned is set for a file that was read from disk, so that equal files of all pods share one text.
	interned unique.Handle[string]
}

func (f file) size() int { return len(f.text) + len(f.binary) }

const (
	// maxPodPayload limits the total size of a pod's projected files. Without it, a small spec could
	// repeat one large key until the node ran out of memory.
	maxPodPayload = 512 << 20
	// entryCost is the size counted for each element of a path, so that the number of empty files is limited too.
	entryCost = 1 << 10
	// maxDepth bounds the elements of a path, each of which costs system calls for every file beneath it.
	maxDepth = 128
)

// A payloadBuilder collects the files of a payload, up to a size limit.
type payloadBuilder struct {
	files       payload
	size, limit int
	// limitName describes, for the error message, the total of which limit is a share.
	limitName string
	// fields caches the values of downward API fields, which many files may repeat.
	fields map[string]string
}

func newPayloadBuilder(limit int, limitName string) *payloadBuilder {
	return &payloadBuilder{files: payload{}, limit: limit, limitName: limitName, fields: map[string]string{}}
}

// reserve counts a path and its contents, rounded up to whole pages, against the limit.
func (b *payloadBuilder) reserve(path string, size int) error {
	depth, page := 1+strings.Count(path, "/"), os.Getpagesize()
	if depth > maxDepth {
		return fmt.Errorf("invalid path %q: it has more than %d elements", path, maxDepth)
	}
	if b.size += (size+page-1)/page*page + depth*entryCost; b.size > b.limit {
		return fmt.Errorf("file %q takes the volume past %d bytes, its share of %s", path, b.limit, b.limitName)
	}
	return nil
}

func (b *payloadBuilder) add(path string, f file) error {
	clean := filepath.Clean(path)
	// Names that begin with two dots are reserved for dataLink and the version directories.
	if clean == "." || filepath.IsAbs(path) || hasBackstep(path) || strings.HasPrefix(clean, "..") {
		return fmt.Errorf("invalid path %q: it must be relative, have no '..' element, and not start with '..'", path)
	}
	if err := b.reserve(clean, f.size()); err != nil {
		return err
	}
	b.files[clean] = f
	return nil
}

// fetchContents reads a projection's sources. previous may be nil. An object that was immutable in previous
// is not read again: one that has since been created under the same name is only for new pods.
func (v *Volumes) fetchContents(ctx context.Context, r request, p projection, previous []fetched) (c contents, err error) {
	for i := range p.sources {
		if prefetch := sourceOf(&p.sources[i]).prefetch; prefetch != nil {
			prefetch(ctx, v, r)
		}
	}
	all := make([]fetched, len(p.sources))
	for i := range p.sources {
		if previous != nil && previous[i].immutable {
			all[i] = previous[i]
		} else if all[i], err = sourceOf(&p.sources[i]).fetch(ctx, v, r); err != nil {
			return contents{}, err
		}
		c.refreshAt = earliest(c.refreshAt, all[i].refreshAt)
	}
	limit, mode := maxPodPayload/len(r.pod.Spec.Volumes), modeOr(p.defaultMode, fs.FileMode(v1.ProjectedVolumeSourceDefaultMode))
	c.fetched, c.files = all, func() (payload, error) { return generateFiles(all, limit, mode) }
	return c, nil
}

// generateFiles returns the files of a volume's sources. Where two name the same path, the later one wins.
func generateFiles(sources []fetched, limit int, defaultMode fs.FileMode) (payload, error) {
	b := newPayloadBuilder(limit, fmt.Sprintf("the %d MiB that a pod's projected files may hold", maxPodPayload>>20))
	for _, got := range sources {
		if got.addFiles == nil {
			continue
		}
		if err := got.addFiles(b, defaultMode); err != nil {
			return nil, err
		}
	}
	return b.files, nil
}

// objectData is the data of a ConfigMap or a Secret.
type objectData struct {
	name              string
	text              map[string]string
	binary            map[string][]byte
	secret, immutable bool
}

func (d objectData) keys() []string {
	return slices.AppendSeq(slices.Collect(maps.Keys(d.text)), maps.Keys(d.binary))
}

// missingKey does not list the keys of a Secret, because more users may read events than Secrets.
func (d objectData) missingKey(key string) error {
	const shown = 10
	if d.secret {
		return fmt.Errorf("the Secret %s has no key %q", d.name, key)
	}
	names := d.keys()
	if slices.Sort(names); len(names) > shown {
		names = append(names[:shown], fmt.Sprintf("and %d more", len(names)-shown))
	}
	return fmt.Errorf("ConfigMap %s has no key %q (it has: %s)", d.name, key, cmp.Or(strings.Join(names, ", "), "none"))
}

// addKeys adds the keys that items choose, or all of them if there are no items.
func (b *payloadBuilder) addKeys(data objectData, items []v1.KeyToPath, optional bool, mode fs.FileMode) error {
	if len(items) == 0 {
		for _, key := range data.keys() {
			items = append(items, v1.KeyToPath{Key: key, Path: key})
		}
	}
	for _, item := range items {
		text, isText := data.text[item.Key]
		binary, isBinary := data.binary[item.Key]
		if isText || isBinary {
			if err := b.add(item.Path, file{text: text, binary: binary, mode: modeOr(item.Mode, mode)}); err != nil {
				return err
			}
		} else if !optional {
			return data.missingKey(item.Key)
		}
	}
	return nil
}

func (b *payloadBuilder) addDownward(pod *v1.Pod, allocatable v1.ResourceList, items []v1.DownwardAPIVolumeFile, mode fs.FileMode) error {
	for _, item := range items {
		var text string
		var err error
		if field := item.FieldRef; field != nil {
			if text = b.fields[field.FieldPath]; text == "" {
				text, err = downward.Field(pod, field.FieldPath)
				b.fields[field.FieldPath] = text
			}
		} else if item.ResourceFieldRef != nil {
			text, err = downward.Resource(pod, "", item.ResourceFieldRef, allocatable)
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

func modeOr(mode *int32, fallback fs.FileMode) fs.FileMode {
	if mode == nil {
		return fallback
	}
	return fs.FileMode(*mode).Perm()
}
