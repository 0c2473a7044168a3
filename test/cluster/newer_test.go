package cluster

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"sigs.k8s.io/yaml"

	"keelson/test/lab"
	"keelson/test/labtest"
)

func TestFieldsOfALaterControlPlaneAreRefusedByName(t *testing.T) {
	f := parallel(t)
	server, err := client.Discovery().ServerVersion()
	f.Must(err)
	minor := version.MustParseGeneric(server.GitVersion).Minor()
	if minor < 35 {
		t.Skipf("the control plane is %s: set KUBERNETES_VERSION to 1.35 or later", server.GitVersion)
	}
	const projected = "volumes: [{name: v, projected: {sources: [%s]}}]"
	for i, c := range []struct {
		field           string
		since           uint // the release that has it on by default
		spec, container string
	}{
		{"hostnameOverride", 35, "hostnameOverride: other", ""},
		{"restartPolicy", 35, "", "restartPolicy: Never"},
		{"restartPolicyRules", 35, "", "{restartPolicy: Never, restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [42]}}]}"},
		{"fileKeyRef", 35, "volumes: [{name: v, emptyDir: {}}]", "env: [{name: A, valueFrom: {fileKeyRef: {volumeName: v, path: env, key: A}}}]"},
		{"clusterTrustBundle", 37, fmt.Sprintf(projected, "{clusterTrustBundle: {name: roots, path: roots.pem}}"), ""},
		{"podCertificate", 37, fmt.Sprintf(projected, "{podCertificate: {signerName: example.com/pods, keyType: ED25519, credentialBundlePath: id.pem}}"), ""},
	} {
		if minor < c.since {
			continue
		}
		pod := labtest.NewPod(fmt.Sprint("newer-", i), node1, labtest.Shell("app", labtest.Idle))
		f.Must(yaml.UnmarshalStrict([]byte(c.spec), &pod.Spec))
		f.Must(yaml.UnmarshalStrict([]byte(c.container), &pod.Spec.Containers[0]))
		stored, err := json.Marshal(f.Create(pod).Spec)
		f.Must(err)
		f.Must(labtest.Want(strings.Contains(string(stored), `"`+c.field+`"`), "the API server dropped %s: %s", c.field, stored))

		status := f.AwaitEnd(pod.Name, v1.PodFailed).Status
		if status.Reason != "PodFeatureUnsupported" || !strings.Contains(status.Message, "."+c.field) {
			t.Errorf("a pod with %s failed with %s: %s", c.field, status.Reason, status.Message)
		}
		if sandboxes, _ := f.InRuntime(node1, pod); len(sandboxes) > 0 {
			t.Errorf("the pod with %s has a sandbox", c.field)
		}
	}

	// Image volumes are on by default from 1.35, and are honoured.
	app := labtest.Shell("app", "test -x /image/pause")
	app.VolumeMounts = []v1.VolumeMount{{Name: "image", MountPath: "/image"}}
	pod := labtest.NewPod("image-volume", node1, app)
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod.Spec.Volumes = []v1.Volume{{Name: "image", VolumeSource: v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: lab.Pause}}}}
	f.AwaitEnd(f.Create(pod).Name, v1.PodSucceeded)
}
