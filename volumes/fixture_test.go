package volumes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/safepath"
	"keelson/volumes/csi"
)

const isolated = "KEELSON_TEST_MOUNT_NAMESPACE"

// TestMain runs the tests again in a mount namespace of their own, where it can.
func TestMain(m *testing.M) {
	if os.Getenv(isolated) == "" && os.Geteuid() == 0 {
		child := exec.Command("/proc/self/exe", os.Args[1:]...)
		child.Env = append(os.Environ(), isolated+"=1")
		child.Stdout, child.Stderr = os.Stdout, os.Stderr
		child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		if child.Start() == nil {
			_ = child.Wait()
			os.Exit(child.ProcessState.ExitCode())
		}
	}
	os.Exit(m.Run())
}

// A fixture is a node's volumes, and the API as they see it.
type fixture struct {
	*Volumes
	t            *testing.T
	root         string
	config       map[string]string // of every ConfigMap and Secret; nil if there are none
	token        string
	refresh      time.Time
	outage       error
	delay        time.Duration // of a ConfigMap
	claim        *v1.PersistentVolumeClaim
	pv           *v1.PersistentVolume
	warnings     chan string
	normalEvents chan string
	// refreshes and restarts record the calls to Workers.
	refreshes chan types.UID
	restarts  []string
	immutable bool
}

func newFixture(t *testing.T) *fixture {
	if os.Getenv(isolated) == "" {
		t.Skip("needs root and a mount namespace")
	}
	f := &fixture{t: t, root: t.TempDir(), token: "one", config: map[string]string{"key": "one"}, warnings: make(chan string, 16), normalEvents: make(chan string, 16)}
	f.refreshes = make(chan types.UID, 64)
	t.Cleanup(func() { must(t, safepath.UnmountAndRemoveAll(context.Background(), f.root)) })
	f.restart()
	return f
}

func (f *fixture) restart() { f.restartWith(nil) }

func (f *fixture) restartWith(drivers *csi.Options) {
	f.Volumes = New(Options{
		RootDir: f.root, Objects: f, Workers: f, CSI: drivers,
		Node: func() *v1.Node {
			return &v1.Node{Status: v1.NodeStatus{Allocatable: v1.ResourceList{"memory": resource.MustParse("1Gi")}}}
		},
		Event: func(_ *v1.Pod, kind, reason, _ string) {
			map[string]chan string{v1.EventTypeWarning: f.warnings, v1.EventTypeNormal: f.normalEvents}[kind] <- reason
		},
	})
}

func (f *fixture) Refresh(uid types.UID) { f.refreshes <- uid }

func (f *fixture) RestartContainers(_ types.UID, names []string, _ string) {
	f.restarts = append(f.restarts, names...)
}

func (f *fixture) ConfigMap(ctx context.Context, _, name string) (*v1.ConfigMap, error) {
	if f.delay > 0 {
		select {
		case <-time.After(f.delay):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	if f.config == nil {
		return nil, apierrors.NewNotFound(v1.Resource("configmap"), name)
	}
	return &v1.ConfigMap{Data: f.config, Immutable: new(f.immutable)}, f.outage
}

func (f *fixture) Secret(context.Context, string, string) (*v1.Secret, error) {
	return &v1.Secret{Data: map[string][]byte{"key": []byte(f.config["key"])}}, f.outage
}

func (f *fixture) Token(context.Context, *v1.Pod, []string, int64) (string, time.Time, error) {
	return f.token, f.refresh, f.outage
}

func (f *fixture) PersistentVolumeClaim(context.Context, string, string) (*v1.PersistentVolumeClaim, error) {
	return f.claim, f.outage
}

func (f *fixture) PersistentVolume(context.Context, string) (*v1.PersistentVolume, error) {
	return f.pv, f.outage
}

func (f *fixture) UpdateClaimStatus(_ context.Context, _, claim *v1.PersistentVolumeClaim) (*v1.PersistentVolumeClaim, error) {
	f.claim = claim
	return claim, nil
}

// podWith returns a pod that mounts one volume, named data.
func podWith(uid types.UID, source v1.VolumeSource) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: string(uid), UID: uid}, Spec: v1.PodSpec{
		SecurityContext: &v1.PodSecurityContext{},
		Volumes:         []v1.Volume{{Name: "data", VolumeSource: source}},
		Containers:      []v1.Container{{Name: "app", VolumeMounts: []v1.VolumeMount{{Name: "data", MountPath: "/data"}}}},
	}}
}

// start does what precedes a container's start, and returns the host path of its first mount.
func (f *fixture) start(pod *v1.Pod) string {
	f.t.Helper()
	path, err := f.tryStart(pod)
	must(f.t, err)
	return path
}

func (f *fixture) tryStart(pod *v1.Pod) (string, error) {
	if _, err := f.Sync(f.t.Context(), pod); err != nil {
		return "", err
	}
	mounts, devices, err := f.Mounts(f.t.Context(), pod, &pod.Spec.Containers[0], nil)
	if err != nil {
		return "", err
	} else if len(devices) > 0 {
		return devices[0].HostPath, nil
	}
	return mounts[0].HostPath, nil
}

func (f *fixture) wantFailure(pod *v1.Pod, text string) {
	f.t.Helper()
	if _, err := f.tryStart(pod); !strings.Contains(fmt.Sprint(err), text) {
		f.t.Errorf("got %v, want an error with %q", err, text)
	}
}

// remove removes the last pods as a new process would, and checks that nothing is left.
func (f *fixture) remove(uids ...types.UID) {
	f.t.Helper()
	f.restart()
	for _, uid := range slices.Concat(uids, uids) {
		must(f.t, f.RemovePodDir(uid))
	}
	mounts, mountsErr := mountinfo.GetMounts(mountinfo.PrefixFilter(f.root))
	pods, podsErr := f.PodDirs()
	if err := errors.Join(mountsErr, podsErr); err != nil || len(mounts)+len(pods) > 0 {
		f.t.Errorf("%d mounts and the pods %v remain (%v)", len(mounts), pods, err)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, text string) {
	t.Helper()
	must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o600)))
}

func wantText(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

// wantAccess compares a file's mode and owners, as in "-rw-r----- 0:2000".
func wantAccess(t *testing.T, path, want string) {
	t.Helper()
	info, err := os.Stat(path)
	must(t, err)
	if got := fmt.Sprintf("%v %d:%d", info.Mode(), info.Sys().(*syscall.Stat_t).Uid, groupOf(info)); got != want {
		t.Errorf("%s is %s, want %s", path, got, want)
	}
}

func wantAbsent(t *testing.T, path string) {
	t.Helper()
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%s should not exist: %v", path, err)
	}
}

// wait returns when no resync is running.
func (r *resync) wait(ctx context.Context) error {
	err := r.busy.Acquire(ctx, 1)
	if err == nil {
		r.busy.Release(1)
	}
	return err
}
