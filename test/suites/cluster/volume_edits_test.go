package cluster

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/labtest"
)

func configMapVolume(volume, name string, items ...v1.KeyToPath) v1.Volume {
	return v1.Volume{Name: volume, VolumeSource: v1.VolumeSource{
		ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: name}, Items: items},
	}}
}

// keepEditing gives the keys a and b of the ConfigMap and the Secret named edited one new value after another, until the test ends.
func (f *fixture) keepEditing() {
	f.Helper()
	meta, core := metav1.ObjectMeta{Name: "edited"}, client.CoreV1()
	data := func(version int) map[string]string {
		return map[string]string{"a": fmt.Sprintln(version), "b": fmt.Sprintln(version)}
	}
	_, err := core.ConfigMaps(f.NS).Create(f.Ctx, &v1.ConfigMap{ObjectMeta: meta, Data: data(0)}, metav1.CreateOptions{})
	f.Must(err)
	_, err = core.Secrets(f.NS).Create(f.Ctx, &v1.Secret{ObjectMeta: meta, StringData: data(0)}, metav1.CreateOptions{})
	f.Must(err)
	ctx, stop := context.WithCancel(f.Ctx)
	var editing sync.WaitGroup
	f.Cleanup(func() { stop(); editing.Wait() })
	editing.Go(func() {
		for version := 1; ctx.Err() == nil; version++ {
			_, err := core.ConfigMaps(f.NS).Update(ctx, &v1.ConfigMap{ObjectMeta: meta, Data: data(version)}, metav1.UpdateOptions{})
			if err == nil {
				_, err = core.Secrets(f.NS).Update(ctx, &v1.Secret{ObjectMeta: meta, StringData: data(version)}, metav1.UpdateOptions{})
			}
			if err != nil && ctx.Err() == nil {
				f.Errorf("edit: %v", err)
			}
			time.Sleep(50 * time.Millisecond)
		}
	})
}

func TestSubPathsHaveOneWholeVersionWhileTheirSourceIsEdited(t *testing.T) {
	f := parallel(t)
	f.keepEditing()
	items := []v1.KeyToPath{{Key: "a", Path: "a"}, {Key: "a", Path: "dir/a"}, {Key: "b", Path: "dir/b"}}
	volumes := map[string]v1.Volume{
		"configmap": configMapVolume("data", "edited", items...),
		"secret":    {Name: "data", VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "edited", Items: items}}},
		"projected": {Name: "data", VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
			{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: v1.LocalObjectReference{Name: "edited"}, Items: items}},
		}}}},
	}
	for name, volume := range volumes {
		// It reads its parts only once the volume has moved on.
		app := labtest.Shell("app", `until [ "$(cat /whole/a)" -gt "$(cat /file)" ]; do sleep 0.1; done; cat /file /dir/a /dir/b`)
		app.VolumeMounts = []v1.VolumeMount{
			{Name: "data", MountPath: "/file", SubPath: "a"}, {Name: "data", MountPath: "/dir", SubPath: "dir"}, {Name: "data", MountPath: "/whole"},
		}
		pod := labtest.NewPod(name, node1, app)
		pod.Spec.RestartPolicy, pod.Spec.Volumes = v1.RestartPolicyNever, []v1.Volume{volume}
		f.Create(pod)
	}
	for name := range volumes {
		f.AwaitEnd(name, v1.PodSucceeded)
		if got := strings.Fields(f.Logs(name, v1.PodLogOptions{})); len(got) != 3 || got[0] != got[1] || got[0] != got[2] {
			t.Errorf("pod %s read %q, want one version three times", name, got)
		}
	}
}

func TestANewPodGetsAnImmutableObjectThatWasMadeAgain(t *testing.T) {
	f := parallel(t)
	meta, core := metav1.ObjectMeta{Name: "fixed"}, client.CoreV1()
	start := func(colour string) *v1.Pod {
		data := map[string]string{"colour": colour}
		_, err := core.ConfigMaps(f.NS).Create(f.Ctx, &v1.ConfigMap{ObjectMeta: meta, Immutable: new(true), Data: data}, metav1.CreateOptions{})
		f.Must(err)
		_, err = core.Secrets(f.NS).Create(f.Ctx, &v1.Secret{ObjectMeta: meta, Immutable: new(true), StringData: data}, metav1.CreateOptions{})
		f.Must(err)
		app := labtest.Shell("app", labtest.Idle)
		app.VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data"}}
		app.EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "fixed"}}}}
		pod := labtest.NewPod(colour, node2, app)
		pod.Spec.Volumes = []v1.Volume{configMapVolume("data", "fixed")}
		return f.Start(pod)
	}
	old := start("red")
	f.Must(core.ConfigMaps(f.NS).Delete(f.Ctx, "fixed", metav1.DeleteOptions{}))
	f.Must(core.Secrets(f.NS).Delete(f.Ctx, "fixed", metav1.DeleteOptions{}))
	const both = "echo $(cat /data/colour) $colour"
	f.Must(f.Prints(start("green"), both, "green green")())
	f.Must(f.Prints(old, both, "red red")())
}

func TestAnAppKeepsItsTokenWhenADebugContainerIsAdded(t *testing.T) {
	f := parallel(t)
	app := labtest.Shell("app", labtest.Idle)
	app.SecurityContext = &v1.SecurityContext{RunAsUser: new(int64(1000))}
	app.VolumeMounts = []v1.VolumeMount{{Name: "identity", MountPath: "/identity"}}
	pod := labtest.NewPod("debugged", node2, app)
	pod.Spec.Volumes = []v1.Volume{{Name: "identity", VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{
		DefaultMode: new(int32(0o400)),
		Sources: []v1.VolumeProjection{
			{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token"}},
			{DownwardAPI: &v1.DownwardAPIProjection{Items: []v1.DownwardAPIVolumeFile{
				{Path: "labels", Mode: new(int32(0o444)), FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.labels"}},
			}}},
		},
	}}}}
	pod = f.Start(pod)
	debug := fmt.Sprintf(`{"spec": {"ephemeralContainers": [{"name": "debug", "image": %q, "command": ["true"]}]}}`, app.Image)
	_, err := f.Pods.Patch(f.Ctx, pod.Name, types.StrategicMergePatchType, []byte(debug), metav1.PatchOptions{}, "ephemeralcontainers")
	f.Must(err)
	_, err = f.Pods.Patch(f.Ctx, pod.Name, types.MergePatchType, []byte(`{"metadata": {"labels": {"seen": "yes"}}}`), metav1.PatchOptions{})
	f.Must(err)
	f.Eventually("the volume to be written again", f.Prints(pod, "cat /identity/labels", `seen="yes"`))
	f.Must(f.Prints(pod, "head -c 3 /identity/token", "eyJ")())
}
