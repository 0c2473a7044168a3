package why

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"keelson/test/harness/labtest"
)

// editNetwork changes node2's CNI configuration until the test ends.
func (f *fixture) editNetwork(from, to string) {
	f.Helper()
	path := f.On(node2, "echo /etc/cni/net.d/*")
	before, err := node2.ReadFile(f.Ctx, path)
	f.Must(err)
	f.Must(labtest.Want(strings.Contains(before, from), "%s lacks %s", path, from))
	write := func(text string) {
		f.Must(node2.WriteFile(f.Ctx, path, text, 0o644))
		f.Must(node2.RestartRuntime(f.Ctx)) // so that no pod is quicker than its reload
	}
	f.Cleanup(func() { write(before) })
	write(strings.Replace(before, from, to, 1))
}

func TestAMissingCNIBinary(t *testing.T) {
	f := serial(t)
	f.editNetwork(`"type": "bridge"`, `"type": "absent"`)
	f.pod(node2, "containers: [{APP}]")
	f.says(node2, "web", "sandbox and network", `failed to find plugin "absent"`, "install that CNI plugin")
}

func TestExhaustedAddresses(t *testing.T) {
	f := serial(t)
	f.editNetwork(`"subnet":`, `"rangeStart": "10.244.2.200", "rangeEnd": "10.244.2.200", "subnet":`)
	f.namedPod("first", node2, "containers: [{APP}]")
	f.Await("first", "is Ready", labtest.IsReady)
	f.pod(node2, "containers: [{APP}]")
	f.says(node2, "web", "no IP addresses available", "used up")
}

func TestDiskPressure(t *testing.T) {
	f := serial(t)
	f.pod(node2, "containers: [{APP}]")
	f.Await("web", "is Ready", labtest.IsReady)
	f.Cleanup(func() { f.says(node2, "node", "is Ready; nothing is in its way") })
	f.Reconfigure(node2, `evictionHard: {nodefs.available: "99.9%"}`)

	f.says(node2, "web", "Evicted", "nodefs.available")
	if text := f.says(node2, "node", "short of disk", "nodefs.available"); !strings.Contains(text, "> nodefs.available") {
		t.Error("the crossed threshold is not marked")
	}
}

func TestTheNodeNamesWhoIsEvictedNext(t *testing.T) {
	f := serial(t)
	f.namedPod("modest", node2, "containers: [{APP, resources: {requests: {memory: 64Mi}}}]")
	f.pod(node2, "containers: [{APP}]")
	f.Await("modest", "is Ready", labtest.IsReady)
	f.Await("web", "is Ready", labtest.IsReady)
	if text := f.says(node2, "node", "is Ready"); !strings.Contains(text, "memory.available") || !strings.Contains(text, f.NS+"/web") {
		t.Error("the pod that is above its request is not next")
	}
}

func TestAnswersNeedNoAPIServerAndAreForRootAlone(t *testing.T) {
	f := serial(t)
	f.pod(node2, "containers: [{name: app, image: 'registry.lab/absent:1'}]")
	f.service("ports: [port: 80], selector: {app: none}")
	f.says(node2, "service/web", "matches no pod")
	f.says(node2, "web", "not found")
	f.Must(cluster.StopAPIServer(f.Ctx))
	f.Cleanup(func() { f.Must(cluster.StartAPIServer(f.Ctx)) })

	f.says(node2, "web", "not found")
	f.says(node2, "service/web", "matches no pod")
	f.says(node2, "node", "cannot read its Node from the API server")
	if list := f.On(node2, keelson+" pods"); !strings.Contains(list, "pull app") {
		t.Errorf("the list lacks the blocking step:\n%s", list)
	}
	refusal := f.On(node2, "cp "+keelson+" /tmp/keelson; setpriv --reuid=65534 --regid=65534 --clear-groups /tmp/keelson pods 2>&1; rm /tmp/keelson")
	if !strings.Contains(refusal, "only root") {
		t.Errorf("another user got %q", refusal)
	}
}

func TestThePluginWorksThroughTheAPIServerForThoseWhoMay(t *testing.T) {
	f := parallel(t)
	dir := t.TempDir()
	f.Must(os.Symlink(keelson, filepath.Join(dir, "kubectl-keelson")))
	f.Must(os.Symlink(keelson, filepath.Join(dir, "kubectl_complete-keelson")))
	kubectl := func(args string) (string, error) {
		return cluster.Hub.Run(f.Ctx, "sh", "-c", fmt.Sprintf("PATH=%s:$PATH kubectl %s", dir, args))
	}
	f.pod(node2, "containers: [{name: app, image: 'registry.lab/absent:1'}]")
	f.Eventually("the plugin to name the step", func() error {
		text, err := kubectl("keelson why web -o json -n " + f.NS)
		var report struct {
			Node    string
			Problem struct{ Step, Cause string }
		}
		if err == nil {
			err = json.Unmarshal([]byte(text), &report)
		}
		return labtest.Want(err == nil && report.Node == node2.Name && report.Problem.Step == "pull app" && strings.Contains(report.Problem.Cause, "not found"), "got %s, %v", text, err)
	})
	for args, want := range map[string]string{
		"keelson pods": "pull app", "keelson why node/node1": "Node node1 is Ready", "__complete keelson why -n " + f.NS + " w": "web\n",
		"keelson why service/absent 2>&1; true": "the proxy has no Service default/absent",
	} {
		if text, err := kubectl(args); err != nil || !strings.Contains(text, want) {
			t.Errorf("kubectl %s gave %v and %q, want %q", args, err, text, want)
		}
	}

	visitor, err := cluster.Kubeconfig("visitor")
	f.Must(err)
	f.Must(os.WriteFile(filepath.Join(dir, "visitor"), visitor, 0o600))
	if text, err := kubectl("keelson pods --node node2 --kubeconfig " + dir + "/visitor"); err == nil || !strings.Contains(err.Error(), "forbidden") {
		t.Errorf("a user with no rights got %v and %q", err, text)
	}
}
