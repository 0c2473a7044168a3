package cluster

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/version"
	"sigs.k8s.io/yaml"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// since skips a test unless the control plane has at least that minor version, which it returns.
func (f *fixture) since(minor uint) uint {
	server, err := client.Discovery().ServerVersion()
	f.Must(err)
	have := version.MustParseGeneric(server.GitVersion).Minor()
	if have < minor {
		f.Skipf("the control plane is %s: set KUBERNETES_VERSION to 1.%d or later", server.GitVersion, minor)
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

func (f *fixture) assertRefusedFor(pod *v1.Pod, field string) {
	status := f.AwaitEnd(pod.Name, v1.PodFailed).Status
	if status.Reason != "PodFeatureUnsupported" || !strings.Contains(status.Message, "."+field) {
		f.Errorf("a pod with %s failed with %s: %s", field, status.Reason, status.Message)
	}
	if sandboxes, _ := f.InRuntime(node1, pod); len(sandboxes) > 0 {
		f.Errorf("the pod with %s has a sandbox", field)
	}
}

// A default API server drops the fields that are still alpha. The unit tests of admission cover those.
func TestFieldsOfALaterControlPlaneAreRefusedByName(t *testing.T) {
	f := parallel(t)
	minor := f.since(36)
	for i, c := range []struct {
		field           string
		since           uint // the release that has it on by default
		spec, container string
	}{
		{"restartPolicyRules", 36, "", "{restartPolicy: Never, restartPolicyRules: [{action: RestartAllContainers, exitCodes: {operator: In, values: [42]}}]}"},
	} {
		if minor < c.since {
			continue
		}
		pod := f.Create(f.newerPod(fmt.Sprint("newer-", i), c.spec, c.container))
		f.Must(labtest.Want(f.stores(pod, c.field), "the API server dropped %s", c.field))
		f.assertRefusedFor(pod, c.field)
	}
}

func TestExtendedResourceBackedByAClaimIsRefusedByName(t *testing.T) {
	f := parallel(t)
	f.since(37)
	// The test does the scheduler's part: it records the claim, and then binds the pod.
	pod := f.newerPod("claimant", "schedulerName: by-hand", "resources: {limits: {example.com/gpu: '1'}}")
	pod.Spec.NodeName = ""
	pod = f.Create(pod)
	const claim = `{"status": {"extendedResourceClaimStatus": {"resourceClaimName": "gpu",
		"requestMappings": [{"containerName": "app", "resourceName": "example.com/gpu", "requestName": "first"}]}}}`
	_, err := f.Pods.Patch(f.Ctx, pod.Name, types.MergePatchType, []byte(claim), metav1.PatchOptions{}, "status")
	f.Must(err)
	f.Must(f.Pods.Bind(f.Ctx, &v1.Binding{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Target: v1.ObjectReference{Kind: "Node", Name: node1.Name},
	}, metav1.CreateOptions{}))
	f.assertRefusedFor(pod, "extendedResourceClaimStatus")
}

// The API server refuses these, since the Node does not declare the features.
func TestResizesOfALaterControlPlaneAreRefusedByName(t *testing.T) {
	f := parallel(t)
	f.since(37)
	initContainer := "initContainers: [{name: init, image: '" + lab.Busybox + "', command: ['true'], resources: {requests: {cpu: 10m}}}]"
	for i, c := range []struct{ feature, spec, patch string }{
		{"InPlacePodLevelResourcesVerticalScaling", "resources: {requests: {cpu: 10m}}", `{"spec": {"resources": {"requests": {"cpu": "20m"}}}}`},
		{"InPlacePodVerticalScalingInitContainers", initContainer, `{"spec": {"initContainers": [{"name": "init", "resources": {"requests": {"cpu": "20m"}}}]}}`},
	} {
		pod := f.Start(f.newerPod(fmt.Sprint("resized-", i), c.spec, ""))
		_, err := f.Pods.Patch(f.Ctx, pod.Name, types.StrategicMergePatchType, []byte(c.patch), metav1.PatchOptions{}, "resize")
		if !apierrors.IsForbidden(err) || !strings.Contains(err.Error(), c.feature) {
			t.Errorf("a resize that needs %s: got %v, want a refusal that names it", c.feature, err)
		}
	}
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
