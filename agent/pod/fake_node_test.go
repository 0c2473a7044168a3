package pod

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func keysOf[V any](w *world, held map[types.UID]V) (uids []types.UID) {
	w.do(func() { uids = slices.Collect(maps.Keys(held)) })
	return uids
}

// fakeVolumes is the world's disk.
type fakeVolumes struct{ *process }

func (v fakeVolumes) Sync(ctx context.Context, pod *v1.Pod) (time.Time, error) {
	return time.Time{}, act(ctx, v.process, "Mount", pod.UID, func() { v.folders[pod.UID], v.mounted[pod.UID], v.knows[pod.UID] = true, true, true })
}

func (v fakeVolumes) TearDown(ctx context.Context, uid types.UID) error {
	return act(ctx, v.process, "Unmount", uid, func() {
		v.checkFree(uid, "volumes")
		delete(v.mounted, uid)
	})
}

func (v fakeVolumes) RemovePodDir(uid types.UID) error {
	return act(context.Background(), v.process, "RemoveFolder", uid, func() {
		if v.checkFree(uid, "folder"); v.mounted[uid] {
			v.violate(heldWhileRunning, "the folder of %s was removed with its volumes mounted", uid)
		}
		if os.RemoveAll(v.root+"/pods/"+string(uid)) == nil {
			delete(v.folders, uid)
		}
	})
}

func (v fakeVolumes) PodDirs() ([]types.UID, error)    { return keysOf(v.world, v.folders), nil }
func (fakeVolumes) SupplementalGroups(*v1.Pod) []int64 { return nil }

func (fakeVolumes) ReadFile(context.Context, *v1.Pod, string, string, int64) ([]byte, error) {
	return nil, fs.ErrNotExist
}

// Mounts puts back the files of a container's volumes, as the real one does.
func (v fakeVolumes) Mounts(_ context.Context, pod *v1.Pod, c *v1.Container, _ map[string]string) ([]*rt.Mount, []*rt.Device, error) {
	v.do(func() { v.lives[pod.UID].prepared[c.Name] = time.Now() })
	return nil, nil, nil
}

type fakeCgroups struct{ *process }

func (c fakeCgroups) Ensure(pod *v1.Pod) (err error) {
	if c.do(func() { err = c.cgroupFault }); err != nil {
		return err
	}
	return act(context.Background(), c.process, "SetCgroup", pod.UID, func() { c.cgroups[pod.UID] = pod })
}

func (c fakeCgroups) Lost(pod *v1.Pod) (lost bool) {
	c.do(func() { lost = c.cgroups[pod.UID] == nil })
	return lost
}

func (c fakeCgroups) Remove(uid types.UID) error {
	return act(context.Background(), c.process, "RemoveCgroup", uid, func() {
		c.checkFree(uid, "cgroup")
		delete(c.cgroups, uid)
	})
}

func (c fakeCgroups) Pods() ([]types.UID, error)       { return keysOf(c.world, c.cgroups), nil }
func (fakeCgroups) Parent(*v1.Pod) string              { return "" }
func (fakeCgroups) MemoryUsage(*v1.Pod) (int64, error) { return 0, nil }
func (fakeCgroups) WatchOOM(ctx context.Context, _ *v1.Pod, _ string, _ func(int64)) error {
	<-ctx.Done()
	return nil
}

// deviceLabel marks a pod that needs a device. With the value "none", there is none for it.
const deviceLabel = "device"

type fakeDevices struct{ *process }

type noDevice struct{}

func (noDevice) Error() string                     { return "no device" }
func (noDevice) Refusal() (reason, message string) { return "UnexpectedAdmissionError", "no device" }

func (d fakeDevices) Assign(ctx context.Context, pod *v1.Pod) error {
	if pod.Labels[deviceLabel] == "none" {
		return noDevice{}
	}
	return act(ctx, d.process, "AssignDevice", pod.UID, func() { d.devices[pod.UID] = true })
}

func (d fakeDevices) Free(uid types.UID) {
	d.do(func() {
		if !d.crashed && d.devices[uid] {
			d.checkFree(uid, "device")
			delete(d.devices, uid)
		}
	})
}

func (d fakeDevices) Pods() []types.UID                                        { return keysOf(d.world, d.devices) }
func (fakeDevices) Rejected(*v1.Pod, string)                                   {}
func (fakeDevices) Needs(pod *v1.Pod) bool                                     { return pod.Labels[deviceLabel] != "" }
func (fakeDevices) Adjust(*v1.Pod, *v1.Container, *rt.LinuxContainerResources) {}
func (fakeDevices) Started(context.Context, *v1.Pod, *v1.Container, string)    {}
func (fakeDevices) Apply(context.Context, *v1.Pod, *v1.Container, *rt.ContainerConfig) error {
	return nil
}

type fakeImages struct{ *process }

func (fakeImages) Forget(types.UID) {}
func (i fakeImages) Ensure(ctx context.Context, pod *v1.Pod, c *v1.Container, _ *v1.ObjectReference, _ *rt.PodSandboxConfig, _ string) (*rt.Image, bool, error) {
	image, err := call(ctx, i.process, request{what: "Pull", subject: string(pod.UID) + "/" + c.Name}, func() (*rt.Image, error) { return &rt.Image{Id: c.Image}, nil })
	return image, false, err
}

// fakeObjects has one ConfigMap and one Secret. The keys of each hold its version.
type fakeObjects struct{ *process }

func (o fakeObjects) Track(pod *v1.Pod, wake func()) {
	o.do(func() { o.tracked[string(pod.UID)], o.followers[pod.UID] = true, wake })
}

func (o fakeObjects) Forget(uid types.UID) {
	o.do(func() {
		delete(o.tracked, string(uid))
		delete(o.followers, uid)
	})
}

func (o fakeObjects) ConfigMap(ctx context.Context, _, name string) (*v1.ConfigMap, error) {
	return call(ctx, o.process, request{what: "GetConfigMap", subject: name, reads: true}, func() (*v1.ConfigMap, error) {
		if o.configMapGone {
			return nil, apierrors.NewNotFound(v1.Resource("configmaps"), name)
		}
		return &v1.ConfigMap{Data: map[string]string{"a": fmt.Sprint(o.version), "b": fmt.Sprint(o.version)}}, nil
	})
}

func (o fakeObjects) Secret(ctx context.Context, _, name string) (*v1.Secret, error) {
	return call(ctx, o.process, request{what: "GetSecret", subject: name, reads: true}, func() (*v1.Secret, error) {
		value := fmt.Append(nil, o.version)
		if o.secretBinary {
			value = append(value, 0xff)
		}
		return &v1.Secret{Data: map[string][]byte{"a": value}}, nil
	})
}

// fakeNode is a Node whose addresses belong to a cloud controller.
type fakeNode struct {
	idle
	world *world
}

func (n fakeNode) IPs() []string {
	if n.world.noAddresses.Load() {
		return nil
	}
	return n.idle.IPs()
}

type fakeLogs struct{ *process }

func (l fakeLogs) Track(id, _ string) { l.do(func() { l.tracked[id] = true }) }
func (l fakeLogs) Forget(id string)   { l.do(func() { delete(l.tracked, id) }) }

// idle stands in for the parts that these tests ask nothing of, on a node with two CPUs.
type idle struct{}

var smallNode = func() *v1.Node {
	room := v1.ResourceList{v1.ResourceCPU: resource.MustParse("2"), v1.ResourceMemory: resource.MustParse("1Gi"), v1.ResourcePods: resource.MustParse("110")}
	return &v1.Node{Status: v1.NodeStatus{Capacity: room, Allocatable: room}}
}()

func (idle) Current() *v1.Node                                          { return smallNode }
func (idle) Refresh(context.Context) *v1.Node                           { return smallNode }
func (idle) IPs() []string                                              { return []string{"192.0.2.1"} }
func (idle) NetworkError() error                                        { return nil }
func (idle) RuntimeHandlers() []*rt.RuntimeHandler                      { return nil }
func (idle) ImagesChanged()                                             {}
func (idle) Adopt(types.UID, *rt.UserNamespace) error                   { return nil }
func (idle) Release(types.UID)                                          {}
func (idle) Holds(string, string) bool                                  { return false }
func (idle) Mirror(_, _ []*v1.Pod)                                      {}
func (idle) Get(*v1.Pod, *rt.RuntimeHandler) (*rt.UserNamespace, error) { return nil, nil }

func (idle) Record(_ types.UID, _ string, _, _ v1.ResourceRequirements) {}
func (idle) Recorded(types.UID, string) (_, _ *v1.ResourceRequirements) { return nil, nil }
func (idle) Forget(types.UID)                                           {}
