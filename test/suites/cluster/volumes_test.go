package cluster

import (
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func settings(colour string) *v1.ConfigMap {
	return &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "settings"}, Data: map[string]string{"colour": colour}}
}

// configuredPod creates the ConfigMap settings, and describes a pod that has it at /settings.
func (f *fixture) configuredPod(node *lab.Node, app v1.Container) *v1.Pod {
	f.Helper()
	_, err := client.CoreV1().ConfigMaps(f.NS).Create(f.Ctx, settings("red"), metav1.CreateOptions{})
	f.Must(err)
	app.VolumeMounts = append(app.VolumeMounts, v1.VolumeMount{Name: "settings", MountPath: "/settings"})
	pod := labtest.NewPod("configured", node, app)
	pod.Spec.Volumes = []v1.Volume{{Name: "settings", VolumeSource: v1.VolumeSource{
		ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}},
	}}}
	return pod
}

func (f *fixture) editSettings(pod *v1.Pod, colour string) {
	f.Helper()
	_, err := client.CoreV1().ConfigMaps(f.NS).Update(f.Ctx, settings(colour), metav1.UpdateOptions{})
	f.Must(err)
	f.Eventually("the edit to reach the file", f.Prints(pod, "cat /settings/colour", colour))
}

func TestConfigMapEditReachesTheFile(t *testing.T) {
	f := parallel(t)
	pod := f.Start(f.configuredPod(node1, labtest.Shell("app", labtest.Idle)))
	f.Must(f.Prints(pod, "cat /settings/colour", "red")())

	f.editSettings(pod, "green")
	f.editSettings(pod, "blue")
	f.AssertUndisturbed(pod)
}

func TestSubPathMountsAgainAfterItsConfigMapChanged(t *testing.T) {
	f := parallel(t)
	app := labtest.Shell("app", "trap 'exit 0' TERM; until [ -e /tmp/leave ]; do sleep 0.1; done; sleep 1")
	app.VolumeMounts = []v1.VolumeMount{{Name: "settings", MountPath: "/colour", SubPath: "colour"}}
	pod := f.Start(f.configuredPod(node2, app))
	f.editSettings(pod, "green")
	f.Must(f.Prints(pod, "cat /colour", "red")())

	_, _ = f.Exec(pod, "touch /tmp/leave") // the container's exit may cut the command short
	f.Await(pod.Name, "has restarted", labtest.Restarted("app", 1))
	f.Must(f.Prints(pod, "cat /colour", "green")())
}

func TestProjectedTokenIsBoundToItsPod(t *testing.T) {
	f := parallel(t)
	app := labtest.Shell("app", "cat /identity/token")
	app.VolumeMounts = []v1.VolumeMount{{Name: "identity", MountPath: "/identity"}}
	pod := labtest.NewPod("bearer", node2, app)
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod.Spec.Volumes = []v1.Volume{{Name: "identity", VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{
		Sources: []v1.VolumeProjection{{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token", Audience: "vault"}}},
	}}}}
	pod = f.AwaitEnd(f.Create(pod).Name, v1.PodSucceeded)

	review, err := client.AuthenticationV1().TokenReviews().Create(f.Ctx, &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: strings.TrimSpace(f.Logs(pod.Name, v1.PodLogOptions{})), Audiences: []string{"vault"}},
	}, metav1.CreateOptions{})
	f.Must(err)
	if !review.Status.Authenticated || !slices.Contains(review.Status.User.Extra["authentication.kubernetes.io/pod-uid"], string(pod.UID)) {
		t.Errorf("the token's review is %+v, want it bound to pod %s", review.Status, pod.UID)
	}
}
