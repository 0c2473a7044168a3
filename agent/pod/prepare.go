package pod

import (
	"context"
	"errors"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri/images"
	"keelson/cri/spec"
	"keelson/internal/podspec"
	"keelson/internal/writes"
	"keelson/volumes"
)

// pullErrorShown is how long ErrImagePull stays in the status before ImagePullBackOff follows.
const pullErrorShown = 2 * time.Second

func (w *worker) setCgroup(j job) effect {
	before, envelope := w.state.Cgroup, w.state.CgroupTarget()
	return func(ctx context.Context) (func(), error) {
		if limit := memoryLimit(envelope); before != nil && shrinks(memoryLimit(before), limit) {
			usage, err := w.Cgroups.MemoryUsage(envelope)
			if err != nil {
				return nil, err
			}
			if usage >= limit {
				return nil, belowUsage("pod", limit, usage)
			}
		}
		err := w.Cgroups.Ensure(envelope)
		writes.Report(ctx, cgroupWrite(j.pod), err)
		if err != nil {
			w.warn(j.pod, "", "FailedToCreatePodContainer", "unable to ensure pod container exists: %v", err)
			return nil, err
		}
		return func() { w.state.Cgroup = envelope }, nil
	}
}

func cgroupWrite(pod *v1.Pod) writes.Write {
	return writes.Write{Target: writes.Kernel, Kind: "pod cgroup", Object: nameOf(pod).String(), Pod: pod.UID}
}

// dropCgroupWrite takes a failed write off the list once the pod has ended, or has its old size back.
func (w *worker) dropCgroupWrite(ctx context.Context) {
	s, key := &w.state, plan.Key{Kind: plan.SetCgroup}
	_, failed := s.Failures[key]
	if s.Termination() != nil || failed && s.Cgroup != nil && !s.Resizing() {
		writes.Report(ctx, cgroupWrite(s.Pod), nil)
	}
}

// memoryLimit returns the limit of a pod's cgroup, or 0 if it has none.
func memoryLimit(pod *v1.Pod) int64 {
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Ephemeral && c.Resources.Limits.Memory().IsZero() {
			return 0
		}
	}
	limits := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})
	return limits.Memory().Value()
}

func (w *worker) mount(j job) effect {
	changes := w.volumes.changes
	return func(ctx context.Context) (func(), error) {
		next, err := w.Volumes.Sync(ctx, j.pod)
		if err == nil {
			return func() { w.state.Mounted, w.volumes.synced, w.volumes.next = true, changes, next }, nil
		}
		if joined, ok := err.(interface{ Unwrap() []error }); ok && ctx.Err() == nil {
			for _, each := range joined.Unwrap() {
				if failed, ok := errors.AsType[*volumes.Error](each); ok && failed.Device {
					w.warn(j.pod, "", "FailedMapVolume", "MapVolume.MapPodDevice failed for volume %q : %v", failed.Volume, failed.Err)
				} else if ok {
					w.warn(j.pod, "", "FailedMount", "MountVolume.SetUp failed for volume %q : %v", failed.Volume, failed.Err)
				}
			}
		}
		return nil, err
	}
}

func (w *worker) pull(j job) effect {
	return func(ctx context.Context) (func(), error) {
		c, _ := podspec.Container(j.pod, j.Container)
		described, _, err := w.describe(ctx, j, 0)
		if err != nil {
			return nil, err
		}
		sandbox, err := spec.Sandbox(w.specNode(), described)
		if err != nil {
			return nil, err
		}
		pulling, stop := context.WithCancel(ctx)
		defer stop()
		w.working.Go(func() { w.followPull(pulling, j) })
		var image *rt.Image
		for _, wanted := range append(volumeImages(j.pod, c), c) {
			var pulled bool
			image, pulled, err = w.Images.Ensure(ctx, j.pod, wanted, podspec.Reference(j.pod, c.Name), sandbox, described.Handler)
			if failed, ok := errors.AsType[*images.Error](err); ok {
				w.warn(j.pod, c.Name, "Failed", "Error: %s", failed.Reason)
				wait := &waitError{failed.Reason, failed.Message, failed.RetryAt}
				if failed.Reason == "ErrImagePull" {
					wait.retryAt = time.Now().Add(pullErrorShown)
				}
				return nil, wait
			} else if err != nil {
				return nil, err
			}
			if pulled {
				w.Node.ImagesChanged()
			}
		}
		return func() { w.state.Images[c.Name], w.images[c.Name] = plan.Image{Name: j.Image}, image }, nil
	}
}

// volumeImages returns the image volumes that a container mounts, each in the form of a container to pull for.
func volumeImages(pod *v1.Pod, c *v1.Container) (all []*v1.Container) {
	for _, volume := range pod.Spec.Volumes {
		if volume.Image != nil && slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return m.Name == volume.Name }) {
			all = append(all, &v1.Container{Name: c.Name, Image: volume.Image.Reference, ImagePullPolicy: volume.Image.PullPolicy})
		}
	}
	return all
}
