package volumes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/sets"
	resources "k8s.io/component-helpers/resource"

	"keelson/internal/podspec"
	"keelson/internal/safepath"
	"keelson/volumes/internal/disk"
)

func (v *Volumes) setUpEmptyDir(ctx context.Context, r request) (*mountedVolume, error) {
	defer r.state.acquireDisk()()
	return v.ensureEmptyDir(ctx, r, emptyDirPlugin, r.volume.EmptyDir)
}

func (v *Volumes) tearDownEmptyDir(ctx context.Context, d volumeDir) error {
	return safepath.UnmountAndRemoveAll(ctx, v.layout.path(d))
}

func unsupportedEmptyDirField(volume *v1.Volume) string {
	return fieldIf(volume.EmptyDir.Mode != nil, "mode")
}

// ensureEmptyDir creates a world-writable directory on the given medium, for an emptyDir or a projection. Once
// its ready file exists, its modes and owners are not touched again, because the pod may have changed them.
func (v *Volumes) ensureEmptyDir(ctx context.Context, r request, plugin pluginName, source *v1.EmptyDirVolumeSource) (*mountedVolume, error) {
	name, onDisk := r.volume.Name, source.Medium == v1.StorageMediumDefault
	dir, readyFile := v.layout.volume(r.pod.UID, plugin, name), v.layout.readyFile(r.pod.UID, plugin, name)
	if r.previous != nil && r.previous.isPresent() {
		return new(*r.previous), nil
	}
	mounted, err := safepath.IsMountPoint(dir)
	if err != nil {
		return nil, err
	}
	present := mounted
	if onDisk && !mounted {
		info, err := os.Lstat(dir)
		present = err == nil && info.IsDir()
	}
	replaced := !present || r.previous != nil
	if replaced || !exists(readyFile) {
		if err := v.initEmptyDir(ctx, r.pod, dir, readyFile, source, mounted); err != nil {
			return nil, err
		}
	}
	// When an emptyDir's tmpfs was only unmounted on the host, running containers still have its data,
	// and a restart would lose it.
	if replaced && (onDisk || plugin != emptyDirPlugin) {
		v.restartContainers(r, plugin)
	}
	ready := &mountedVolume{Name: name, Path: dir, Relabel: true, ephemeral: onDisk, metadata: []metadataFile{{path: readyFile}}}
	if !onDisk {
		ready.measure, ready.Mounts = measureMount(dir), []string{dir}
		return ready, nil
	}
	if ready.entries = []string{dir}; !mounted {
		ready.dirInfo, err = os.Lstat(dir)
	}
	return ready, err
}

func (v *Volumes) initEmptyDir(ctx context.Context, pod *v1.Pod, dir, readyFile string, source *v1.EmptyDirVolumeSource, mounted bool) error {
	if err := disk.Remove(readyFile); err != nil {
		return err
	}
	if !mounted {
		_ = unix.Unlink(dir) // a file or a symlink may stand in its place
		if err := os.MkdirAll(dir, disk.Private); err != nil {
			return err
		}
		if err := os.Chmod(dir, 0o777); err != nil {
			return err
		}
		if err := v.mountMedium(pod, dir, source); err != nil {
			return err
		}
	}
	if err := v.applyFSGroup(ctx, pod, dir, readWrite); err != nil {
		return err
	}
	return disk.Touch(readyFile)
}

// restartContainers is called after a volume's directory was created anew. A running container still
// has the old one mounted, which can no longer be updated, and only a restart gives it the new one.
func (v *Volumes) restartContainers(r request, plugin pluginName) {
	if r.previous == nil && !slices.ContainsFunc(slices.Concat(r.pod.Status.InitContainerStatuses, r.pod.Status.ContainerStatuses),
		func(c v1.ContainerStatus) bool { return c.State.Running != nil }) {
		return
	}
	var names []string
	for c := range podspec.Containers(r.pod) {
		if slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool {
			isCopy := plugin != emptyDirPlugin && (m.SubPath != "" || m.SubPathExpr != "")
			return m.Name == r.volume.Name && !isCopy
		}) {
			names = append(names, c.Name)
		}
	}
	if len(names) > 0 {
		v.options.Workers.RestartContainers(r.pod.UID, names, fmt.Sprintf("the folder of volume %q was removed or unmounted on the node", r.volume.Name))
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// isMountPoint is false for a path that cannot be examined.
func isMountPoint(path string) bool {
	mounted, _ := safepath.IsMountPoint(path)
	return mounted
}

func (v *Volumes) mountMedium(pod *v1.Pod, dir string, source *v1.EmptyDirVolumeSource) error {
	switch medium := source.Medium; {
	case medium == v1.StorageMediumDefault:
		return nil
	case medium == v1.StorageMediumMemory:
		return v.mountTmpfs(dir, tmpfsSize(pod, source.SizeLimit, v.options.Node().Status.Allocatable))
	case medium == v1.StorageMediumHugePages, strings.HasPrefix(string(medium), string(v1.StorageMediumHugePagesPrefix)):
		size, err := hugePageSize(pod, medium)
		if err != nil {
			return err
		}
		if err := unix.Mount("nodev", dir, "hugetlbfs", 0, hugePageOptions(size, source.SizeLimit)); err != nil {
			return fmt.Errorf("mount hugetlbfs with pages of %d bytes: %w", size, err)
		}
		return nil
	default:
		return fmt.Errorf("unknown storage medium %q", medium)
	}
}

// hugePageOptions rounds a limit up to whole pages. The kernel would round it down, perhaps to none.
func hugePageOptions(pageSize int64, sizeLimit *resource.Quantity) string {
	options := "pagesize=" + strconv.FormatInt(pageSize, 10)
	if sizeLimit != nil && sizeLimit.Value() > 0 {
		options += ",size=" + strconv.FormatUint(uint64((sizeLimit.Value()-1)/pageSize+1)*uint64(pageSize), 10)
	}
	return options
}

func (v *Volumes) mountTmpfs(dir string, size int64) error {
	var options []string
	if size > 0 {
		options = append(options, "size="+strconv.FormatInt(size, 10))
	}
	var err error = unix.EINVAL
	if !v.noswapUnsupported.Load() {
		// Keeps secrets off the swap device. Linux has the option since 6.4.
		err = unix.Mount("tmpfs", dir, "tmpfs", 0, strings.Join(append(options, "noswap"), ","))
	}
	if errors.Is(err, unix.EINVAL) {
		if err = unix.Mount("tmpfs", dir, "tmpfs", 0, strings.Join(options, ",")); err == nil {
			v.noswapUnsupported.Store(true)
		}
	}
	if err != nil {
		return fmt.Errorf("mount tmpfs: %w", err)
	}
	return nil
}

// tmpfsSize returns the least of sizeLimit, the pod's memory limit and the node's allocatable
// memory, or 0 if none is set.
func tmpfsSize(pod *v1.Pod, sizeLimit *resource.Quantity, allocatable v1.ResourceList) int64 {
	bounds := []int64{allocatable.Memory().Value(), podMemoryLimit(pod)}
	if sizeLimit != nil {
		bounds = append(bounds, sizeLimit.Value())
	}
	if bounds = slices.DeleteFunc(bounds, func(bound int64) bool { return bound <= 0 }); len(bounds) == 0 {
		return 0
	}
	return slices.Min(bounds)
}

// podMemoryLimit returns 0 for a pod in which some container is unbounded.
func podMemoryLimit(pod *v1.Pod) int64 {
	if pod.Spec.Resources == nil || pod.Spec.Resources.Limits.Memory().IsZero() {
		for c, role := range podspec.Containers(pod) {
			if role != podspec.Ephemeral && c.Resources.Limits.Memory().IsZero() {
				return 0
			}
		}
	}
	limits := resources.PodLimits(pod, resources.PodResourcesOptions{})
	return limits.Memory().Value()
}

// hugePageSize returns the page size of a medium, which the pod must have requested.
func hugePageSize(pod *v1.Pod, medium v1.StorageMedium) (int64, error) {
	requested := sets.New[int64]()
	for name := range resources.PodRequests(pod, resources.PodResourcesOptions{}) {
		if text, ok := strings.CutPrefix(string(name), v1.ResourceHugePagesPrefix); ok {
			size, err := resource.ParseQuantity(text)
			if err != nil {
				return 0, fmt.Errorf("resource %q: %w", name, err)
			}
			requested.Insert(size.Value())
		}
	}
	if text, ok := strings.CutPrefix(string(medium), string(v1.StorageMediumHugePagesPrefix)); ok {
		size, err := resource.ParseQuantity(text)
		if err != nil {
			return 0, fmt.Errorf("medium %q: %w", medium, err)
		}
		requested = requested.Intersection(sets.New(size.Value()))
	}
	switch sizes := requested.Delete(0).UnsortedList(); len(sizes) {
	case 0:
		return 0, fmt.Errorf("medium %s: the pod has no resource request for such huge pages", medium)
	case 1:
		return sizes[0], nil
	default:
		return 0, fmt.Errorf("medium %s: the pod requests several page sizes, so name one, as in HugePages-2Mi", medium)
	}
}
