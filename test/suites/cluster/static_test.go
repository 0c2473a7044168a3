package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// manifest is a static pod named web that has its version in its environment, on its tenth line.
func (f *fixture) manifest(version string) string {
	return fmt.Sprintf(`apiVersion: v1
kind: Pod
metadata: {name: web, namespace: %s}
spec:
  terminationGracePeriodSeconds: 2
  containers:
  - name: app
    image: %s
    command: [sh, -c, %q]
    env: [{name: VERSION, value: %q}]
`, f.NS, lab.Busybox, labtest.Idle, version)
}

// manifestFile returns where to save one of this test's manifests, and removes that file in the end.
func (f *fixture) manifestFile(node *lab.Node, prefix, suffix string) string {
	file := node.Path("/etc/kubernetes/manifests/" + prefix + f.NS + ".yaml" + suffix)
	f.Cleanup(func() { f.Must(os.RemoveAll(file)) })
	return file
}

func (f *fixture) save(file, text string) {
	f.Helper()
	f.Must(os.WriteFile(file, []byte(text), 0o644))
}

// awaitMirror waits until a version of the manifest both shows in the API and runs.
func (f *fixture) awaitMirror(node *lab.Node, version string) *v1.Pod {
	f.Helper()
	mirror := f.Await("web-"+node.Name, "is Ready at version "+version, func(p *v1.Pod) bool {
		return labtest.IsReady(p) && slices.Contains(p.Spec.Containers[0].Env, v1.EnvVar{Name: "VERSION", Value: version})
	})
	f.Must(f.Prints(mirror, "echo $VERSION", version)())
	return mirror
}

func (f *fixture) awaitMirrorGone(node *lab.Node, mirror *v1.Pod) {
	f.Helper()
	f.AwaitGone(mirror.Name)
	f.Eventually("the static pod to leave the runtime", func() error {
		sandboxes, _ := f.InRuntime(node, mirror)
		return labtest.Want(len(sandboxes) == 0, "it has %d sandboxes", len(sandboxes))
	})
}

func TestMirrorPodFollowsItsManifest(t *testing.T) {
	f := parallel(t)
	file := f.manifestFile(node1, "", "")
	f.save(file, f.manifest("1"))
	first := f.awaitMirror(node1, "1")
	if owner := metav1.GetControllerOf(first); owner == nil || owner.Kind != "Node" || first.Annotations[v1.MirrorPodAnnotationKey] == "" {
		t.Errorf("the mirror has owner %v and annotations %v, want the Node and the mirror annotation", owner, first.Annotations)
	}

	for _, grace := range []int64{30, 0} {
		old := f.Get(first.Name)
		f.Delete(first.Name, grace)
		again := f.Await(first.Name, "is back", func(p *v1.Pod) bool { return p.UID != old.UID && labtest.IsReady(p) })
		if labtest.StatusOf(again, "app").ContainerID != labtest.StatusOf(first, "app").ContainerID {
			t.Fatalf("deleting the mirror with a grace period of %d restarted the static pod", grace)
		}
	}

	f.save(file, f.manifest("2"))
	second := f.awaitMirror(node1, "2")
	if second.Annotations[v1.MirrorPodAnnotationKey] == first.Annotations[v1.MirrorPodAnnotationKey] {
		t.Error("the edit did not change the pod's hash")
	}
	f.Must(f.RunsOnly(node1, second))

	f.Must(os.Remove(file))
	f.awaitMirrorGone(node1, second)
}

func TestLastWholeManifestRuns(t *testing.T) {
	f := parallel(t)
	file := f.manifestFile(node2, "", "")
	f.save(f.manifestFile(node2, ".", ".swp"), f.manifest("swap"))
	f.save(f.manifestFile(node2, "", "~"), f.manifest("backup"))
	f.save(file, f.manifest("1"))
	f.awaitMirror(node2, "1")

	f.save(file, f.manifest("2"))
	f.save(file, f.manifest("3"))
	running := f.awaitMirror(node2, "3")

	f.save(file, strings.Replace(f.manifest("4"), "env: [", "env: @[", 1))
	f.Eventually("the log to name the file and the line", func() error {
		return labtest.Want(slices.ContainsFunc(labtest.Lines(labtest.AgentLog(node2)), func(line string) bool {
			return strings.Contains(line, filepath.Base(file)) && strings.Contains(line, "line 10")
		}), "it does not")
	})
	untouched := func() error { return f.RunsOnly(node2, running) }
	f.Throughout(time.Second, untouched)

	writer, err := os.Create(file)
	f.Must(err)
	head, rest, _ := strings.Cut(f.manifest("5"), "VERSION")
	_, err = writer.WriteString(head)
	f.Must(err)
	f.Throughout(time.Second, untouched)
	f.AssertUndisturbed(running)
	_, err = writer.WriteString("VERSION" + rest)
	f.Must(err)
	f.Must(writer.Close())
	f.awaitMirror(node2, "5")
}

func TestStaticPodComesFromAURL(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node1)
	b.put("pod.yaml", f.manifest("1"))
	web := labtest.Shell("app", "trap 'exit 0' TERM; httpd -f -p 8080 -h /board & wait")
	web.ReadinessProbe = tcpProbe(8080)
	server := f.Start(b.pod("server", web))

	f.RestartAgent(node2, "--manifest-url=http://"+server.Status.PodIP+":8080/pod.yaml", "--http-check-frequency=300ms")
	if source := f.awaitMirror(node2, "1").Annotations["kubernetes.io/config.source"]; source != "http" {
		t.Errorf("the pod's source is %q, want http", source)
	}
	b.put("pod.yaml", f.manifest("2"))
	mirror := f.awaitMirror(node2, "2")
	b.put("pod.yaml", `{"apiVersion": "v1", "kind": "PodList", "items": []}`)
	f.awaitMirrorGone(node2, mirror)
}

// sparseManifest leaves out as many fields with defaults as it can.
const sparseManifest = `apiVersion: v1
kind: Pod
metadata: {name: sparse, namespace: %[1]s}
spec:
  automountServiceAccountToken: false
  hostNetwork: true
  initContainers:
  - {name: init, image: busybox, command: [sh, -c, %[3]q]}
  containers:
  - name: app
    image: %[2]s
    ports: [{containerPort: 18081}]
    env: [{name: NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
    resources: {limits: {cpu: "0.0105", memory: 64Mi}}
    startupProbe: {grpc: {port: 18081}}
    readinessProbe: {httpGet: {port: 18081}}
    livenessProbe: {exec: {command: ["true"]}}
    lifecycle: {preStop: {httpGet: {port: 18081}}}
  volumes:
  - {name: bare}
  - {name: host, hostPath: {path: /tmp}}
  - {name: fields, downwardAPI: {items: [{path: name, fieldRef: {fieldPath: metadata.name}}]}}
  - {name: projected, projected: {sources: [{downwardAPI: {items: [{path: uid, fieldRef: {fieldPath: metadata.uid}}]}}]}}
`

func TestStaticPodGetsTheAPIServersDefaults(t *testing.T) {
	f := parallel(t)
	text := fmt.Sprintf(sparseManifest, f.NS, lab.Busybox, labtest.Idle)
	f.save(f.manifestFile(node1, "", ""), text)
	var written v1.Pod
	f.Must(yaml.UnmarshalStrict([]byte(text), &written))
	byServer, err := f.Pods.Create(f.Ctx, &written, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	f.Must(err)

	// The mirror has passed through the server, so only the node can say what it filled in itself.
	var byNode v1.Pod
	f.Eventually("the node to list the pod", func() error {
		body, err := client.CoreV1().RESTClient().Get().AbsPath("/api/v1/nodes", node1.Name, "proxy/pods").DoRaw(f.Ctx)
		f.Must(err)
		var pods v1.PodList
		f.Must(json.Unmarshal(body, &pods))
		for _, byNode = range pods.Items {
			if byNode.Namespace == f.NS && byNode.Annotations[v1.MirrorPodAnnotationKey] == "" {
				return nil
			}
		}
		return fmt.Errorf("it is not among its %d pods", len(pods.Items))
	})
	for _, s := range []*v1.PodSpec{&byServer.Spec, &byNode.Spec} {
		// These come from admission plugins and from binding, not from defaulting.
		s.ServiceAccountName, s.DeprecatedServiceAccount, s.NodeName = "", "", ""
		s.Priority, s.PreemptionPolicy, s.Tolerations = nil, nil, nil
	}
	if diff := cmp.Diff(byServer.Spec, byNode.Spec); diff != "" {
		t.Errorf("the defaults differ (-server +node):\n%s", diff)
	}
}

func TestATakeoverReplacesJustTheStaticPodWhoseManifestWasEditedInBetween(t *testing.T) {
	f := serial(t)
	// Admission then makes each mirror pod differ from its manifest.
	f.Must(cluster.Apply(f.Ctx, "{apiVersion: v1, kind: LimitRange, metadata: {name: usual}, spec: {limits: [{type: Container, default: {ephemeral-storage: 1Gi}}]}}", "-n", f.NS))
	f.StopAgent(node1, syscall.SIGTERM)
	f.Must(node1.Start(f.Ctx, lab.Agent{Kind: lab.Stock, NoProxy: true}))
	edited, rewritten := f.manifestFile(node1, "", ""), f.manifestFile(node1, "same-", "")
	same := strings.Replace(f.manifest("1"), "name: web", "name: same", 1)
	f.save(edited, f.manifest("1"))
	f.save(rewritten, same)
	f.awaitMirror(node1, "1")
	before := f.Await("same-"+node1.Name, "is Ready", labtest.IsReady)
	f.StopAgent(node1, syscall.SIGTERM)
	f.save(edited, f.manifest("2"))
	f.save(rewritten, same)
	f.StartAgent(node1)
	mirror := f.awaitMirror(node1, "2")
	f.AssertUndisturbed(before)
	f.Must(errors.Join(os.Remove(edited), os.Remove(rewritten)))
	f.awaitMirrorGone(node1, mirror)
}
