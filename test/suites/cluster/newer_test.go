package cluster

import (
	"encoding/json"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// since skips a test unless the control plane has at least that minor version, which it returns.
func (f *fixture) since(minor uint) uint {
	have := labtest.Minor(f.T, cluster)
	if have < minor {
		f.Skipf("the control plane is 1.%d: set KUBERNETES_VERSION to 1.%d or later", have, minor)
	}
	return have
}

// newerPod returns an idle pod, with YAML merged into its spec and its container.
func (f *fixture) newerPod(name, spec, container string) *v1.Pod {
	pod := labtest.NewPod(name, node1, labtest.Shell("app", labtest.Idle))
	f.Must(yaml.UnmarshalStrict([]byte(spec), &pod.Spec))
	f.Must(yaml.UnmarshalStrict([]byte(container), &pod.Spec.Containers[0]))
	return pod
}

// stores reports whether a pod's spec has a field of this name, at any depth.
func (f *fixture) stores(pod *v1.Pod, field string) bool {
	stored, err := json.Marshal(pod.Spec)
	f.Must(err)
	return strings.Contains(string(stored), `"`+field+`"`)
}

func TestImageVolumeOfALaterControlPlaneIsHonoured(t *testing.T) {
	f := parallel(t)
	f.since(35)
	app := labtest.Shell("app", "test -x /image/pause")
	app.VolumeMounts = []v1.VolumeMount{{Name: "image", MountPath: "/image"}}
	pod := labtest.NewPod("image-volume", node1, app)
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod.Spec.Volumes = []v1.Volume{{Name: "image", VolumeSource: v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: lab.Pause}}}}
	f.AwaitEnd(f.Create(pod).Name, v1.PodSucceeded)
}
