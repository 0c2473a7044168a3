package volumes

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestAFileIsReadOnlyFromAnEmptyDir(t *testing.T) {
	f := newFixture(t)
	pod := podWith("a", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	write(t, f.start(pod)+"/env", "text")
	// The container that reads the file need not mount the volume, and the one that wrote it may have ended.
	pod = pod.DeepCopy()
	pod.Spec.InitContainers, pod.Spec.Containers = pod.Spec.Containers, []v1.Container{{Name: "reader"}}
	f.restart()
	_, err := f.Sync(t.Context(), pod)
	must(t, err)
	for _, path := range []string{"env", "/env"} {
		if data, err := f.ReadFile(t.Context(), pod, "data", path, 4); string(data) != "text" {
			t.Errorf("%s: got %q and %v", path, data, err)
		}
	}

	onHost := podWith("b", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: t.TempDir()}})
	write(t, f.start(onHost)+"/env", "text")
	for _, volume := range []string{"data", "absent"} {
		if data, err := f.ReadFile(t.Context(), onHost, volume, "env", 4); err == nil {
			t.Errorf("read %q from volume %s", data, volume)
		}
	}
	f.remove("a", "b")
}
