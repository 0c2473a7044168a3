package cluster

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/criproxy"
	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

// pushOwn returns the name of a new image, whose ID no other has.
func (f *fixture) pushOwn(repository string) string {
	f.Helper()
	name := repository + "-" + f.NS + ":1"
	_, err := cluster.PushImage(name, registry.Config{Env: []string{"NAME=" + name}})
	f.Must(err)
	return "registry.lab/" + name
}

func (f *fixture) addLogin(secret string) {
	f.Helper()
	login := fmt.Sprintf(`{"username":%q,"password":%q,"email":"a@example.com"}`, registry.User, registry.Password)
	_, err := client.CoreV1().Secrets(f.NS).Create(f.Ctx, &v1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: secret}, Type: v1.SecretTypeDockerConfigJson,
		StringData: map[string]string{v1.DockerConfigJsonKey: fmt.Sprintf(`{"auths":{"registry.lab":%s,"https://index.docker.io/v1/":%[1]s}}`, login)},
	}, metav1.CreateOptions{})
	f.Must(err)
}

func podWithPolicy(name string, node *lab.Node, image string, policy v1.PullPolicy, secrets ...string) *v1.Pod {
	pod := podOfImage(name, node, image)
	pod.Spec.Containers[0].ImagePullPolicy = policy
	for _, secret := range secrets {
		pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, v1.LocalObjectReference{Name: secret})
	}
	return pod
}

// assertRefused fails as soon as one of the pods runs.
func (f *fixture) assertRefused(pods ...*v1.Pod) {
	f.Helper()
	for _, pod := range pods {
		f.Create(pod)
	}
	for _, pod := range pods {
		if labtest.IsReady(f.Await(pod.Name, "runs or is refused its image", func(p *v1.Pod) bool {
			waiting := labtest.StatusOf(p, "app").State.Waiting
			return labtest.IsReady(p) || waiting != nil && strings.Contains("ErrImageNeverPull ErrImagePull ImagePullBackOff", waiting.Reason)
		})) {
			f.Fatalf("pod %s runs on an image that it has no credentials for", pod.Name)
		}
	}
}

func (f *fixture) imageService(node *lab.Node) rt.ImageServiceClient {
	f.Helper()
	conn, err := grpc.NewClient("unix://"+node.Path(lab.RuntimeSocket), grpc.WithTransportCredentials(insecure.NewCredentials()))
	f.Must(err)
	f.Cleanup(func() { _ = conn.Close() })
	return rt.NewImageServiceClient(conn)
}

// preload pulls an image past the agent.
func (f *fixture) preload(node *lab.Node, image string) {
	f.Helper()
	_, err := f.imageService(node).PullImage(f.Ctx, &rt.PullImageRequest{
		Image: &rt.ImageSpec{Image: image}, Auth: &rt.AuthConfig{Username: registry.User, Password: registry.Password},
	})
	f.Must(err)
}

func TestAPrivateImageIsRefusedToAPodWithoutItsCredentials(t *testing.T) {
	f := parallel(t)
	image, preloaded := f.pushOwn("private/pulled"), f.pushOwn("private/preloaded")
	f.addLogin("login")
	owner := podWithPolicy("owner", node1, image, v1.PullIfNotPresent, "login")
	owner.Spec.Containers[0].Command = []string{"sh", "-c", "trap 'exit 0' TERM; until [ -e /stop ]; do sleep 0.2; done"}
	digest := labtest.StatusOf(f.Start(owner), "app").ImageID
	f.preload(node1, preloaded)
	f.Start(podWithPolicy("again", node1, preloaded, v1.PullAlways, "login"))

	other := serial(t)
	mounting := podOfImage("mounting", node1, lab.Busybox)
	mounting.Spec.Volumes = []v1.Volume{{Name: "image", VolumeSource: v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: image, PullPolicy: v1.PullNever}}}}
	mounting.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "image", MountPath: "/image"}}
	other.assertRefused(podWithPolicy("never", node1, image, v1.PullNever), podWithPolicy("if-absent", node1, image, v1.PullIfNotPresent),
		podWithPolicy("by-digest", node1, digest, v1.PullIfNotPresent), mounting)
	other.addLogin("copy")
	other.Start(podWithPolicy("peer", node1, image, v1.PullNever, "copy"))
	other.Start(podWithPolicy("preloaded", node1, preloaded, v1.PullNever))

	f.Must(client.CoreV1().Secrets(f.NS).Delete(f.Ctx, "login", metav1.DeleteOptions{}))
	_, _ = f.Exec(owner, "touch /stop") // the container may end before the command does
	f.Await("owner", "has restarted without its Secret", labtest.Restarted("app", 1))
}

func TestEitherAgentReadsTheOthersRecordsOfPulls(t *testing.T) {
	f := serial(t)
	f.addLogin("login")
	f.addLogin("copy")
	stock := lab.Agent{Kind: lab.Stock, NoProxy: true, Config: "featureGates: {KubeletEnsureSecretPulledImages: true}"}
	for i, next := range []lab.Agent{stock, {Kind: lab.Keelson}} {
		// Stock's releases differ in how they record a name that has no registry.
		image := strings.TrimPrefix(f.pushOwn(fmt.Sprint("private/shared", i)), "registry.lab/")
		f.Start(podWithPolicy(fmt.Sprint("owner", i), node2, image, v1.PullIfNotPresent, "login"))
		f.StopAgent(node2, syscall.SIGTERM)
		f.Must(node2.Start(f.Ctx, next))
		f.assertRefused(podWithPolicy(fmt.Sprint("stranger", i), node2, image, v1.PullNever))
		f.Start(podWithPolicy(fmt.Sprint("peer", i), node2, image, v1.PullNever, "copy"))
	}
}

func TestAPullThatACrashCutsShortLeavesItsImagePrivate(t *testing.T) {
	f := serial(t)
	image := f.pushOwn("private/cut")
	f.addLogin("login")
	done := criproxy.DelayReply(f.ProxyRuntime(node2), pullOf(image))
	f.Create(podWithPolicy("owner", node2, image, v1.PullIfNotPresent, "login"))
	f.awaitClosed("the runtime to finish the pull", done.Reached())
	f.StopAgent(node2, syscall.SIGKILL)
	f.StartAgent(node2)
	f.assertRefused(podWithPolicy("stranger", node2, image, v1.PullNever))
	f.Await("owner", "is Ready", labtest.IsReady)
}

func TestImageCollectionGoesOnPastANameThatCannotBeInspected(t *testing.T) {
	f := serial(t)
	unused, bad := f.pushOwn("unused"), f.unpulled("bad")
	f.preload(node2, unused)
	proxy := f.ProxyRuntime(node2)
	criproxy.LoseReply(proxy, func(r *rt.ImageStatusRequest) bool { return r.GetImage().GetImage() == bad })
	f.AwaitWaiting(f.Create(podOfImage("bad", node2, bad)).Name, "app", "ImageInspectError")

	f.RestartAgent(node2, append(node2.Agent().Flags, "--image-gc-high-threshold=1", "--image-gc-low-threshold=0", "--minimum-image-ttl-duration=3s")...)
	images := f.imageService(node2)
	f.Eventually("the unused image to go", func() error {
		reply, err := images.ImageStatus(f.Ctx, &rt.ImageStatusRequest{Image: &rt.ImageSpec{Image: unused}})
		return labtest.Want(err == nil && reply.GetImage() == nil, "it is there (error: %v)", err)
	})
}
