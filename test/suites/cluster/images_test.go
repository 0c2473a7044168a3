package cluster

import (
	"encoding/json"
	"fmt"
	"path"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/criproxy"
	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

// unpulled returns the name of an image that the registry has and no node does.
func (f *fixture) unpulled(host string) string {
	return host + "." + f.NS + ".lab/e2e-test-images/busybox:1.37.0-1"
}

func podOfImage(name string, node *lab.Node, image string) *v1.Pod {
	app := labtest.Shell("app", labtest.Idle)
	app.Image = image
	return labtest.NewPod(name, node, app)
}

func pullOf(image string) func(*rt.PullImageRequest) bool {
	return func(r *rt.PullImageRequest) bool { return r.GetImage().GetImage() == image }
}

func pulls(proxy *criproxy.Proxy, image string) (count int) {
	for _, request := range criproxy.Requests[*rt.PullImageRequest](proxy) {
		if pullOf(image)(request) {
			count++
		}
	}
	return count
}

func TestMissingImageBacksOffUntilItIsCorrected(t *testing.T) {
	f := parallel(t)
	const image = "registry.lab/no/such-image:1"
	f.Create(podOfImage("typo", node1, image))

	f.AwaitEvent("typo", "Failed", "not found")
	if waiting := f.AwaitWaiting("typo", "app", "ImagePullBackOff").State.Waiting; !strings.Contains(waiting.Message, image) {
		t.Errorf("the message %q does not name the image", waiting.Message)
	}
	if phase := f.Get("typo").Status.Phase; phase != v1.PodPending {
		t.Errorf("the phase is %s, want Pending", phase)
	}

	_, err := cluster.Kubectl(f.Ctx, "set", "image", "-n", f.NS, "pod/typo", "app="+lab.Busybox)
	f.Must(err)
	f.Await("typo", "is Ready", labtest.IsReady)
}

func TestPullSecretOpensAPrivateRegistry(t *testing.T) {
	f := parallel(t)
	for name, password := range map[string]string{"right": registry.Password, "wrong": "not-" + registry.Password} {
		_, err := client.CoreV1().Secrets(f.NS).Create(f.Ctx, &v1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: name}, Type: v1.SecretTypeDockerConfigJson,
			StringData: map[string]string{v1.DockerConfigJsonKey: fmt.Sprintf(`{"auths":{"registry.lab":{"username":%q,"password":%q}}}`, registry.User, password)},
		}, metav1.CreateOptions{})
		f.Must(err)
	}
	pod := func(name string, secrets ...string) *v1.Pod {
		pod := podOfImage(name, node1, lab.Private)
		pod.Spec.Containers[0].ImagePullPolicy = v1.PullAlways
		for _, secret := range secrets {
			pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, v1.LocalObjectReference{Name: secret})
		}
		return pod
	}

	f.Start(pod("welcome", "wrong", "right"))
	for _, refused := range []*v1.Pod{pod("anonymous"), pod("mistaken", "wrong")} {
		f.AwaitWaiting(f.Create(refused).Name, "app", "ErrImagePull", "ImagePullBackOff")
	}
}

func TestCredentialProviderOpensAPrivateRegistry(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	plugin := b.put("provider", fmt.Sprintf(`#!/bin/sh
cat >%s/request
echo '{"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
  "auth": {"registry.lab": {"username": %q, "password": %q}}}'
`, b.dir, registry.User, registry.Password))
	config := b.put("providers.yaml", `apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
- {name: provider, apiVersion: credentialprovider.kubelet.k8s.io/v1, matchImages: [registry.lab], defaultCacheDuration: 1m}
`)
	f.RestartAgent(node2, "--image-credential-provider-config="+config, "--image-credential-provider-bin-dir="+path.Dir(plugin))

	pod := podOfImage("welcome", node2, lab.Private)
	pod.Spec.Containers[0].ImagePullPolicy = v1.PullAlways
	f.Start(pod)
	var request struct{ Kind, Image string }
	f.Must(json.Unmarshal([]byte(strings.Join(b.read("request"), "")), &request))
	if request.Kind != "CredentialProviderRequest" || !strings.HasPrefix(request.Image, "registry.lab/private/busybox") {
		t.Errorf("the provider was asked %+v", request)
	}
}

func TestStalledPullHoldsUpNobodyAndEndsWithItsLastPod(t *testing.T) {
	f := serial(t)
	proxy := f.ProxyRuntime(node2)
	stalled := criproxy.Hold(proxy, pullOf(f.unpulled("slow")))
	for _, name := range []string{"first", "second"} {
		f.Create(podOfImage(name, node2, f.unpulled("slow")))
		f.AwaitEvent(name, "Pulling", "")
	}
	f.awaitClosed("the pull to stall", stalled.Reached())

	f.Start(podOfImage("other", node2, f.unpulled("fast")))
	if count := pulls(proxy, f.unpulled("fast")); count != 1 {
		t.Errorf("the other image was pulled %d times, want once", count)
	}

	f.Delete("first", 30)
	f.AwaitGone("first")
	select {
	case <-stalled.Cancelled():
		t.Fatal("the pull was cancelled while a pod still needed it")
	default:
	}
	f.Delete("second", 30)
	f.awaitClosed("the pull to be cancelled", stalled.Cancelled())
	f.AwaitGone("second")
}

func TestSerializedPullsWaitForEachOther(t *testing.T) {
	f := serial(t)
	proxy := f.ProxyRuntime(node2, "--serialize-image-pulls=true")
	stalled := criproxy.Hold(proxy, pullOf(f.unpulled("slow")))
	f.Create(podOfImage("first", node2, f.unpulled("slow")))
	f.awaitClosed("the pull to stall", stalled.Reached())

	f.Create(podOfImage("second", node2, f.unpulled("fast")))
	f.AwaitEvent("second", "Pulling", "")
	f.Throughout(time.Second, func() error { return labtest.Want(pulls(proxy, f.unpulled("fast")) == 0, "a second pull began") })
	stalled.Release()
	f.Await("first", "is Ready", labtest.IsReady)
	f.Await("second", "is Ready", labtest.IsReady)
}

func TestFiftyPodsShareOnePull(t *testing.T) {
	f := serial(t)
	const count = 50
	image := f.unpulled("popular")
	proxy := f.ProxyRuntime(node2)
	// The pull lasts until every pod has asked for it.
	held := criproxy.Hold(proxy, pullOf(image))
	for i := range count {
		pod := podOfImage(fmt.Sprint("pod-", i), node2, image)
		pod.Spec.HostNetwork, pod.Spec.AutomountServiceAccountToken = true, new(false) // which makes them cheap
		f.Create(pod)
	}
	podsWith := func(reason string) func() error {
		return func() error {
			pods := map[string]bool{}
			for _, event := range f.Events("reason=" + reason) {
				pods[event.InvolvedObject.Name] = true
			}
			return labtest.Want(len(pods) == count, "%d pods have a %s event", len(pods), reason)
		}
	}
	f.Eventually("every pod to ask", podsWith("Pulling"))
	held.Release()
	f.Eventually("every pod to get the image", podsWith("Pulled"))
	f.Eventually("every pod to run", func() error {
		for _, pod := range f.List() {
			if !labtest.IsReady(&pod) {
				return fmt.Errorf("pod %s is not Ready", pod.Name)
			}
		}
		return nil
	})
	if got := pulls(proxy, image); got != 1 {
		t.Errorf("the image was pulled %d times, want once", got)
	}
}
