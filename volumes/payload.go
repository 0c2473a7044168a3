package volumes

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/downward"
)

// A payload is the files of a volume, by path.
type payload map[string]file

// A file holds either text or binary. Both share memory with the API object that they come from.
type file struct {
	text   string
	binary []byte
	mode   fs.FileMode
	owner  *int64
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

// inputs are everything that a projection's files are generated from. They are kept in memory instead
// of the files, because all pods share the API objects, however many keys those have.
type inputs struct {
	// name is the volume's name in the pod.
	name        string
	defaultMode *int32
	pod         *v1.Pod
	allocatable v1.ResourceList
	// fetched has one entry for each source.
	fetched []fetched
}

// fetchInputs reads a projection's sources. previous may be nil. An object that was immutable in previous
// is not read again: one that has since been created under the same name is only for new pods.
func (v *Volumes) fetchInputs(ctx context.Context, pod *v1.Pod, p projection, previous *inputs) (_ *inputs, refreshAt time.Time, err error) {
	in := &inputs{name: p.name, defaultMode: p.defaultMode, pod: pod, allocatable: v.node().Status.Allocatable, fetched: make([]fetched, len(p.sources))}
	for i := range p.sources {
		if previous != nil && previous.fetched[i].immutable {
			in.fetched[i] = previous.fetched[i]
		} else if in.fetched[i], err = sourceOf(&p.sources[i]).fetch(ctx, v.objects, pod); err != nil {
			return nil, time.Time{}, err
		}
		refreshAt = earliest(refreshAt, in.fetched[i].refreshAt)
	}
	return in, refreshAt, nil
}

// files generates the volume's files. Where two sources name the same path, the later one wins.
func (in *inputs) files() (payload, error) {
	b := newPayloadBuilder(maxPodPayload/len(in.pod.Spec.Volumes), fmt.Sprintf("the %d MiB that a pod's projected files may hold", maxPodPayload>>20))
	mode := modeOr(in.defaultMode, fs.FileMode(v1.ProjectedVolumeSourceDefaultMode))
	for _, got := range in.fetched {
		if got.addFiles == nil {
			continue
		}
		if err := got.addFiles(b, in, mode); err != nil {
			return nil, err
		}
	}
	return b.files, nil
}

// objectData is the data of a ConfigMap or a Secret.
type objectData struct {
	text   map[string]string
	binary map[string][]byte
}

func (d objectData) keys() []string {
	return slices.AppendSeq(slices.Collect(maps.Keys(d.text)), maps.Keys(d.binary))
}

func (d objectData) summary() string {
	const shown = 10
	names := d.keys()
	if slices.Sort(names); len(names) == 0 {
		return "none"
	} else if len(names) > shown {
		names = append(names[:shown], fmt.Sprintf("and %d more", len(names)-shown))
	}
	return strings.Join(names, ", ")
}

// addKeys adds the keys that items choose, or all of them if there are no items.
func (b *payloadBuilder) addKeys(data objectData, items []v1.KeyToPath, optional *bool, mode fs.FileMode, missing func(key string) error) error {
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
		} else if !ptr.Deref(optional, false) {
			return missing(item.Key)
		}
	}
	return nil
}

func (b *payloadBuilder) addDownward(in *inputs, items []v1.DownwardAPIVolumeFile, mode fs.FileMode) error {
	for _, item := range items {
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

func modeOr(mode *int32, fallback fs.FileMode) fs.FileMode {
	if mode == nil {
		return fallback
	}
	return fs.FileMode(*mode).Perm()
}
