package cluster

import (
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/lab"
)

func settings(colour string) *v1.ConfigMap {
	return &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "settings"}, Data: map[string]string{"colour": colour}}
}

// configuredPod creates the ConfigMap settings, and describes a pod that has it at /settings.
func (f *fixture) configuredPod(node *lab.Node, app v1.Container) *v1.Pod {
	f.Helper()
	_, err := client.CoreV1().ConfigMaps(f.ns).Create(f.ctx, settings("red"), metav1.CreateOptions{})
	f.must(err)
	app.VolumeMounts = append(app.VolumeMounts, v1.VolumeMount{Name: "settings", MountPath: "/settings"})
	pod := newPod("configured", node, app)
	pod.Spec.Volumes = []v1.Volume{{Name: "settings", VolumeSource: v1.VolumeSource{
		ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}},
	}}}
	return pod
}

func (f *fixture) editSettings(pod *v1.Pod, colour string) {
	f.Helper()
	_, err := client.CoreV1().ConfigMaps(f.ns).Update(f.ctx, settings(colour), metav1.UpdateOptions{})
	f.must(err)
	f.eventually("the edit to reach the file", f.prints(pod, "cat /settings/colour", colour))
}

func TestConfigMapEditReachesTheFile(t *testing.T) {
	f := parallel(t)
	pod := f.start(f.configuredPod(node1, shell("app", idle)))
	f.must(f.prints(pod, "cat /settings/colour", "red")())

	f.editSettings(pod, "green")
	f.editSettings(pod, "blue")
	f.assertUndisturbed(pod)
}

func TestSubPathMountsAgainAfterItsConfigMapChanged(t *testing.T) {
	f := parallel(t)
	app := shell("app", "trap 'exit 0' TERM; until [ -e /tmp/leave ]; do sleep 0.1; done; sleep 1")
	app.VolumeMounts = []v1.VolumeMount{{Name: "settings", MountPath: "/colour", SubPath: "colour"}}
	pod := f.start(f.configuredPod(node2, app))
	f.editSettings(pod, "green")
	f.must(f.prints(pod, "cat /colour", "red")())

	_, _ = f.exec(pod, "touch /tmp/leave") // the container's exit may cut the command short
	f.await(pod.Name, "has restarted", restarted("app", 1))
	f.must(f.prints(pod, "cat /colour", "green")())
}

func TestProjectedTokenIsBoundToItsPod(t *testing.T) {
	f := parallel(t)
	app := shell("app", "cat /identity/token")
	app.VolumeMounts = []v1.VolumeMount{{Name: "identity", MountPath: "/identity"}}
	pod := newPod("bearer", node2, app)
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod.Spec.Volumes = []v1.Volume{{Name: "identity", VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{
		Sources: []v1.VolumeProjection{{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token", Audience: "vault"}}},
	}}}}
	pod = f.awaitEnd(f.create(pod).Name, v1.PodSucceeded)

	review, err := client.AuthenticationV1().TokenReviews().Create(f.ctx, &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: strings.TrimSpace(f.logs(pod.Name, v1.PodLogOptions{})), Audiences: []string{"vault"}},
	}, metav1.CreateOptions{})
	f.must(err)
	if !review.Status.Authenticated || !slices.Contains(review.Status.User.Extra["authentication.kubernetes.io/pod-uid"], string(pod.UID)) {
		t.Errorf("the token's review is %+v, want it bound to pod %s", review.Status, pod.UID)
	}
}
