package storage

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/test/harness/csi/loop"
	"keelson/test/harness/csi/rig"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

type fixture struct{ *labtest.Fixture }

// serial begins a test that may disturb the nodes.
func serial(t *testing.T) fixture { return fixture{labtest.Begin(t, cluster)} }

func parallel(t *testing.T) fixture {
	t.Parallel()
	return serial(t)
}

// A volume begins with its ID as its seed. Each pod that uses it leaves its own name as the mark.
type volume struct {
	rig.Volume
	users []*v1.Pod
	mark  string
}

func (v *volume) block() bool { return v.Mode == v1.PersistentVolumeBlock }

func files(claim string) rig.Volume { return rig.Volume{Claim: claim} }
func device(claim string) rig.Volume {
	return rig.Volume{Claim: claim, Mode: v1.PersistentVolumeBlock}
}

// growable is XFS, which unlike ext4 grows without CAP_SYS_RESOURCE.
func growable(claim string) rig.Volume { return rig.Volume{Claim: claim, FSType: "xfs", MiB: 320} }

// provision makes a volume and seeds it.
func (f fixture) provision(spec rig.Volume) *volume {
	f.Helper()
	spec.Namespace = f.NS
	v := &volume{Volume: spec}
	f.Must(driver.Provision(f.Ctx, spec))
	f.Cleanup(func() {
		if calls, err := driver.Store.Calls(v.ID()); f.Failed() {
			f.Logf("the driver's calls about %s (error: %v):", v.ID(), err)
			for _, call := range calls[max(0, len(calls)-30):] {
				f.Log(call)
			}
		}
	})
	if v.block() {
		f.On(node1, fmt.Sprintf("echo %s | dd of=%s conv=notrunc", v.ID(), driver.Store.Image(v.ID())))
	} else {
		f.inside(v, "echo "+v.ID()+" >seed && touch mark")
	}
	return v
}

// inside runs a script in the file system of a volume that is not in use.
func (f fixture) inside(v *volume, script string) string {
	f.Helper()
	out := f.On(node1, fmt.Sprintf(`set -e; d=$(mktemp -d); mount -o loop %s $d; trap 'umount $d' EXIT; (cd $d && %s)`, driver.Store.Image(v.ID()), script))
	f.Eventually("the test's own loop device to go", func() error { return noDevice(v) })
	return out
}

func noDevice(v *volume) error {
	name, err := driver.Store.Device(v.ID())
	return errors.Join(err, labtest.Want(name == "", "it is on %s", name))
}

// user describes a pod that marks a volume, prints its seed, and idles.
func user(name string, node *lab.Node, v *volume) *v1.Pod {
	app := labtest.Shell("app", fmt.Sprintf("echo %s >/data/mark && cat /data/seed; %s", name, labtest.Idle))
	app.VolumeMounts = []v1.VolumeMount{{Name: v.Claim, MountPath: "/data"}}
	if v.block() {
		app = labtest.Shell("app", fmt.Sprintf("echo %s | dd of=/dev/data bs=512 seek=1 conv=notrunc,sync,fsync 2>/dev/null && head -n 1 /dev/data; %s", name, labtest.Idle))
		app.VolumeDevices = []v1.VolumeDevice{{Name: v.Claim, DevicePath: "/dev/data"}}
	}
	pod := labtest.NewPod(name, node, app)
	pod.Spec.Volumes = []v1.Volume{v.Source()}
	return pod
}

// use creates a pod that uses a volume.
func (f fixture) use(v *volume, pod *v1.Pod) *v1.Pod {
	f.Helper()
	pod = f.Create(pod)
	v.users = append(v.users, pod)
	return pod
}

// awaitMounted waits until a volume's latest user has read and written it.
func (f fixture) awaitMounted(v *volume) *v1.Pod {
	f.Helper()
	pod := f.Await(v.users[len(v.users)-1].Name, "is Ready", labtest.IsReady)
	f.Eventually("pod "+pod.Name+" to print the volume's seed", func() error {
		// This fails for a moment after a change of agent.
		text, err := f.Pods.GetLogs(pod.Name, &v1.PodLogOptions{}).DoRaw(f.Ctx)
		return errors.Join(err, labtest.Want(string(text) == v.ID()+"\n", "it printed %q", text))
	})
	v.mark = pod.Name
	return pod
}

// deleteUsers deletes those of a volume's users that are still there.
func (f fixture) deleteUsers(v *volume, graceSeconds int64) {
	f.Helper()
	for _, pod := range v.users {
		if err := f.Pods.Delete(f.Ctx, pod.Name, *metav1.NewDeleteOptions(graceSeconds)); !apierrors.IsNotFound(err) {
			f.Must(err)
		}
	}
}

// release deletes the volumes' users, and checks that they leave nothing behind but their data.
func (f fixture) release(volumes ...*volume) {
	f.Helper()
	for _, v := range volumes {
		f.deleteUsers(v, 5)
	}
	for _, v := range volumes {
		f.awaitReleased(v)
	}
}

func (f fixture) awaitReleased(v *volume) {
	f.Helper()
	f.Eventually("volume "+v.Claim+" to be released", func() error {
		holder := driver.Store.AttachedTo(v.ID())
		if holder != "" {
			return fmt.Errorf("it is attached to %s: %w", holder, errors.Join(f.traces(node1, v), f.traces(node2, v)))
		}
		return errors.Join(noDevice(v), f.traces(node1, v), f.traces(node2, v))
	})
	for _, call := range f.calls(v) {
		if call.Code == codes.FailedPrecondition {
			f.Errorf("a call about %s came out of order: %v", v.Claim, call)
		}
	}
	var data string
	if v.block() {
		data = f.On(node1, "head -c 1024 "+driver.Store.Image(v.ID())+` | tr -d '\0'`)
	} else {
		data = f.inside(v, "cat seed mark")
	}
	if want := strings.TrimSpace(v.ID() + "\n" + v.mark); data != want {
		f.Errorf("volume %s holds %q, want %q", v.Claim, data, want)
	}
}

// traces reports what a node still has of a volume and of its users.
func (f fixture) traces(node *lab.Node, v *volume) error {
	mounts, err := os.ReadFile(node.Path("/proc/1/mountinfo"))
	places := labtest.Lines(string(mounts))
	for _, pattern := range []string{"pods/*", "plugins/kubernetes.io/csi/*/*", "plugins/kubernetes.io/csi/volumeDevices/*/*"} {
		paths, _ := filepath.Glob(node.Path("/var/lib/kubelet/" + pattern)) // the patterns are well formed
		places = append(places, paths...)
	}
	names := []string{v.ID(), fmt.Sprintf("%x", sha256.Sum256([]byte(v.ID())))}
	for _, pod := range v.users {
		names = append(names, string(pod.UID))
	}
	for _, place := range places {
		if slices.ContainsFunc(names, func(name string) bool { return strings.Contains(place, name) }) {
			err = errors.Join(err, fmt.Errorf("%s has %s", node.Name, place))
		}
	}
	return errors.Join(err, labtest.Want(!f.inUse(node, v), "%s reports it in use", node.Name))
}

func (f fixture) inUse(node *lab.Node, v *volume) bool {
	f.Helper()
	stored, err := f.Client.CoreV1().Nodes().Get(f.Ctx, node.Name, metav1.GetOptions{})
	f.Must(err)
	return slices.Contains(stored.Status.VolumesInUse, v.UniqueName())
}

func (f fixture) calls(v *volume) []loop.Call {
	f.Helper()
	calls, err := driver.Store.Calls(v.ID())
	f.Must(err)
	return calls
}

// assertCalls checks how often a method has been called about a volume.
func (f fixture) assertCalls(v *volume, method string, want int) {
	f.Helper()
	if got := slices.DeleteFunc(f.calls(v), func(c loop.Call) bool { return c.Method != method }); len(got) != want {
		f.Errorf("%s was called %d times about %s, want %d", method, len(got), v.Claim, want)
	}
}

// hold makes a call about a volume wait, at most until the test ends.
func (f fixture) hold(v *volume, method string, at loop.Moment) loop.Hold {
	f.Helper()
	h := driver.Store.Hold(v.ID(), method, at)
	f.Must(h.Set())
	f.Cleanup(func() { f.Must(h.Release()) })
	return h
}

func (f fixture) awaitReached(h loop.Hold) {
	f.Helper()
	f.Eventually("a call to reach "+filepath.Base(string(h)), func() error { return labtest.Want(h.Reached(), "none has") })
}

// expand doubles a volume, up to the node's part. Stock would see that only at its pod's next sync,
// which a change to the pod brings forward.
func (f fixture) expand(v *volume) {
	f.Helper()
	v.MiB = 2 * max(v.MiB, 16)
	f.Must(driver.Expand(f.Ctx, v.Volume, v.MiB))
	touch := fmt.Appendf(nil, `{"metadata": {"annotations": {"size": "%d"}}}`, v.MiB)
	_, err := f.Pods.Patch(f.Ctx, v.users[len(v.users)-1].Name, types.MergePatchType, touch, metav1.PatchOptions{})
	f.Must(err)
}

// awaitExpanded waits until the claim shows the new size, and checks that the pod has it.
func (f fixture) awaitExpanded(v *volume, pod *v1.Pod) {
	f.Helper()
	f.Eventually("claim "+v.Claim+" to show its new size", func() error {
		claim, err := f.Client.CoreV1().PersistentVolumeClaims(f.NS).Get(f.Ctx, v.Claim, metav1.GetOptions{})
		f.Must(err)
		s := claim.Status
		// From 1.37, a controller keeps this condition on every claim.
		resizing := slices.ContainsFunc(s.Conditions, func(c v1.PersistentVolumeClaimCondition) bool { return c.Type != "Unused" })
		return labtest.Want(s.Capacity.Storage().Value() == v.MiB<<20 && !resizing && len(s.AllocatedResourceStatuses) == 0, "its status is %v", &s)
	})
	// XFS keeps 64 MiB for its log.
	check := fmt.Sprintf(`[ $(($(stat -f -c '%%b * %%S' /data) >> 20)) -ge %d ] && echo grown || df -m /data`, v.MiB-80)
	if v.block() {
		check = fmt.Sprintf(`[ $(blockdev --getsize64 /dev/data) = %d ] && echo grown || blockdev --getsize64 /dev/data`, v.MiB<<20)
	}
	f.Eventually("pod "+pod.Name+" to have the new size", f.Prints(pod, check, "grown"))
}

// stopDriver ends a node's driver, at most until the test ends.
func (f fixture) stopDriver(node *lab.Node, signal syscall.Signal) {
	f.Helper()
	f.Cleanup(func() {
		if _, running := node.PID(rig.Daemon); !running {
			f.Must(driver.StartDriver(f.Ctx, node))
		}
	})
	f.Must(node.StopDaemon(f.Ctx, rig.Daemon, signal))
}

// awaitStats waits until the node's summary measures a claim. Each request must be answered.
func (f fixture) awaitStats(node *lab.Node, claim string) (found statsapi.VolumeStats) {
	f.Helper()
	f.Eventually("/stats/summary to measure claim "+claim, func() error {
		ctx, cancel := context.WithTimeout(f.Ctx, labtest.WaitTimeout/3)
		defer cancel()
		body, err := f.Client.CoreV1().RESTClient().Get().AbsPath("/api/v1/nodes", node.Name, "proxy/stats/summary").DoRaw(ctx)
		f.Must(err)
		var summary statsapi.Summary
		f.Must(json.Unmarshal(body, &summary))
		for _, pod := range summary.Pods {
			for _, found = range pod.VolumeStats {
				if found.PVCRef != nil && *found.PVCRef == (statsapi.PVCReference{Name: claim, Namespace: f.NS}) && found.CapacityBytes != nil {
					return nil
				}
			}
		}
		return fmt.Errorf("none of its %d pods has it", len(summary.Pods))
	})
	return found
}
