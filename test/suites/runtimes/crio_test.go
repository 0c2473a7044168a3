package runtimes

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
)

func beginOnCRIO(t *testing.T) fixture {
	if cluster.Runtime != lab.CRIO {
		t.Skip("needs RUNTIME=cri-o")
	}
	return begin(t)
}

// configure gives CRI-O a further file until the test ends.
func (f fixture) configure(on *lab.Node, path, text string) {
	f.Helper()
	f.Must(on.WriteFile(f.Ctx, path, text, 0o644))
	f.Cleanup(func() {
		f.On(on, "rm "+path)
		f.Must(on.RestartRuntime(f.Ctx))
	})
	f.Must(on.RestartRuntime(f.Ctx))
}

func TestARefusedShortNameWaitsAsOnStockAndIsExplained(t *testing.T) {
	f := beginOnCRIO(t)
	for _, on := range cluster.Nodes {
		f.configure(on, "/etc/containers/registries.conf.d/none.conf", "unqualified-search-registries = []\n")
		f.Create(idlePod(on.Name, on, "e2e-test-images/busybox:1.37.0-1"))
		f.AwaitWaiting(on.Name, "app", "ImageInspectError")
	}
	f.says([]string{"why", "-n", f.NS, node.Name}, "short-name", "put the registry in the image's name")
}

func TestAPullObeysThePolicyOfItsOwnNamespace(t *testing.T) {
	lax, strict := beginOnCRIO(t), begin(t)
	image := lax.StalledImage()
	lax.Must(node.WriteFile(lax.Ctx, "/etc/crio/policies/"+strict.NS+".json", `{"default": [{"type": "reject"}]}`, 0o644))
	lax.Create(idlePod("web", node, image))
	lax.AwaitEvent("web", "PullProgress", "Still pulling")
	strict.Create(idlePod("web", node, image))
	strict.says([]string{"why", "-n", strict.NS, "web"}, "rejected by policy", "signature policy")
}

func TestCRIOEndsAStalledPullIfItIsToldTo(t *testing.T) {
	f := beginOnCRIO(t)
	f.configure(node, "/etc/crio/crio.conf.d/20-pulls.conf", "[crio.image]\npull_progress_timeout = \"5s\"\n")
	f.Create(idlePod("web", node, f.StalledImage()))
	f.AwaitWaiting("web", "app", "ErrImagePull", "ImagePullBackOff")
}

func TestAPullSecretReachesCRIO(t *testing.T) {
	f := beginOnCRIO(t)
	f.Kubectl("create", "secret", "docker-registry", "login",
		"--docker-server=registry.lab", "--docker-username="+registry.User, "--docker-password="+registry.Password)
	entitled := idlePod("entitled", node, lab.Private)
	entitled.Spec.ImagePullSecrets = []v1.LocalObjectReference{{Name: "login"}}
	f.Start(entitled)
	other := idlePod("other", node, lab.Private)
	other.Spec.Containers[0].ImagePullPolicy = v1.PullIfNotPresent
	f.Create(other)
	f.says([]string{"why", "-n", f.NS, "other"}, "cannot pull", "refused the credentials")
}
