package pod

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/plan"
	"keelson/cri/images"
)

// lateModel is a registry that lacks the image "model" until a moment.
type lateModel struct {
	Images
	until time.Time
}

func (l lateModel) Ensure(ctx context.Context, pod *v1.Pod, c *v1.Container, ref *v1.ObjectReference, sandbox *rt.PodSandboxConfig, handler string) (*rt.Image, bool, error) {
	if c.Image == "model" && time.Now().Before(l.until) {
		return nil, false, &images.Error{Reason: images.ReasonBackOff, Message: "no such model", RetryAt: l.until}
	}
	return l.Images.Ensure(ctx, pod, c, ref, sandbox, handler)
}

func TestAVolumesImageIsWaitedForAsTheContainersOwnIs(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		synctest.Wait()
		r.pool.change(func() {
			r.pool.actions[plan.Pull].(*actions.Pull).Images = lateModel{fakeImages{r.agent}, time.Now().Add(time.Minute)}
		})
		r.create("web", v1.RestartPolicyAlways, func(s *v1.PodSpec) {
			s.Volumes = []v1.Volume{{Name: "weights", VolumeSource: v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: "model"}}}}
			s.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "weights", MountPath: "/weights"}}
		}, program("app", 0, 0), program("other", 0, 0))
		all := r.after(30*time.Second, "web").ContainerStatuses
		if waiting := all[0].State.Waiting; waiting == nil || waiting.Reason != "ImagePullBackOff" || all[1].State.Running == nil {
			t.Errorf("want only the container that mounts it to wait, in ImagePullBackOff: %v", all)
		}
		if app := r.after(time.Minute, "web").ContainerStatuses[0]; app.State.Running == nil {
			t.Errorf("it does not run once the image is there: %v", app)
		}
	})
}
